// `minnow run` with schemas, tools, speculative decoding, LoRA adapters and saved sessions.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { dataFolder, modelPath, needsData, recorded, scratchFolder } from "../support.js";
import { convertTiny, convertTinyAdapter, tiny } from "../tiny.js";
import { assertFails, minnow, minnowJson } from "./support.js";

const GREEDY = ["--temperature", 0, "--max-tokens", 40];
const run = (...args) => minnowJson("run", modelPath("Q8_0"), ...args, ...GREEDY);

function writeScratch(content) {
  const file = join(scratchFolder(), "file");
  writeFileSync(file, typeof content === "string" ? content : JSON.stringify(content));
  return file;
}

test("--schema, --regex and --grammar constrain the answer", async () => {
  const question = "What is the capital of France?";
  const schema = {
    type: "object",
    properties: { city: { enum: ["Paris"] } },
    required: ["city"],
    additionalProperties: false,
  };
  assert.deepEqual((await run(question, "--schema", writeScratch(schema))).json, { city: "Paris" });
  assert.match((await run(question, "--regex", "-\\d{3}")).text, /^-\d{3}$/);
  assert.match((await run(question, "--grammar", writeScratch('start: "yes" | "no"'))).text, /^(yes|no)$/);
  await assertFails(
    ["run", modelPath("Q8_0"), "Hi", "--schema", writeScratch({ $ref: "#/missing" })],
    /"\$ref".*\[schema]/,
  );
  await assertFails(["run", modelPath("Q8_0"), "Hi", "--schema", writeScratch("{")], /is not JSON/);
});

test("--session carries a tool call and its KV cache over to the next run", async () => {
  const session = join(scratchFolder(), "chat.json");
  const tools = writeScratch([
    { name: "clock", parameters: { properties: { zone: { enum: ["UTC"] } }, required: ["zone"] } },
  ]);
  const common = ["--tools", tools, "--session", session];
  const { stdout } = await minnow(
    "run",
    modelPath("Q8_0"),
    "Time?",
    ...common,
    "--tool-choice",
    "clock",
    ...GREEDY,
  );
  const call = JSON.parse(stdout);
  assert.deepEqual([call.name, call.arguments], ["clock", { zone: "UTC" }]);
  assert.ok((await run("9:00", ...common, "--tool-choice", "none")).usage.cachedTokens > 100);
  const { version, messages } = JSON.parse(readFileSync(session, "utf8"));
  assert.deepEqual(
    [version, messages.length, messages[2]],
    [1, 4, { role: "tool", content: "9:00", toolCallId: call.id }],
  );

  const other = writeScratch({ name: "something else" });
  await assertFails(["run", modelPath("Q8_0"), "Hi", "--session", other], /not a saved session/);
  assert.equal(readFileSync(other, "utf8"), '{"name":"something else"}');
});

test("--draft changes no token", async () => {
  // The very first draft tokens are accepted here. Whether later ones are proposed depends on timing.
  const prompt = [
    "One fish, two fish, red fish, blue fish. ".repeat(4).slice(0, -" fish, red fish, blue fish. ".length),
    "--raw",
  ];
  const { tokens, speculation } = await run(...prompt, "--draft", "none");
  assert.equal(speculation, undefined);
  for (const draft of ["lookup", modelPath("Q4_0")]) {
    const reply = await run(...prompt, "--draft", draft);
    assert.deepEqual([reply.tokens, reply.speculation.acceptedTokens > 0], [tokens, true]);
  }
});

test("--adapter runs what convert made of peft's files", async () => {
  const base = convertTiny(tiny.models["llama-3.2"]);
  const adapter = convertTinyAdapter("llama-3.2");
  // The prompt is token 0, so this is the recording's first value.
  const { logprobs } = await minnowJson(
    "run",
    base,
    "a",
    "--raw",
    "--adapter",
    adapter,
    "--logprobs",
    64,
    "--stop",
    "b",
    "--seed",
    1,
  );
  const expected = recorded("adapters.json").adapters["llama-3.2"].peft.split(" ")[0] / 1000;
  assert.ok(Math.abs(logprobs[0].top.find(({ token }) => token === 0).logprob - expected) < 0.02);
  await assertFails(["run", modelPath("Q8_0"), "Hi", "--adapter", adapter], /for another model/);
});

test("a q8_0 KV cache costs under 0.5% of perplexity", needsData, async () => {
  const text = join(dataFolder, "text", "wiki.test.raw");
  // With quantised weights, any change rounds the activations differently, which alone moves this figure by 0.3%.
  const model = modelPath("F16");
  const options = ["--text", text, "--chunks", 4, "--kv-cache", "q8_0", "--baseline", model];
  const scores = await minnowJson("eval", model, ...options);
  assert.ok(scores.kld > 0 && scores.perplexity / scores.baselinePerplexity < 1.005, JSON.stringify(scores));
});
