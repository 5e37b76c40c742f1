// Tuning, the choice of back end, and what the GPU allocates and reads back, counted in Chromium.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { modelName, needsData, testFiles } from "../support.js";
import { openSpied, STORY } from "./gpu-support.js";

const candidatesOf = (tuning) => tuning.kernels.flatMap(({ candidates }) => candidates);

test(
  "a software adapter that poses as hardware ends on the CPU, and is timed only once",
  needsData,
  async (t) => {
    const { page, open } = await openSpied(t, { poseAsHardware: true });
    const visit = async () =>
      (await open(page)).evaluate(async () => {
        const model = await loadStories();
        return { info: model.info, text: (await tellStory(model)).text, counts: await spy() };
      });
    const first = await visit();
    const second = await visit();
    for (const { info, text } of [first, second]) {
      assert.deepEqual([info.backend, info.tuning.faster], ["cpu", "cpu"]);
      assert.match(info.fallbackReason, /faster than this GPU/);
      assert.match(text, STORY);
    }
    const { tuning } = first.info;
    assert.ok(!tuning.isStored && tuning.cpu.decodeTokensPerSecond > tuning.gpu.decodeTokensPerSecond);
    assert.ok(first.counts.dispatches > 0 && candidatesOf(tuning).some(({ ms }) => ms > 0));
    assert.deepEqual(second.info.tuning, { ...tuning, isStored: true, ms: 0 });
    assert.deepEqual([second.counts.objects, second.counts.submits], [0, 0]);
  },
);

test("a candidate that loses the device is not tried again", needsData, async (t) => {
  const { page } = await openSpied(t, { destroyOn: "matvec F32, fused float, 4 rows, subgroups" });
  const [info, text, counts] = await page.evaluate(async () => {
    const model = await loadStories({ backend: "webgpu" });
    return [model.info, (await tellStory(model)).text, await spy()];
  });
  assert.deepEqual([info.backend, info.fallbackReason, counts.devices], ["webgpu", undefined, 2]);
  assert.equal(info.tuning.kernels[0].candidates[0].check, "lost-device");
  assert.match(text, STORY);
});

test("SmolLM2-135M is tuned while it downloads, allocates little, and reads back little", async (t) => {
  const file = readFileSync(join(testFiles.models, modelName("Q4_0")));
  let sendRest;
  const { page } = await openSpied(t, {}, (request, response) => {
    if (request.url !== "/held.gguf") return false;
    response.writeHead(200, { "Content-Length": file.length }).write(file.subarray(0, 4 << 20));
    sendRest = () => response.end(file.subarray(4 << 20));
    return true;
  });
  await page.evaluate(async () => {
    let onProgress;
    const downloading = new Promise((resolve) => {
      onProgress = resolve;
    });
    globalThis.loading = load("/held.gguf", { backend: "webgpu", contextLength: 8192, onProgress });
    await downloading;
    while ((await spy()).dispatches === 0) await new Promise((resolve) => setTimeout(resolve, 100));
  });
  sendRest();
  const TOKENS = 3;
  const { loaded, penalised, constrained, texts } = await page.evaluate(async (maxTokens) => {
    const model = await loading;
    const loaded = await spy();
    const ask = (options) => model.generate({ prompt: "Hello" }, { maxTokens, seed: 1, ...options });
    const first = await ask({ repeatPenalty: 1.3, frequencyPenalty: 0.5, logitBias: { 2: -5 }, logprobs: 5 });
    const penalised = await spy();
    const second = await ask({ schema: { type: "object", properties: { a: {} }, required: ["a"] } });
    return {
      loaded,
      penalised,
      constrained: await spy(),
      texts: [first.logprobs.at(-1).top.length, second.text],
    };
  }, TOKENS);
  const bytesEach = (after, before) => (after.readBytes - before.readBytes) / TOKENS;
  t.diagnostic(`${(loaded.allocatedBytes / 1e6).toFixed(1)} MB allocated at load`);
  t.diagnostic(
    `${bytesEach(penalised, loaded)} and ${bytesEach(constrained, penalised)} bytes read for a token`,
  );
  assert.ok(loaded.allocatedBytes <= 170e6);
  assert.ok(bytesEach(penalised, loaded) <= 4000 && penalised.mostInFlight > 1);
  assert.ok(bytesEach(constrained, penalised) <= 4000);
  assert.equal(texts[0], 5);
  assert.match(texts[1], /^\{\s*"/);
  // On an adapter this slow, even one token is more than one submission.
  assert.ok(penalised.submits - loaded.submits > TOKENS);
});
