// `minnow serve`, through the official OpenAI client.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import { test } from "node:test";
import { zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";
import { tinyFile } from "../gguf.js";
import { assertCompletes, assertEmbeds, assertReranks, tools } from "../openai.js";
import { eventually } from "../programs.js";
import { modelPath, testFiles } from "../support.js";
import { serve } from "./server.js";
import { assertFails, start } from "./support.js";

const hello = {
  model: "any",
  messages: [{ role: "user", content: "What is the capital of France?" }],
  temperature: 0,
};

test("the openai client chats, streams, calls tools and parses", async (t) => {
  const { client } = await serve(t, modelPath("Q8_0"), "--api-key", "key");
  await assertCompletes(client);
  assert.deepEqual(
    (await client.models.list()).data.map(({ id }) => id),
    ["SmolLM2-135M-Instruct-Q8_0"],
  );

  const response_format = zodResponseFormat(z.object({ city: z.enum(["Paris", "Lyon"]) }), "answer");
  const [parsed] = (await client.chat.completions.parse({ ...hello, response_format })).choices;
  assert.deepEqual(parsed.message.parsed, { city: "Paris" });
  const tool_choice = { type: "function", function: { name: "weather" } };
  const streamed = await client.chat.completions
    .stream({ ...hello, tools, tool_choice, logprobs: true })
    .finalChatCompletion();
  const [{ message, logprobs, finish_reason }] = streamed.choices;
  assert.deepEqual(
    [finish_reason, Object.keys(message.tool_calls[0].function.parsed_arguments)],
    ["tool_calls", ["city"]],
  );
  assert.match(logprobs.content.map(({ token }) => token).join(""), /weather/);
  const history = [...hello.messages, parsed.message, ...hello.messages, message];
  await client.chat.completions.create({ ...hello, messages: history, max_tokens: 1 });

  const long = { ...hello, messages: [{ role: "user", content: "word ".repeat(5000) }] };
  await assert.rejects(client.chat.completions.create(long), {
    status: 400,
    code: "context_length_exceeded",
  });
  await assert.rejects(client.embeddings.create({ model: "any", input: "a" }), {
    status: 400,
    code: "unsupported-model",
  });
});

test("a reranker answers at /v1/rerank, and nowhere else", async (t) => {
  const { client, origin } = await serve(t, join(testFiles.models, "ms-marco-MiniLM-F16.gguf"));
  await assertReranks(fetch, origin);
  assert.equal((await client.models.list()).data[0].kind, "rerank");
  await assert.rejects(client.embeddings.create({ input: "a" }), { status: 400, code: "unsupported-model" });
});

test("several models are served at once, by the request's kind and its model's name", async (t) => {
  const files = [join(testFiles.models, "MiniLM-F16.gguf"), tinyFile(), tinyFile({ seed: "other" })];
  const names = ["vectors", "first", 'own/"second" 100%'];
  const each = (flag, values) => values.flatMap((value) => [flag, value]);
  const digests = files.map((file) => createHash("sha256").update(readFileSync(file)).digest("hex"));
  // The embedding model's longest context is 512.
  const flags = [
    ...each("--name", names),
    ...each("--sha256", digests),
    "--context",
    1024,
    "--draft",
    "lookup",
  ];
  const { client, origin } = await serve(t, ...files, ...flags);
  const { data } = await client.models.list();
  assert.deepEqual(
    data.map(({ id, kind }) => [id, kind]),
    names.map((name, index) => [name, index === 0 ? "embedding" : "chat"]),
  );
  assert.deepEqual(await client.models.retrieve(names[2]), data[2]);

  const ask = (model, more) =>
    client.completions.create({ model, prompt: "Hi", temperature: 0, max_tokens: 8, logprobs: 0, ...more });
  const [first, second, unnamed] = await Promise.all([
    ask(names[1]),
    ask(names[2]),
    ask(),
    assertEmbeds(client),
  ]);
  assert.deepEqual([unnamed.model, unnamed.choices], ["first", first.choices]);
  assert.notDeepEqual(second.choices, first.choices);
  for (const refused of [() => ask("gpt"), () => ask("vectors"), () => client.models.retrieve("gpt")])
    await assert.rejects(refused, {
      status: 404,
      code: "model_not_found",
      message: /the choices are .*first/,
    });
  const metrics = await (await fetch(`${origin}/metrics`)).text();
  for (const [name, count] of [
    [names[1], 2],
    [names[2], 1],
  ])
    assert.ok(
      metrics.includes(`requests_total{model=${JSON.stringify(name)},outcome="finished"} ${count}\n`),
      metrics,
    );

  await assert.rejects(ask(names[2], { prompt: "a".repeat(1100) }), /context of 1024.*larger --context$/);
  const input = ["Short", "word ".repeat(600)];
  await assert.rejects(client.embeddings.create({ input }), /input\[1]: .*truncate: true/);
  assert.equal((await client.embeddings.create({ input, truncate: true })).usage.prompt_tokens, 3 + 512);

  const pair = ["serve", files[1], files[2], "--port", 0];
  await assertFails(pair, /two models are named "model".*--name/);
  await assertFails([...pair, "--name", "a"], /--name once for each model/);
  await assertFails(
    [...pair, ...each("--name", ["a", "b"]), "--sha256", digests[1]],
    /--sha256 once for each/,
  );
  await assertFails(
    [...pair, ...each("--name", ["a", "b"]), ...each("--sha256", [digests[1], digests[1]])],
    /integrity/,
  );
});

test("the command's errors name its flags, and not the package's options", async () => {
  const run = ["run", tinyFile(), "Hi"];
  await assertFails([...run, "--context", 9999], /--context is 9999/);
  await assertFails([...run, "--top-p", 2], /--top-p must be/);
  await assertFails([...run, "--backend", "gpu", "--gpu-layers", 0], /--gpu-layers must .* "gpu"/);
  const plain = tinyFile({ metadata: { "tokenizer.chat_template": undefined } });
  await assertFails(["run", plain, "Hi"], /give it --raw, or load it with --chat-template \[/);
  await assertFails(["run", join(testFiles.models, "MiniLM-Q8_0.gguf"), "Hi"], /use minnow serve/);
});

test("requests run together, and a client that leaves cancels its own", async (t) => {
  const { client, origin } = await serve(t, modelPath("Q4_0"));
  const shows = async (line) => {
    let text;
    const has = async () => {
      text = await (await fetch(`${origin}/metrics`)).text();
      return text.includes(`\nminnow_${line}\n`);
    };
    await eventually(has, () => `no ${line} in ${text}`);
  };
  const controller = new AbortController();
  const endless = { ...hello, ignore_eos: true };
  const waiting = assert.rejects(
    client.chat.completions.create(endless, { signal: controller.signal }),
    /abort/,
  );
  for await (const _ of await client.chat.completions.create({ ...endless, stream: true })) {
    await shows('requests{state="running"} 2');
    assert.match(
      (await client.chat.completions.create({ ...hello, max_tokens: 9 })).choices[0].message.content,
      /Paris/,
    );
    break;
  }
  controller.abort();
  await waiting;
  for (const line of [
    'requests_total{outcome="cancelled"} 2',
    'requests_total{outcome="finished"} 1',
    "cache_pages_used 0",
  ])
    await shows(line);
});

test("the server refuses other pages, other hosts, wrong keys and large bodies", async (t) => {
  const page = "http://localhost:5173";
  const plain = await serve(t, modelPath("Q4_0"));
  const guarded = await serve(
    t,
    modelPath("Q4_0"),
    "--api-key",
    "key",
    "--cors",
    page,
    "--max-body",
    "1k",
    "--allow-host",
    "container.test",
  );
  const ask = async ({ origin }, line, headers = {}, body = "") => {
    const [method, path] = line.split(" ");
    const sent = request(origin + path, { method, headers });
    if (body) sent.write(body);
    const [response] = await once(sent.end(), "response");
    return [response.resume().statusCode, response.headers["access-control-allow-origin"]].join(" ").trim();
  };
  const key = { Authorization: "Bearer key" };
  const chat = "POST /v1/chat/completions";
  assert.deepEqual(
    [
      await ask(plain, "GET /v1/models"),
      await ask(plain, chat, { Origin: page, "Content-Type": "text/plain" }, JSON.stringify(hello)),
      await ask(plain, "GET /v1/models", { Host: "rebound.example" }),
      await ask(plain, chat, {}, "{"),
      await ask(plain, chat, {}, "[".repeat(1e5)),
      await ask(plain, "GET /v2"),
    ],
    ["200", "403", "403", "400", "400", "404"],
  );
  assert.deepEqual(
    [
      await ask(guarded, "GET /health"),
      await ask(guarded, "GET /metrics"),
      await ask(guarded, chat, { Authorization: "Bearer kez", Origin: page }),
      await ask(guarded, "OPTIONS /v1/chat/completions", { Origin: page }),
      await ask(guarded, "GET /v1/models", { ...key, Origin: `${page}1` }),
      await ask(guarded, chat, key, " ".repeat(3e6)),
      await ask(guarded, "GET /v1/models", { ...key, Origin: page }),
    ],
    ["200", "401", `401 ${page}`, `200 ${page}`, "403", "413", `200 ${page}`],
  );
  const hosts = [
    "container.test",
    "Container.Test:8000",
    "localhost:1",
    "a.container.test",
    "container.test.example",
  ];
  assert.deepEqual(await Promise.all(hosts.map((Host) => ask(guarded, "GET /v1/models", { ...key, Host }))), [
    "200",
    "200",
    "200",
    "403",
    "403",
  ]);
  assert.equal(await ask(guarded, "GET /v1/models", { Host: hosts[0] }), "401");
  assert.equal(await ask(plain, "GET /v1/models", { Host: hosts[0] }), "403");
  for (const name of ["*", "*.test", "http://container.test", "container.test:8000"])
    await assertFails(["serve", modelPath("Q4_0"), "--allow-host", name], /no scheme, port or wildcard/);
  await assertFails(
    ["serve", modelPath("Q4_0"), "--port", new URL(plain.origin).port],
    /cannot listen on port/,
  );
  await assertFails(["serve", modelPath("Q4_0"), "--cors", `${page}/`], /origin with no path/);
});

test("bash completes commands and flags with the script that it is given", {
  skip: process.platform === "win32" && "it needs bash",
}, async () => {
  const script = `source <("$0" completions bash); COMP_WORDS=(minnow serve --api); COMP_CWORD=2; _minnow minnow --api serve; echo $COMPREPLY`;
  assert.equal((await start("bash", ["-c", script, testFiles.command])).stdout, "--api-key\n");
});

test("a huge schema is refused by its limit, and a slow one holds up no other client", async (t) => {
  const { client } = await serve(t, tinyFile());
  const ask = (schema) =>
    client.chat.completions.create({
      ...hello,
      max_tokens: 2,
      ...(schema && { response_format: { type: "json_schema", json_schema: { name: "answer", schema } } }),
    });
  const named = (count, before = "") =>
    Object.fromEntries(Array.from({ length: count }, (_, index) => [before + index.toString(36), {}]));
  await assert.rejects(ask({ properties: named(15_000) }), {
    status: 400,
    message: /15000 names in properties.*1000/,
  });
  await assert.rejects(ask({ patternProperties: named(3000, "^") }), {
    status: 400,
    message: /patternProperties.*64/,
  });

  // Each of these takes hundreds of times as long to compile, and then be refused, as the tiny model takes to answer.
  const order = [];
  const either = (name) => ({ anyOf: [{ required: [name] }, { required: [`${name}!`] }] });
  const slow = Array.from({ length: 8 }, () =>
    ask({ type: "object", allOf: Object.keys(named(40)).map(either) }).catch(({ code }) => order.push(code)),
  );
  for (let turn = 0; turn < 3; turn++) await ask().then(() => order.push("quick"));
  await Promise.all(slow);
  assert.deepEqual(order, [...Array(3).fill("quick"), ...Array(8).fill("schema")]);
});
