// Standard Schemas, the checks on a server's answer, and JavaScript's regular expressions.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { test } from "node:test";
import { loadWithFallback } from "minnow-llm/fallback";
import { createLanguageModel } from "minnow-llm/prompt-api";
import { z } from "zod";
import { z as z3 } from "zod/v3";
import { FIRST_EXTRA, tinyFile } from "../gguf.js";
import { listen } from "../programs.js";
import { dataFolder, needsData } from "../support.js";
import { using } from "./support.js";

const fish = z.object({ name: z.enum(["cod", "eel"]) });
const SHORT = { maxTokens: 60, seed: 1 };

test("a Standard Schema constrains and validates an answer or a call, wherever a schema goes", async (t) => {
  const model = await using(t, tinyFile());
  const isFish = (value) => assert.deepEqual(fish.parse(value), value);
  isFish((await model.generate("Hi", { ...SHORT, schema: fish })).json);
  isFish((await model.generate("Hi", { ...SHORT, schema: z.toJSONSchema(fish) })).json);
  assert.equal(
    (await model.generate("Hi", { ...SHORT, schema: fish.transform(({ name }) => name.length) })).json,
    3,
  );
  const never = fish.refine(() => false, { message: "Not in season", path: ["name"] });
  const refusal = { code: "schema", message: /at \/name: Not in season/ };
  await assert.rejects(model.stream("Hi", { ...SHORT, schema: never }).reply, refusal);

  const calling = { maxTokens: 200, toolChoice: { name: "eat" } };
  const tools = (parameters) => [{ type: "function", function: { name: "eat", parameters } }];
  isFish(
    (await model.session({ tools: tools(fish), persist: "zod" }).generate("Hi", calling)).toolCalls[0]
      .arguments,
  );
  isFish(
    (await model.session({ persist: "zod" }).generate([{ role: "tool", content: "" }], calling)).toolCalls[0]
      .arguments,
  );
  const fussy = model.session({ tools: tools(never) });
  for (const session of [fussy, fussy.clone()])
    await assert.rejects(session.generate("Hi", calling), refusal);
  assert.deepEqual(fussy.messages, []);

  const response_format = { type: "json_schema", json_schema: { name: "fish", schema: fish } };
  const { choices } = await model.chat.completions.create({
    messages: [{ role: "user", content: "Hi" }],
    response_format,
  });
  isFish(JSON.parse(choices[0].message.content));
});

test("a range beyond the integers that a double holds exactly is still a range", async (t) => {
  const model = await using(t, tinyFile());
  const { json } = await model.generate("Hi", {
    ...SHORT,
    schema: { type: "integer", minimum: 1e18, maximum: 2e18 },
  });
  assert.ok(json >= 1e18 && json <= 2e18, `${json}`);
});

test("any other instance in a schema's place is refused", async (t) => {
  const model = await using(t, tinyFile());
  const wrong = [
    new (class Fish {})(),
    z3.object({}),
    { name: z.string() },
    { properties: { a: /a/ } },
    new Map(),
  ];
  for (const schema of wrong) {
    await assert.rejects(model.generate("Hi", { ...SHORT, schema }), { code: "invalid-argument" });
    await assert.rejects(model.generate("Hi", { ...SHORT, tools: [{ name: "a", parameters: schema }] }), {
      code: "invalid-argument",
    });
  }
  await assert.rejects(model.generate("Hi", { schema: z.date() }), { code: "schema" });
});

/** A fallback whose server gives `server.delta` as its whole reply, unless `server.refuse` gives a reason not to. */
async function hosted(t) {
  const server = { bodies: [], refuse: () => undefined };
  const answer = async (request, response) => {
    const body = await json(request);
    const message = server.refuse(body);
    server.bodies.push(body);
    if (message) return response.writeHead(400).end(JSON.stringify({ error: { message } }));
    const chunk = { choices: [{ delta: server.delta, finish_reason: "stop" }] };
    response
      .writeHead(200, { "Content-Type": "text/event-stream" })
      .end(`data: ${JSON.stringify(chunk)}\n\n`);
  };
  const url = await listen(t, createServer(answer));
  server.model = await loadWithFallback("package.json", {
    server: { url, model: "large" },
    when: { failed: true },
  });
  server.answer = (schema, value) => {
    server.delta = { content: JSON.stringify(value) };
    return server.model.generate("Hi", { schema });
  };
  return server;
}

test("a server is sent only what the caller set, and its answer fits or the request fails", async (t) => {
  const server = await hosted(t);
  assert.deepEqual((await server.answer(fish, { name: "cod" })).json, { name: "cod" });
  assert.deepEqual(Object.keys(server.bodies[0]).sort(), [
    "messages",
    "model",
    "response_format",
    "stream",
    "stream_options",
  ]);
  assert.equal(server.bodies[0].response_format.json_schema.strict, true);
  for (const schema of [fish, z.toJSONSchema(fish)])
    await assert.rejects(server.answer(schema, { name: "pike" }), {
      code: "schema",
      message: /\/name breaks "enum"/,
    });
  await assert.rejects(
    server.answer(
      fish.refine(() => false),
      { name: "cod" },
    ),
    { code: "schema" },
  );
  for (const [format, good, bad] of [
    ["date", "2024-02-29", "2023-02-29"],
    ["email", "a@b.c", "a b"],
    ["ipv6", "::1", "1::1::1"],
  ]) {
    assert.equal((await server.answer({ format }, good)).json, good);
    await assert.rejects(server.answer({ format }, bad), { code: "schema" });
  }

  for (const [name, values] of [
    ["eat", '{"name":1}'],
    ["other", '{"name":"cod"}'],
  ]) {
    server.delta = { tool_calls: [{ id: "1", function: { name, arguments: values } }] };
    await assert.rejects(
      server.model.generate("Hi", { tools: [{ name: "eat", parameters: z.toJSONSchema(fish) }] }),
      { code: "schema" },
    );
  }
  server.refuse = (body) =>
    body.response_format.json_schema.strict && "Invalid schema for response_format 'answer'";
  assert.deepEqual((await server.answer({ type: "object" }, { a: 1 })).json, { a: 1 });
});

test("a server is asked for no invented keys, and its calls are bounded", async (t) => {
  const server = await hosted(t);
  const sent = async (schema) => {
    await server.answer(schema, {});
    return server.bodies.at(-1).response_format.json_schema.schema;
  };
  assert.deepEqual(await sent({ properties: {} }), { properties: {}, additionalProperties: false });
  const joined = {
    $defs: { a: { properties: { a: {} } } },
    allOf: [{ $ref: "#/$defs/a" }, { properties: {} }],
  };
  assert.deepEqual(await sent(joined), joined);

  server.delta = { tool_calls: [0, 1, 2].map((index) => ({ index, function: { name: "eat" } })) };
  for (const maxToolCalls of [1, 2]) {
    const { toolCalls } = await server.model.generate("Hi", { tools: [{ name: "eat" }], maxToolCalls });
    assert.equal(toolCalls.length, maxToolCalls);
    assert.equal(server.bodies.at(-1).parallel_tool_calls, maxToolCalls === 1 ? false : undefined);
  }
  for (const input of [{ prompt: "a", suffix: "b" }, [{ role: "assistant", content: "a", prefix: true }]])
    await assert.rejects(server.model.generate(input), /(suffix|prefix) cannot be sent to a server/);
});

test(
  "a server's answer is judged as the JSON Schema Test Suite says, or its schema is refused",
  needsData,
  async (t) => {
    const server = await hosted(t);
    const folder = join(dataFolder, "json-schema");
    const counts = { judged: 0, refused: 0 };
    // The suite treats `format` as an annotation, but Minnow enforces it. The other file needs a remote
    // meta-schema.
    for (const name of readdirSync(folder).filter(
      (name) => !["format.json", "vocabulary.json"].includes(name),
    )) {
      for (const { schema, tests, description } of JSON.parse(readFileSync(join(folder, name), "utf8"))) {
        for (const { data, valid } of tests) {
          const outcome = await server.answer(schema, data).then(
            () => true,
            ({ message }) => message,
          );
          const isRefused = /cannot be checked against/.test(outcome);
          counts[isRefused ? "refused" : "judged"]++;
          if (!isRefused)
            assert.equal(
              outcome === true,
              valid,
              `${name}: ${description}: ${JSON.stringify(data)}: ${outcome}`,
            );
        }
      }
    }
    t.diagnostic(JSON.stringify(counts));
    assert.ok(counts.judged > 800, JSON.stringify(counts));
  },
);

test("the Prompt API's RegExp means what it does in JavaScript", async (t) => {
  // This model favours digits and letters that JavaScript's \d and \w do not match.
  const extraTokens = ["٣", "é", "\r", "\u0085"].map((text) => [text, 1]);
  const edit = (tensors) =>
    tensors.get("token_embd.weight").values.forEach((value, at, all) => {
      if (at >= 32 * FIRST_EXTRA) all[at] = 20 * value;
    });
  const LanguageModel = createLanguageModel(await using(t, tinyFile({ extraTokens, edit })));
  const ask = async (responseConstraint) =>
    (await LanguageModel.create({ samplingMode: "most-creative" })).prompt("Hi", { responseConstraint });
  const expressions = [
    /^\d{6}$/,
    /^\w{6}$/,
    /^\s{4}$/,
    /^[\d-x]{6}$/,
    /^[^\D5]{4}$/,
    /^.{6}$/u,
    /^[a&&b~~[]{4}$/,
    /^a{,2}\/<\u0041\x42\cJ$/,
    /^(?<word>yes|no)$|^maybe$/i,
    /^\p{Lu}\u{1f41f}\ud83d\udc1f$/u,
    /^[+-/]{3}[\b]$/,
    /^[sk]{8}$/i,
    /^.{6}🐟$/,
    // biome-ignore lint/correctness/noEmptyCharacterClassInRegex: it is valid, and Rust reads it otherwise
    /^[^]{2}$/u,
  ];
  for (const expression of expressions)
    for (let round = 0; round < 5; round++) assert.match(await ask(expression), expression);
  for (const expression of [/a(?=b)/, /(a)\1/, /\ba/, /a^b/])
    await assert.rejects(ask(expression), { name: "NotSupportedError" });
  await assert.rejects(ask({ $ref: "#/missing" }), { name: "NotSupportedError" });
  for (const wrong of ["a", new Map()]) await assert.rejects(ask(wrong), TypeError);
  assert.match(JSON.parse(await ask({ type: "string", pattern: "^\\d{3}\\w{3}$" })), /^\d{3}\w{3}$/);
});
