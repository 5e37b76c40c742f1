// The `minnow` command on the GPU back end, and without an adapter.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { dataFolder, needs, needsData, testFiles } from "../support.js";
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
  // Seven for each of five layers, then the embedding, the logits, top-k and sampling.
  assert.equal(dispatches, 7 * 5 + 4);
  const reading = [...gpu.decode.kernels, ...gpu.prefill.kernels].filter(({ name }) =>
    /mat(vec|mul)/.test(name),
  );
  assert.ok(
    reading.length > 8 && reading.every(({ shareOfCopy }) => shareOfCopy > 0) && gpu.decodeShareOfCopy > 0,
  );
});

test("with no adapter, gpu fails, auto falls back, and parity says what it skipped", needsData, async () => {
  const named = await withoutGpu(...story, "--backend", "gpu");
  assert.deepEqual([named.status, /no adapter.*backend-unavailable/.test(named.stderr)], [1, true]);
  const auto = await withoutGpu(...story, "--backend", "auto");
  assert.deepEqual([auto.status, /runs on the CPU: .*no adapter/.test(auto.stderr)], [0, true]);
  assert.match((await withoutGpu("parity", stories)).stdout, /^SKIPPED the GPU/);
});
