// Every architecture, and embeddings, on the CPU in Chromium.

import assert from "node:assert/strict";
import { test } from "node:test";
import { assertAgrees, assertEmbeds, generating, serveTiny } from "./architectures.js";
import { modelUrl, openPage } from "./support.js";

test("every architecture that generates gives transformers' log-probabilities", async (t) => {
  const { page } = await openPage(t, { intercept: serveTiny });
  for (const name of generating) await assertAgrees(page, name, { threads: 2 });
});

test("MiniLM gives sentence-transformers' vectors", async (t) => {
  await assertEmbeds(t, (await openPage(t)).page, {});
});

test("embed takes any number of texts, and refuses what it cannot embed", async (t) => {
  const { page } = await openPage(t);
  const found = await page.evaluate(async (chatModel) => {
    const model = await load("/models/MiniLM-Q8_0.gguf", { contextLength: 32 });
    const long = "fish ".repeat(40);
    const many = Array.from({ length: 1100 }, (_, index) => `${index % 550}`);
    const vectors = await model.embed(many);
    const controller = new AbortController();
    const aborted = failure(model.embed(many, { signal: controller.signal }));
    controller.abort();
    return {
      counts: [vectors.length, new Set(vectors.map(String)).size, (await model.embed([])).length],
      isCutToFit:
        `${await model.embed(long, { truncate: true })}` === `${await model.embed("fish ".repeat(30))}`,
      failures: [
        await aborted,
        await failure(model.embed(["a", long])),
        await failure(model.embed([1])),
        await failure(model.generate("Hi")),
        await failure((await load(chatModel)).embed("Hi")),
      ],
    };
  }, modelUrl("Q4_0"));
  assert.deepEqual([found.counts, found.isCutToFit], [[1100, 550, 0], true]);
  const causes = [
    /^AbortError/,
    /^context-overflow: text 1: the text has 42 tokens/,
    /^invalid-argument/,
    /^unsupported-model: .*use embed/,
    /^unsupported-model: .*embedding model/,
  ];
  for (const [index, cause] of causes.entries()) assert.match(found.failures[index], cause);
});
