// The package's main paths, on a tiny model and one thread, so that `npm run test:quick` can run them.

import assert from "node:assert/strict";
import { test } from "node:test";
import { load, sessions } from "minnow-llm";
import { tinyFile, tinyGguf } from "../gguf.js";
import { using } from "./support.js";

const SEEDED = { seed: 3, maxTokens: 24, ignoreEos: true };
const open = (t, options) => using(t, tinyFile(), { threads: 1, ...options });

test("a stream, a batch of requests and speculative decoding all give the reply of one request", async (t) => {
  const model = await open(t);
  const { text, tokens } = await model.generate("Hello", SEEDED);
  assert.equal(tokens.length, SEEDED.maxTokens);

  let streamed = "";
  for await (const piece of model.stream("Hello", SEEDED)) streamed += piece;
  assert.equal(streamed, text);

  const [same, other] = await Promise.all([3, 4].map((seed) => model.generate("Hello", { ...SEEDED, seed })));
  assert.deepEqual(same.tokens, tokens);
  assert.notDeepEqual(other.tokens, tokens);

  const speculative = await open(t, { draft: "lookup" });
  assert.deepEqual((await speculative.generate("Hello", SEEDED)).tokens, tokens);
});

test("a saved session resumes in another model, with its KV cache", async (t) => {
  const first = (await open(t)).session({ persist: "tiny" });
  await first.generate("a".repeat(40), SEEDED);
  const second = await (await open(t)).session({ persist: "tiny" });
  assert.deepEqual(second.messages, first.messages);
  assert.ok((await second.generate("b", { maxTokens: 1 })).usage.cachedTokens >= 32);
  assert.equal(await sessions.remove("tiny"), true);
});

test("bad input is a typed error, and the model still answers", async (t) => {
  const cut = new Blob([tinyGguf().subarray(0, 200)]);
  await assert.rejects(load(cut, { threads: 1 }), { code: "corrupt-model" });
  const model = await open(t, { contextLength: 64 });
  await assert.rejects(model.generate("Hello", { topP: 2 }), { code: "invalid-argument" });
  await assert.rejects(model.generate("a".repeat(500)), { code: "context-overflow" });
  assert.equal((await model.generate("Hello", { ...SEEDED, maxTokens: 2 })).tokens.length, 2);
});
