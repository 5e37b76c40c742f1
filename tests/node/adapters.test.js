// minnow-llm/ai-sdk under the `ai` package, and minnow-llm/prompt-api.

import assert from "node:assert/strict";
import { join } from "node:path";
import { after, test } from "node:test";
import { embedMany, generateText, Output, stepCountIs, streamText, tool } from "ai";
import { load } from "minnow-llm";
import { minnow } from "minnow-llm/ai-sdk";
import { createLanguageModel } from "minnow-llm/prompt-api";
import { z } from "zod";
import { tinyFile } from "../gguf.js";
import { collect } from "../openai.js";
import { modelPath, scratchFolder, testFiles } from "../support.js";

process.env.MINNOW_CACHE = scratchFolder();

const QUESTION = "What is the capital of France?";
const model = minnow(modelPath("Q8_0"));
const ask = { model, prompt: QUESTION, temperature: 0, maxOutputTokens: 60 };
const place = z.object({ city: z.enum(["Paris", "Lyon"]) });
after(model.unload);

test("streamText and generateText give the same text, with usage", async () => {
  const short = { ...ask, maxOutputTokens: 7 };
  const streamed = streamText(short);
  const whole = await generateText(short);
  const pieces = await collect(streamed.textStream);
  assert.deepEqual(
    [pieces.join(""), whole.text, await streamed.finishReason],
    [whole.text, "The capital of France is Paris.", "length"],
  );
  assert.deepEqual([(await streamed.usage).outputTokens, whole.usage.inputTokens], [pieces.length, 37]);
});

test("structured output is complete, and streams", async () => {
  const output = Output.object({ schema: place });
  assert.deepEqual((await generateText({ ...ask, output })).output, { city: "Paris" });
  assert.deepEqual((await collect(streamText({ ...ask, output }).partialOutputStream)).at(-1), {
    city: "Paris",
  });
});

test("a tool is called, and its result goes back to the model", async () => {
  const asked = [];
  const calling = {
    ...ask,
    tools: {
      weather: tool({ inputSchema: place, execute: (input) => asked.push(input) && { sky: "sunny" } }),
    },
    prepareStep: ({ stepNumber }) => ({
      toolChoice: stepNumber === 0 ? { type: "tool", toolName: "weather" } : "none",
    }),
    stopWhen: stepCountIs(2),
  };
  const { steps } = await generateText(calling);
  assert.deepEqual([steps[0].finishReason, steps[0].toolCalls[0].input], ["tool-calls", asked[0]]);
  assert.ok(steps[1].text !== "" && steps[1].usage.inputTokens > steps[0].usage.totalTokens);
  const types = (await collect(streamText(calling).fullStream)).map(({ type }) => type);
  assert.match(
    types.join(" "),
    /tool-input-start (tool-input-delta )+tool-input-end tool-call tool-result .*text-delta/,
  );
  assert.deepEqual(asked, [asked[0], asked[0]]);
});

test("a required call among two tools ends cleanly, and whole calls are executed", async () => {
  let executed = 0;
  const counting = tool({ inputSchema: place, execute: () => ++executed });
  const calling = { ...ask, tools: { weather: counting, time: counting }, toolChoice: "required" };
  const { finishReason, rawFinishReason, usage } = await generateText(calling);
  assert.deepEqual([finishReason, rawFinishReason, executed], ["tool-calls", "tool_calls", 1]);

  // With its end token banned, the model is in a second call when it runs out of tokens.
  const cut = await generateText({
    ...calling,
    maxOutputTokens: usage.outputTokens + 3,
    providerOptions: { minnow: { maxToolCalls: 2, logitBias: { 2: -100 } } },
  });
  assert.deepEqual([cut.finishReason, cut.rawFinishReason, executed], ["tool-calls", "length", 2]);
});

test("an assistant's message that comes last is continued", async () => {
  const messages = [
    { role: "user", content: "List the days of the week." },
    { role: "assistant", content: "Monday, Tuesday," },
  ];
  assert.match(
    (await generateText({ model, messages, temperature: 0, maxOutputTokens: 2 })).text,
    /^ Wednesday/,
  );
});

test("errors and aborts reach the caller, and embeddings work", async (t) => {
  await assert.rejects(generateText({ ...ask, model: minnow("gone.gguf") }), { code: "invalid-argument" });
  const image = [{ role: "user", content: [{ type: "image", image: new Uint8Array(4) }] }];
  await assert.rejects(generateText({ model, messages: image }), /takes no images/);
  const parts = await collect(
    streamText({ ...ask, providerOptions: { minnow: { minP: 9 } }, onError() {} }).fullStream,
  );
  assert.match(parts.find(({ type }) => type === "error").error.message, /minP/);

  const controller = new AbortController();
  const types = [];
  const endless = {
    ...ask,
    providerOptions: { minnow: { ignoreEos: true } },
    abortSignal: controller.signal,
  };
  for await (const { type } of streamText(endless).fullStream)
    if (types.push(type) && type === "text-delta") controller.abort();
  assert.equal(types.at(-1), "abort");

  const embedder = minnow.embeddingModel(join(testFiles.models, "MiniLM-F16.gguf"));
  t.after(embedder.unload);
  assert.deepEqual(
    (await embedMany({ model: embedder, values: ["a", "b"] })).embeddings.map(({ length }) => length),
    [384, 384],
  );
});

test("LanguageModel's sessions prompt, stream, append, clone, overflow and end", async (t) => {
  const LanguageModel = createLanguageModel(modelPath("Q8_0"), { contextLength: 128 });
  t.after(LanguageModel.unload);
  const progress = [];
  const image = { expectedInputs: [{ type: "image" }] };
  assert.deepEqual(
    [
      await LanguageModel.availability(),
      await LanguageModel.availability(image),
      await createLanguageModel("gone").availability(),
    ],
    ["available", "unavailable", "unavailable"],
  );
  await assert.rejects(LanguageModel.create(image), { name: "NotSupportedError" });
  const session = await LanguageModel.create({
    temperature: 0,
    topK: 1,
    initialPrompts: [{ role: "system", content: "Be brief." }],
    monitor: (monitor) => monitor.addEventListener("downloadprogress", ({ loaded }) => progress.push(loaded)),
  });
  assert.deepEqual([progress, session.contextWindow, session.inputUsage > 0], [[0, 1], 128, true]);

  const twin = await session.clone();
  const expected = session.contextUsage + (await session.measureContextUsage(QUESTION));
  const [answer, pieces] = await Promise.all([
    session.prompt(QUESTION),
    collect(twin.promptStreaming(QUESTION)),
  ]);
  assert.match(answer, /Paris/);
  assert.deepEqual([pieces.join(""), session.contextUsage], [answer, expected + pieces.length]);
  assert.equal(await twin.prompt("Say it again.", { responseConstraint: /^(Paris|Lyon)$/ }), "Paris");
  assert.equal(
    typeof JSON.parse(await twin.prompt("Sure?", { responseConstraint: { type: "boolean" } })),
    "boolean",
  );

  let overflows = 0;
  session.oncontextoverflow = () => overflows++;
  await session.append("word ".repeat(95));
  await session.prompt(QUESTION, { responseConstraint: /Paris/, omitResponseConstraintInput: true });
  assert.equal(overflows, 1);
  await assert.rejects(session.prompt("word ".repeat(200)), { name: "QuotaExceededError" });
  const cut = session.prompt(QUESTION);
  session.destroy();
  for (const late of [cut, session.prompt("a"), session.measureContextUsage("a")])
    await assert.rejects(late, { name: "AbortError" });
});

test("samplingMode is shown, kept by a clone, and changes the sampling", async (t) => {
  const LanguageModel = createLanguageModel(tinyFile(), { contextLength: 128 });
  t.after(LanguageModel.unload);
  const varietyOf = async (samplingMode) => {
    const session = await LanguageModel.create({ samplingMode });
    const clones = await Promise.all([1, 2, 3].map(() => session.clone()));
    assert.equal(clones[0].samplingMode, samplingMode ?? "balanced");
    return new Set(await Promise.all(clones.map((clone) => clone.prompt("Hi")))).size;
  };
  assert.equal(await varietyOf("most-predictable"), 1);
  for (const mode of [undefined, "most-creative"]) assert.ok((await varietyOf(mode)) > 1);
  for (const options of [{ samplingMode: "wild" }, { samplingMode: "creative", topK: 1 }])
    await assert.rejects(LanguageModel.create(options), TypeError);
});

test("the SDK's reasoning turns thinking off, or on with a warning", async (t) => {
  const thinker = minnow(tinyFile(), {
    chatTemplate: "a{% if enable_thinking is defined %}a{% if not enable_thinking %}a{% endif %}{% endif %}",
  });
  t.after(thinker.unload);
  // As version 7 calls a provider.
  const call = async (reasoning) => {
    const prompt = [{ role: "user", content: [{ type: "text", text: "Hi" }] }];
    const { usage, warnings } = await thinker.doGenerate({ prompt, reasoning, maxOutputTokens: 1 });
    return [usage.inputTokens.total - 1, ...warnings.map(({ feature }) => feature)];
  };
  assert.deepEqual(await Promise.all([undefined, "provider-default", "high", "none"].map(call)), [
    [1],
    [1],
    [2, "reasoning"],
    [3],
  ]);
});

test("a model that was passed in already loaded is not freed by its adapter", async () => {
  const own = await load(modelPath("Q4_0"));
  await minnow(own).unload();
  assert.match((await generateText({ ...ask, model: minnow(own), maxOutputTokens: 8 })).text, /Paris/);
  await own.dispose();
});
