// The NEON kernels, under an emulator. On ARM itself they run with the native tests.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { test } from "node:test";
import { attempt } from "../../scripts/lib/shell.js";
import { needs, testFiles } from "../support.js";
import { start } from "./support.js";

const canEmulate = existsSync(testFiles.armKernels) && attempt("qemu-aarch64", ["--version"]) !== undefined;
const options =
  process.arch === "arm64"
    ? { skip: "it needs no emulator here" }
    : needs(canEmulate, "qemu-aarch64, aarch64-linux-gnu-gcc and Rust's ARM target");

test("every NEON kernel agrees with the reference, with and without the dot product", options, async (t) => {
  const emulator = ["-cpu", "max", "-L", "/usr/aarch64-linux-gnu"];
  const { stdout, stderr } = await start("qemu-aarch64", [...emulator, testFiles.armKernels]);
  t.diagnostic(stdout.trim());
  assert.match(stdout, /^ok: [1-9]\d+ outputs on neon-dotprod neon\b/, stdout + stderr);
});
