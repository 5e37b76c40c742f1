// Prefill, classification and editor completion through the package and the command.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { load } from "minnow-llm";
import { createLanguageModel } from "minnow-llm/prompt-api";
import { assertFails, minnow, minnowJson } from "../command/support.js";
import { tinyFile, USER_DEFINED } from "../gguf.js";
import { modelPath, recorded, scratchFolder } from "../support.js";
import "./support.js";

const GREEDY = { temperature: 0, maxTokens: 4 };
const FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
const DAYS = [
  { role: "user", content: "List the days of the week." },
  { role: "assistant", content: "Monday, Tuesday,", prefix: true },
];
const tinyPath = tinyFile({ extraTokens: FIM.map((text) => [text, USER_DEFINED]) });

let model;
let tiny;
before(async () => {
  model = await load(modelPath("F16"), { threads: 1 });
  tiny = await load(tinyPath, { threads: 1, contextLength: 256 });
});
after(() => Promise.all([model?.dispose(), tiny?.dispose()]));

test("prompts, scores and probabilities are those of transformers", async () => {
  for (const { input, prompt, scores } of recorded("scores.json").cases) {
    const texts = scores.map(({ text }) => text);
    assert.equal(await model.renderPrompt(input), prompt);
    for (const [index, { logprob, tokens }] of (await model.score(input, texts)).entries()) {
      assert.deepEqual(tokens, scores[index].tokens);
      assert.ok(Math.abs(logprob - scores[index].logprob) < 0.05, `${texts[index]}: ${logprob}`);
    }
    const total = scores.reduce((sum, { logprob }) => sum + Math.exp(logprob), 0);
    const results = await model.classify(input, texts);
    assert.deepEqual(results.map(({ label }) => label).toSorted(), texts.toSorted());
    for (const { label, probability } of results) {
      const expected = Math.exp(scores[texts.indexOf(label)].logprob) / total;
      assert.ok(Math.abs(probability - expected) < 0.02, `${label}: ${probability} is not ${expected}`);
    }
  }
});

test("a reply continues a prefix, and a healed prompt its last word", async () => {
  assert.match((await model.generate(DAYS, GREEDY)).text, /^ Wednesday,/);
  const prompt = "The first president of the United States was George Washingt";
  assert.match((await model.generate({ prompt }, { ...GREEDY, tokenHealing: true })).text, /^on\b/);
  assert.doesNotMatch((await model.generate({ prompt }, GREEDY)).text, /^on\b/);
});

test("the Prompt API continues a prefix, within a constraint, and keeps the two as one message", async () => {
  const session = await createLanguageModel(tiny).create({ temperature: 0, topK: 1 });
  const start = [DAYS[0], { role: "assistant", content: "19", prefix: true }];
  const options = { responseConstraint: /^\d{4}$/, omitResponseConstraintInput: true };
  const rest = await session.prompt(start, options);
  assert.match(rest, /^\d\d$/);
  const history = [DAYS[0], { role: "assistant", content: `19${rest}` }];
  await session.append("Thanks.");
  assert.equal(
    session.contextUsage,
    await tiny.countTokens([...history, { role: "user", content: "Thanks." }]),
  );
  await assert.rejects(session.prompt(start.toReversed()), { name: "SyntaxError" });
  await assert.rejects(session.prompt(DAYS, options), { name: "NotSupportedError" });
});

test("a classification can be aborted, and frees its pages", async () => {
  const controller = new AbortController();
  const labels = Array.from({ length: 10_000 }, (_, index) => `${index} ${"a".repeat(90)}`);
  const outcome = tiny.classify("Which?", labels, { signal: controller.signal });
  const aborted = assert.rejects(outcome, { name: "AbortError" });
  while ((await tiny.stats()).running === 0);
  controller.abort();
  await aborted;
  const { running, waiting, cachePages } = await tiny.stats();
  assert.deepEqual([running, waiting, cachePages.used], [0, 0, 0]);
  assert.deepEqual(await tiny.score("Which?", []), []);
  await assert.rejects(tiny.classify("Which?", []), { code: "invalid-argument" });
  await assert.rejects(tiny.classify("a".repeat(300), ["a", "b"]), { code: "context-overflow" });
});

test("an app's id and metadata may be anything, and change no prompt", async () => {
  const metadata = { image: "a".repeat(5 << 20) };
  metadata.self = metadata;
  const messages = [{ role: "user", content: "Hi", id: "first", metadata }];
  assert.equal(await tiny.renderPrompt(messages), "<s>user\nHi</s><s>assistant");
  const [found, expected] = await Promise.all([messages, "Hi"].map((input) => tiny.generate(input, GREEDY)));
  assert.deepEqual(found.tokens, expected.tokens);
});

test("a raw input of any size can be cut to fit", async () => {
  const text = "🐟a".repeat(1 << 20);
  for (const input of [
    { prompt: text },
    { prompt: text, suffix: text },
    { tokens: new Uint8Array(3 << 20) },
  ]) {
    await assert.rejects(tiny.generate(input, GREEDY), { code: "context-overflow" });
    const { usage, droppedTokens } = await tiny.generate(input, { ...GREEDY, overflow: "drop-oldest" });
    assert.ok(usage.promptTokens > 200 && usage.promptTokens <= 252 && droppedTokens > 0);
  }
});

test("the command gives what the package does", async () => {
  const run = (...args) => minnowJson("run", tinyPath, ...args);
  const labels = await tiny.classify("Hi", ["a", "bc"]);
  const found = await run("Hi", "--label", "a", "--label", "bc");
  for (const [index, { label, probability }] of labels.entries())
    assert.ok(found[index].label === label && Math.abs(found[index].probability - probability) < 1e-3);
  assert.match((await minnow("run", tinyPath, "Hi", "--score", "a")).stdout, /^-\d+\.\d{4}\ta\n$/);
  assert.deepEqual(await run("a", "--raw", "--suffix", "b", "--render-prompt"), {
    prompt: `${FIM[0]}a${FIM[1]}b${FIM[2]}`,
  });

  const file = join(scratchFolder(), "chat.json");
  await assertFails(["run", tinyPath, "--session", file, "--continue"], /no reply to continue/);
  const letters = ["--session", file, "--regex", "[a-z]{9}", "--max-tokens", 3];
  const texts = [await run("Hi", "--prefill", "so", ...letters), await run("--continue", ...letters)];
  assert.deepEqual(JSON.parse(readFileSync(file, "utf8")).messages, [
    { role: "user", content: "Hi" },
    { role: "assistant", content: `so${texts[0].text}${texts[1].text}` },
  ]);
  assert.deepEqual(
    texts.map(({ text }) => text.length),
    [3, 3],
  );
});
