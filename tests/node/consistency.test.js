// A few rules exist both in the runtime and in TypeScript, where they must work with no wasm or with no request. These
// tests check that the two copies agree.

import assert from "node:assert/strict";
import { test } from "node:test";
import { createLanguageModel } from "minnow-llm/prompt-api";
import { toRequest } from "../../dist/fallback/request.js";
import { tinyFile } from "../gguf.js";
import { using } from "./support.js";

const SEEDED = { seed: 1, maxTokens: 40 };

test("the runtime reads the fallback's OpenAI request as the options that it was made from", async (t) => {
  const model = await using(t, tinyFile(), { threads: 1 });
  const throughOpenAi = async (input, options) => {
    const { body } = toRequest(input, options);
    const { choices, usage } = await model.chat.completions.create({ ...body, stream: false });
    return [choices[0].message.content ?? "", usage.prompt_tokens, usage.completion_tokens];
  };
  const directly = async (input, options) => {
    const { text, usage } = await model.generate(input, options);
    return [text, usage.promptTokens, usage.completionTokens];
  };

  const baseline = await directly("Hi", SEEDED);
  const parameters = {
    type: "object",
    properties: { city: { enum: ["Paris"] } },
    required: ["city"],
    additionalProperties: false,
  };
  const tools = [{ name: "weather", parameters }];
  for (const change of [
    { maxTokens: 3 },
    { seed: 2 },
    { temperature: 3 },
    { topK: 2 },
    { topP: 0.2 },
    { minP: 0.6 },
    { repeatPenalty: 50 },
    { presencePenalty: -5 },
    { frequencyPenalty: -5 },
    { stop: [/[!-~]/.exec(baseline[0])[0]] },
    { schema: { enum: ["Paris"] } },
    { tools, toolChoice: { name: "weather" } },
  ]) {
    const options = { ...SEEDED, ...change };
    const expected = await directly("Hi", options);
    assert.notDeepEqual(expected, baseline, `${JSON.stringify(change)} has no effect`);
    assert.deepEqual(await throughOpenAi("Hi", options), expected, JSON.stringify(change));
  }

  // This model shows no effect of these options, but the runtime rejects any field that it does not know.
  const options = { ...SEEDED, ignoreEos: true, thinking: false, tools, toolChoice: "none" };
  const toolCalls = [{ id: "1", name: "weather", arguments: { city: "Paris" } }];
  const messages = [
    { role: "user", content: "Hi" },
    { role: "assistant", content: "", reasoning: "Look it up.", toolCalls },
    { role: "tool", content: "Sunny", toolCallId: "1" },
  ];
  assert.deepEqual(await throughOpenAi(messages, options), await directly(messages, options));
});

test("the Prompt API's params() are the engine's sampling defaults", async (t) => {
  const model = await using(t, tinyFile(), { threads: 1 });
  const { defaultTemperature, defaultTopK } = await createLanguageModel(model).params();
  const sample = async (options) =>
    (await model.generate("Hi", { seed: 1, maxTokens: 400, ignoreEos: true, topP: 1, ...options })).tokens;
  const expected = await sample();
  assert.deepEqual(await sample({ temperature: defaultTemperature, topK: defaultTopK }), expected);
  assert.notDeepEqual(await sample({ temperature: defaultTemperature + 0.05 }), expected);
  assert.notDeepEqual(await sample({ topK: defaultTopK + 1 }), expected);
});

test("a session and the runtime take the same values of overflow", async (t) => {
  const model = await using(t, tinyFile(), { threads: 1 });
  const refusal = await model.generate("Hi", { overflow: "other" }).catch((error) => error);
  const choicesIn = ({ message }) => message.match(/"[a-z-]+"/g).filter((choice) => choice !== '"other"');
  assert.throws(
    () => model.session({ overflow: "other" }),
    (error) => {
      assert.deepEqual([error.code, choicesIn(error)], [refusal.code, choicesIn(refusal)]);
      return true;
    },
  );
  for (const overflow of ["drop-oldest", "error"])
    await model.session({ overflow }).generate("Hi", { maxTokens: 1 });
});
