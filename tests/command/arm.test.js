// The NEON kernels and the wasm ones for ARM, under an emulator. On ARM itself they run with the other tests.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { load } from "minnow-llm";
import { attempt, root } from "../../scripts/lib/shell.js";
import { modelPath, needs, testFiles } from "../support.js";
import { start } from "./support.js";

const EMULATOR = ["-cpu", "max", "-L", "/usr/aarch64-linux-gnu"];

function needsEmulator(program, what) {
  if (process.arch === "arm64") return { skip: "it needs no emulator here" };
  return needs(
    existsSync(program) && attempt("qemu-aarch64", ["--version"]) !== undefined,
    `qemu-aarch64, ${what}`,
  );
}

const options = needsEmulator(testFiles.armKernels, "aarch64-linux-gnu-gcc and Rust's ARM target");

test("every NEON kernel agrees with the reference, with and without the dot product", options, async (t) => {
  const { stdout, stderr } = await start("qemu-aarch64", [...EMULATOR, testFiles.armKernels]);
  t.diagnostic(stdout.trim());
  assert.match(stdout, /^ok: [1-9]\d+ outputs on neon-dotprod neon\b/, stdout + stderr);
});

test(
  "V8 for ARM runs the signed relaxed kernels, and a model, as x86 does",
  needsEmulator(testFiles.armDeno, "and Deno for ARM"),
  async (t) => {
    const script = join(root, "tests", "command", "arm-wasm.js");
    const args = [
      "run",
      "--allow-all",
      "--no-config",
      script,
      join(testFiles.kernels, "relaxed.wasm"),
      modelPath("Q8_0"),
    ];
    process.env.DENO_NO_UPDATE_CHECK = "1";
    const { status, stdout, stderr } = await start("qemu-aarch64", [...EMULATOR, testFiles.armDeno, ...args]);
    assert.equal(status, 0, stderr);
    const { report, simd, logprobs } = JSON.parse(stdout);
    t.diagnostic(report);
    assert.match(`${simd}, ${report}`, /^relaxed, ok: [1-9]\d+ outputs on relaxed-i8$/);

    const model = await load(modelPath("Q8_0"), { threads: 1 });
    t.after(model.dispose);
    const settings = { temperature: 0, maxTokens: 2, logprobs: 0 };
    const expected = (await model.generate({ prompt: "The capital of France is" }, settings)).logprobs;
    assert.deepEqual(
      logprobs.map(({ token }) => token),
      expected.map(({ token }) => token),
    );
    for (const [at, { logprob }] of expected.entries())
      assert.ok(Math.abs(logprobs[at].logprob - logprob) < 0.1, `${logprobs[at].logprob} is not ${logprob}`);
  },
);
