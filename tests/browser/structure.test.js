// Constrained decoding and tool calls on a real model, checked by Ajv.

import assert from "node:assert/strict";
import { test } from "node:test";
import Ajv from "ajv/dist/2020.js";
import addFormats from "ajv-formats";
import { modelUrl, openPage } from "./support.js";

const ajv = addFormats(new Ajv({ strict: false, multipleOfPrecision: 9 }));
const word = { type: "string", maxLength: 8 };
const digit = { type: "integer", minimum: 0, maximum: 9 };
const closed = (properties, required = Object.keys(properties)) => ({
  type: "object",
  properties,
  required,
  additionalProperties: false,
});

const SCHEMAS = [
  closed({ name: word, age: { type: "integer", minimum: 18, exclusiveMaximum: 100 } }),
  closed({ a: digit, 'b "é"': { type: "boolean" }, c: { type: "null" } }, ["c"]),
  { type: "array", items: { enum: ["red", 1.5, null, { a: [] }] }, minItems: 2, maxItems: 4 },
  { type: "array", prefixItems: [digit, word], items: false, minItems: 2 },
  { type: "string", pattern: "^[A-Z]{2}-\\d{3}$" },
  { type: "string", minLength: 3, maxLength: 5 },
  { type: "string", format: "date" },
  { type: "string", format: "uuid" },
  { type: "string", format: "ipv4" },
  { type: "integer", multipleOf: 7, minimum: -50, maximum: 500 },
  { type: "number", multipleOf: 0.25, exclusiveMinimum: 0, maximum: 2 },
  { const: { fixed: ["a\n", true] } },
  { anyOf: [digit, word, { type: "null" }] },
  { oneOf: [closed({ kind: { const: "dot" } }), closed({ kind: { const: "line" }, length: digit })] },
  { allOf: [{ type: "integer", minimum: 5 }, { maximum: 8 }] },
  { type: ["boolean", "null"] },
  {
    $defs: { point: closed({ x: digit }) },
    ...closed({ from: { $ref: "#/$defs/point" }, to: { $ref: "#/$defs/point" } }),
  },
  {
    type: "object",
    patternProperties: { "^x_[a-c]$": digit },
    additionalProperties: false,
    minProperties: 1,
    maxProperties: 2,
  },
  closed({ points: { type: "array", items: closed({ x: digit, y: digit }), maxItems: 2 } }),
  {
    type: "object",
    propertyCount: "a note",
    properties: { id: digit },
    required: ["id"],
    additionalProperties: { const: 0 },
    maxProperties: 1,
  },
];

test("200 sampled replies fit their schemas, and the grammar compiler is fetched once, on demand", async (t) => {
  const { page, requests } = await openPage(t);
  const fetches = () => requests.filter((request) => request.endsWith("grammar.wasm")).length;
  await page.evaluate(async (url) => {
    globalThis.model = await load(url, { maxConcurrent: 16 });
    await model.generate("Hi", { maxTokens: 1 });
  }, modelUrl("Q4_0"));
  assert.equal(fetches(), 0);
  const replies = await page.evaluate((schemas) => {
    const ask = (_, seed) =>
      model.generate("JSON:", {
        schema: schemas[seed % schemas.length],
        seed,
        temperature: 1.2,
        topK: 0,
        maxTokens: 400,
      });
    return Promise.all(Array.from({ length: 200 }, ask));
  }, SCHEMAS);
  for (const [index, { json, text, finishReason }] of replies.entries()) {
    assert.deepEqual([finishReason, json], ["stop", JSON.parse(text)]);
    assert.ok(ajv.validate(SCHEMAS[index % SCHEMAS.length], json), `${text}: ${ajv.errorsText()}`);
  }
  assert.ok(new Set(replies.map(({ text }) => text)).size > 100);
  assert.equal(fetches(), 1);
});

test("a tool call streams, fits its schema, and its result goes back through a session", async (t) => {
  const { page } = await openPage(t);
  const parameters = closed({ city: word, days: digit });
  const found = await page.evaluate(
    async ([url, parameters]) => {
      const session = (await load(url)).session({
        tools: [{ name: "weather", description: "A forecast", parameters }],
      });
      const pieces = [];
      const options = {
        temperature: 0,
        toolChoice: { name: "weather" },
        maxTokens: 50,
        onToolCall: (piece) => pieces.push(piece),
      };
      const stream = session.stream("What is the weather in Oslo?", options);
      const text = await Array.fromAsync(stream);
      const reply = await stream.reply;
      await session.generate(
        { role: "tool", content: "Rain", toolCallId: reply.toolCalls[0].id },
        { maxTokens: 4 },
      );
      return { pieces, text, reply, messages: session.messages };
    },
    [modelUrl("Q8_0"), parameters],
  );
  const [call] = found.reply.toolCalls;
  assert.deepEqual([found.text, found.reply.finishReason, call.name], [[], "tool_calls", "weather"]);
  assert.ok(ajv.validate(parameters, call.arguments) && found.pieces.length > 4);
  assert.ok(found.pieces.every(({ index, id }) => index === 0 && id === call.id));
  assert.deepEqual(JSON.parse(found.pieces.map((piece) => piece.arguments).join("")), call.arguments);
  assert.deepEqual(
    [found.messages.map(({ role }) => role), found.messages[1].toolCalls],
    [["user", "assistant", "tool", "assistant"], [call]],
  );
});

test("reasoning goes to its listener, and not into the stream", async (t) => {
  const { page } = await openPage(t);
  const [heard, streamed, reply] = await page.evaluate(async (url) => {
    const model = await load(url, { chatTemplate: "{{ messages[0].content }}<think>" });
    const heard = [];
    const stream = model.stream("Well.", { ...GREEDY, onReasoning: (text) => heard.push(text) });
    return [heard, await Array.fromAsync(stream), await stream.reply];
  }, modelUrl("Q4_0"));
  assert.ok(heard.length > 1);
  assert.deepEqual([heard.join(""), streamed.join("")], [reply.reasoning, reply.text]);
});

test("a missing grammar compiler, a bad schema and a crash each fail one request", async (t) => {
  let isMissing = true;
  const intercept = (request, response) =>
    request.url.endsWith("grammar.wasm") && isMissing && !!response.writeHead(404).end();
  const { page } = await openPage(t, { intercept });
  const ask = (options) =>
    page.evaluate((options) => failure(model.generate("Hi", { maxTokens: 3, ...options })), options);
  await page.evaluate(
    async (url) => Object.assign(globalThis, { model: await load(url) }) && null,
    modelUrl("Q4_0"),
  );
  assert.match(await ask({ regex: "a" }), /^backend-unavailable: .*grammar\.wasm/);
  isMissing = false;
  assert.match(await ask({ schema: { not: {} } }), /^schema: no value fits/);
  // Each rule refers to the next, until the stack overflows.
  const chain = Array.from({ length: 15_000 }, (_, index) => `T${index}: T${index + 1}`).join("\n");
  assert.match(await ask({ grammar: `start: T0\n${chain}\nT15000: "a"` }), /^schema: .*too complex/);
  assert.equal(await ask({ regex: "a+" }), "it worked");
});
