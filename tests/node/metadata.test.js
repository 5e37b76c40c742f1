// GGUF metadata that affects generation, in the forms that published files use.

import assert from "node:assert/strict";
import { test } from "node:test";
import { load } from "minnow-llm";
import { minnowJson } from "../command/support.js";
import { FIRST_EXTRA, f32, i32, TEMPLATE, tinyFile, USER_DEFINED } from "../gguf.js";
import { convertTiny, tiny } from "../tiny.js";
import { using } from "./support.js";

const open = (t, options) => using(t, tinyFile(options), { threads: 1 });

test("the file's sampling parameters are the defaults, and a request's override them", async (t) => {
  const advice = {
    temp: f32(1.5),
    top_k: i32(7),
    top_p: f32(0.8),
    min_p: f32(0.1),
    penalty_repeat: f32(1.5),
  };
  const same = { temperature: 1.5, topK: 7, topP: 0.8, minP: 0.1, repeatPenalty: 1.5 };
  const usual = { temperature: 0.7, topK: 40, topP: 0.95, minP: 0, repeatPenalty: 1 };
  const file = tinyFile({
    metadata: Object.fromEntries(
      Object.entries(advice).map(([key, value]) => [`general.sampling.${key}`, value]),
    ),
  });
  const advised = await using(t, file, { threads: 1 });
  const plain = await open(t);
  const ask = (model, options) => model.generate("Hi", { seed: 1, maxTokens: 30, ...options });
  const expected = await ask(plain, same);
  assert.notDeepEqual(expected.tokens, (await ask(plain)).tokens);
  assert.deepEqual((await ask(advised)).tokens, expected.tokens);
  assert.deepEqual((await ask(advised, usual)).tokens, (await ask(plain)).tokens);
  assert.deepEqual(
    (await minnowJson("run", file, "Hi", "--seed", 1, "--max-tokens", 30)).tokens,
    expected.tokens,
  );
  const body = { messages: [{ role: "user", content: "Hi" }], seed: 1, max_tokens: 30 };
  assert.equal((await advised.chat.completions.create(body)).choices[0].message.content, expected.text);
});

test("convert carries a checkpoint's sampling parameters over", async () => {
  const generation = { temperature: 0.6, top_k: 20, repetition_penalty: 1.05, suppress_tokens: [3] };
  const { metadata } = await minnowJson(
    "inspect",
    convertTiny(tiny.models.qwen3, { "generation_config.json": generation }),
  );
  const keys = [
    "general.sampling.temp",
    "general.sampling.top_k",
    "general.sampling.penalty_repeat",
    "tokenizer.ggml.suppress_tokens",
  ];
  assert.deepEqual(
    keys.map((key) => metadata[key]),
    Object.values(generation),
  );
});

test("a suppressed token is never chosen, and code models' end-of-file tokens end a reply", async (t) => {
  const ends = ["<|file_sep|>", "<|fim_pad|>", "<|repo_name|>", "<named>"];
  const metadata = {
    "tokenizer.ggml.suppress_tokens": [100, 99_999].map(i32),
    "tokenizer.ggml.fim_sep_token_id": FIRST_EXTRA + 3,
  };
  const model = await open(t, { metadata, extraTokens: ends.map((text) => [text, USER_DEFINED]) });
  const favouring = (logitBias) => model.generate("Hi", { logitBias, maxTokens: 2 });
  assert.deepEqual((await favouring({ 100: 200, 101: 100 })).tokens, [101, 101]);
  for (const index of ends.keys()) {
    const { finishReason, tokens } = await favouring({ [FIRST_EXTRA + index]: 100 });
    assert.deepEqual([finishReason, tokens], ["stop", []], ends[index]);
  }
});

test("a key that Minnow would not obey is refused by name", async () => {
  const file = tinyFile({ metadata: { "llama.rope.global.freq_base": f32(1e6) } });
  await assert.rejects(load(file, { threads: 1 }), {
    code: "unsupported-model",
    message: /llama\.rope\.global\.freq_base/,
  });
});

test("a message cannot inject a template, tool or reasoning tag, even one that the file marks as user-defined", async (t) => {
  const tags = [
    "<|tool_call>",
    "<tool_call|>",
    "<tool_response|>",
    '<|"|>',
    "<channel|>",
    "<note>",
    "<|user|>",
  ];
  const harmless = "<b>";
  // With these tokens, ordinary merges could produce the tag too.
  const pieces = ["<", "n", "o", "t", "e", ">", "<n", "<no", "<not", "<note"].map((text) => [text, 1]);
  const model = await open(t, {
    extraTokens: [...[...tags, harmless].map((text) => [text, USER_DEFINED]), ...pieces],
    metadata: {
      "tokenizer.chat_template": `{# <|tool_call> <tool_response|> <channel|> #}<note>${TEMPLATE}`,
    },
  });
  for (const role of ["user", "tool"]) {
    const count = (content) => model.countTokens([{ role, content }]);
    const empty = await count("");
    for (const tag of tags) assert.ok((await count(tag)) - empty > 1, `${tag} in a message of the ${role}`);
    assert.equal((await count(harmless)) - empty, 1);
  }
  // The template's own is still one token: BOS, that, and then "<s>user\n</s><s>assistant".
  assert.equal(await model.countTokens(""), 2 + 3 + "user\nassistant".length);
});
