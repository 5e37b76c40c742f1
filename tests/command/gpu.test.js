// The `minnow` command on the GPU back end, and without an adapter.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { dataFolder, needs, needsData, scratchFolder, testFiles } from "../support.js";
import { minnowJson, start } from "./support.js";

const stories = join(dataFolder, "gguf", "stories260K.gguf");
const story = ["run", stories, "Once upon a time", "--raw", "--temperature", 0, "--max-tokens", 12];
const withoutGpu = (...args) => start(testFiles.command, args, "", { WGPU_BACKEND: "noop" });

const parity = needsData.skip ? {} : await minnowJson("parity", stories);
const needsGpu = needsData.skip
  ? needsData
  : needs(!parity.gpuSkipped, `a GPU adapter (${parity.gpuSkipped})`);

test("parity names the adapter, and gives each operation's error on each back end", needsGpu, () => {
  assert.match(parity.adapter, / on (Vulkan|Metal|Dx12)$/);
  assert.ok(parity.backends.some(({ name }) => name === "gpu: baseline"));
  for (const { name, operations, kld } of parity.backends) {
    assert.equal(Object.keys(operations).length, 7, name);
    assert.ok(operations["matmul F32"] > 0 && Math.max(...Object.values(operations), kld) < 1e-4, name);
  }
});

test("run generates the same text on the GPU and on a split", needsGpu, async () => {
  const { text } = await minnowJson(...story);
  for (const flags of [
    ["--backend", "gpu"],
    ["--gpu-layers", 2],
  ])
    assert.equal((await minnowJson(...story, ...flags)).text, text);
});

test("bench times each kernel against the GPU's copy bandwidth", needsGpu, async () => {
  const { backend, gpu } = await minnowJson(
    "bench",
    stories,
    "--backend",
    "gpu",
    "--prompt",
    70,
    "--tokens",
    3,
    "--repeats",
    1,
  );
  assert.equal(backend, "webgpu");
  const dispatches = gpu.decode.kernels.reduce((sum, kernel) => sum + kernel.dispatches, 0);
  // Seven for each of five layers, then the embedding, the logits, top-k and sampling. The tuner may choose to
  // prepare a matvec's input in a pass of its own.
  const preparing = gpu.decode.kernels.find(({ name }) => name === "prepare input")?.dispatches ?? 0;
  assert.equal(dispatches - preparing, 7 * 5 + 4);
  const reading = [...gpu.decode.kernels, ...gpu.prefill.kernels].filter(({ name }) =>
    /mat(vec|mul)/.test(name),
  );
  assert.ok(
    reading.length > 8 && reading.every(({ shareOfCopy }) => shareOfCopy > 0) && gpu.decodeShareOfCopy > 0,
  );
});

test(
  "tune checks and times every candidate, and finds a software adapter slower than the CPU",
  needsGpu,
  async () => {
    const { kernels, isSoftware, faster } = await minnowJson("tune", stories);
    assert.ok(kernels.some(({ kernel }) => kernel === "matmul F32"));
    for (const { candidates, chosen } of kernels) {
      assert.ok(candidates.length > 1 && candidates.every(({ check, ms }) => check === "ok" && ms > 0));
      assert.ok(candidates.every(({ ms }) => ms >= 0.97 * candidates[chosen].ms));
    }
    if (isSoftware) assert.equal(faster, "cpu");
  },
);

test("shaders writes every candidate with no adapter, and each matvec keeps to 512 bytes", async () => {
  const folder = scratchFolder();
  const { status } = await withoutGpu("shaders", "--shape", "llama-3.2-1b", "--type", "iq4_xs", "-o", folder);
  const names = readdirSync(folder);
  assert.equal(status, 0);
  for (const start of [
    "matvec-iq4_xs-uint8",
    "matvec4-iq4_xs-float",
    "matmul-iq4_xs-int8",
    "attention",
    "top-k",
  ])
    assert.ok(
      names.some((name) => name.startsWith(start)),
      start,
    );
  for (const name of names.filter((name) => name.startsWith("matvec"))) {
    const source = readFileSync(join(folder, name), "utf8").replaceAll("THREADS>", "64>");
    const types = Array.from(source.matchAll(/var<workgroup> \w+: (.*);/g), (match) => match[1]);
    const words = (type) => (type === "atomic<u32>" ? 1 : Number(/^array<[fu]32, (\d+)>$/.exec(type)[1]));
    assert.ok(types.length > 0 && 4 * types.reduce((sum, type) => sum + words(type), 0) <= 512, name);
  }
});

test("with no adapter, gpu fails, auto falls back, and parity says what it skipped", needsData, async () => {
  const named = await withoutGpu(...story, "--backend", "gpu");
  assert.deepEqual([named.status, /no adapter.*backend-unavailable/.test(named.stderr)], [1, true]);
  const auto = await withoutGpu(...story, "--backend", "auto");
  assert.deepEqual([auto.status, /runs on the CPU: .*no adapter/.test(auto.stderr)], [0, true]);
  assert.match((await withoutGpu("parity", stories)).stdout, /^SKIPPED the GPU/);
});
