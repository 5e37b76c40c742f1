// Real models answer sensibly in each of the four builds.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { test } from "node:test";
import { hideRelaxedSimd } from "../../scripts/lib/browser.js";
import { needsData, needsLlama, testFiles } from "../support.js";
import { modelUrl, openPage } from "./support.js";

const shard = readdirSync(testFiles.models).find((name) => name.startsWith("split-00002"));
const more = process.env.MINNOW_TEST_MODELS ? readdirSync(process.env.MINNOW_TEST_MODELS) : [];
const MODELS = [
  [modelUrl("Q4_0")],
  [modelUrl("Q8_0")],
  [modelUrl("Q4_K_M"), needsLlama],
  [`/models/${shard}`, needsLlama],
];

async function assertChats(page, url) {
  const found = await page.evaluate(async (url) => {
    const model = await load(url, { threads: 2 });
    const requests = [
      [QUESTION, { ...GREEDY, logprobs: 2, cachePrompt: false }],
      ["Write a poem about the sea.", { seed: 1, maxTokens: 12, logprobs: 2, cachePrompt: false }],
    ];
    const solo = [];
    for (const request of requests) solo.push(await model.generate(...request));
    const together = await Promise.all(requests.map((request) => model.generate(...request)));
    await model.dispose();
    return { info: model.info, solo, together };
  }, url);
  const outputs = (replies) => replies.map(({ text, logprobs }) => ({ text, logprobs }));
  assert.deepEqual(outputs(found.together), outputs(found.solo));
  // llama.cpp, too, gets this from SmolLM2-360M in Q4_K_M.
  const declines =
    url.startsWith("/more/360M") && found.solo[0].text === "I'm sorry for any confusion, but as a text-";
  if (!declines) assert.match(found.solo[0].text, /capital of France is Paris/);
  return found.info;
}

for (const isolated of [true, false]) {
  const where = isolated ? "with isolation" : "without isolation";

  for (const [url, needs = {}] of [...MODELS, ...more.map((name) => [`/more/${name}`])]) {
    test(`${url} answers ${where}, alone and batched with another request`, needs, async (t) => {
      const info = await assertChats((await openPage(t, { isolated })).page, url);
      assert.deepEqual([info.backend, info.simd, info.threads], ["cpu", "relaxed", isolated ? 2 : 1]);
      assert.equal(/not cross-origin isolated/.test(info.fallbackReason), !isolated);
    });
  }

  test(`a browser without relaxed SIMD gets only the plain build ${where}`, async (t) => {
    const { page, requests } = await openPage(t, { isolated, setUp: hideRelaxedSimd });
    assert.equal((await assertChats(page, modelUrl("Q4_0"))).simd, "simd128");
    const modules = requests.filter((request) => request.endsWith(".wasm"));
    assert.deepEqual(modules, [`GET /dist/wasm/simd128${isolated ? "-threads" : ""}.wasm`]);
  });

  test(`stories260K tells its story ${where}`, needsData, async (t) => {
    const { page } = await openPage(t, { isolated });
    const [story, chat] = await page.evaluate(async () => {
      const model = await load("/data/stories260K.gguf");
      return [
        (await model.generate({ prompt: "Once upon a time" }, GREEDY)).text,
        await failure(model.generate("Hi")),
      ];
    });
    assert.match(story, /^, there was a little girl named Lily/);
    assert.match(chat, /^template: .*no chat template/);
  });
}
