// minnow-llm/fallback against llama.cpp's server, and against servers that misbehave.

import assert from "node:assert/strict";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { after, test } from "node:test";
import { eventually, startServer } from "../programs.js";
import { modelPath, needsLlama, testFiles } from "../support.js";
import { modelUrl, openPage } from "./support.js";
import { addTelemetry } from "./telemetry.js";

let llama;
after(async () => (await llama)?.close());

async function llamaServer() {
  const settings = ["--api-key", "key", "--ctx-size", 512, "--parallel", 1, "--threads", 1];
  llama ??= startServer(
    join(testFiles.llama, "bin", "llama-server"),
    (port) => ["--model", modelPath("Q8_0"), "--host", "127.0.0.1", "--port", port, ...settings],
    "/health",
  );
  return { url: `${(await llama).origin}/v1`, model: "any", headers: { Authorization: "Bearer key" } };
}

async function openRouted(t, server, options) {
  const opened = await openPage(t, options);
  await opened.page.evaluate(
    async ([server, source]) => {
      const { loadWithFallback } = await import("/dist/fallback.js");
      globalThis.SOURCE = source;
      globalThis.routed = (when, more, from = source) =>
        loadWithFallback(from, { server, when, cache: false, ...more });
      globalThis.where = (asking) =>
        asking.then(
          ({ ranOn, fallbackCause }) => fallbackCause ?? ranOn,
          (error) => (error instanceof MinnowError ? error.code : error.name),
        );
    },
    [server, modelUrl("Q8_0")],
  );
  return opened;
}

test("llama-server gives the Reply that the device would", needsLlama, async (t) => {
  const { page } = await openRouted(t, await llamaServer());
  const found = await page.evaluate(async () => {
    // After this many tokens, two logits are nearly tied and rounding decides.
    const model = await routed({ promptTooLong: 1 });
    const GREEDY = { temperature: 0, maxTokens: 7 };
    const stream = model.stream(QUESTION, GREEDY);
    const pieces = [];
    for await (const piece of stream) pieces.push(piece);
    const schema = {
      type: "object",
      properties: { city: { enum: ["Paris", "Lyon"] } },
      required: ["city"],
      additionalProperties: false,
    };
    return {
      pieces,
      remote: await stream.reply,
      local: await model.device.generate(QUESTION, GREEDY),
      again: await model.generate([{ role: "user", content: QUESTION }], { ...GREEDY, stop: ["Paris"] }),
      raw: await model.generate({ prompt: "1, 2, 3," }, { ...GREEDY, maxTokens: 3 }),
      shaped: await model.generate(QUESTION, { temperature: 0, maxTokens: 40, schema }),
      tooLong: await failure(model.generate("word ".repeat(600))),
    };
  });
  const { remote, local, again, raw } = found;
  assert.match(remote.text, /Paris/);
  assert.ok(found.pieces.length > 3);
  assert.deepEqual(
    [found.pieces.join(""), remote.text, remote.finishReason, remote.usage.promptTokens],
    [local.text, local.text, local.finishReason, local.usage.promptTokens],
  );
  const shared = Object.keys(local).filter((key) => key !== "speculation");
  assert.deepEqual(Object.keys(remote).sort(), [...shared, "ranOn", "fallbackCause"].sort());
  assert.deepEqual([remote.ranOn, remote.fallbackCause, remote.tokens], ["server", "prompt-too-long", []]);
  assert.ok(Object.values(remote.timings).every((figure) => figure > 0));
  assert.deepEqual([again.text, again.usage.cachedTokens > 0], [local.text.split("Paris")[0], true]);
  assert.deepEqual([raw.text, raw.finishReason, raw.usage.completionTokens], [" 4,", "length", 3]);
  assert.deepEqual(found.shaped.json, { city: "Paris" });
  assert.match(found.tooLong, /^context-overflow/);
});

test("each rule sends its own cases to the server, and no others", needsLlama, async (t) => {
  const { page } = await openRouted(t, await llamaServer());
  await addTelemetry(page);
  const loads = await page.evaluate(async () => {
    otel.instrument({ meterProvider: listingProvider });
    const answer = (...args) =>
      where(routed(...args).then((model) => model.generate("Hi", { maxTokens: 1 })));
    const small = { memoryLimit: 1e6 };
    const absent = await routed({ failed: true }, {}, "/missing.gguf");
    return [
      await answer({ doesNotFit: true }, small),
      await answer({ doesNotFit: true }, {}, "/missing.gguf"),
      await answer({ failed: true }, {}, "/missing.gguf"),
      await answer({ failed: true }, { threads: "many" }),
      await answer({ tooslow: {} }),
      await answer(undefined),
      await where(absent.generate("Hi", { regex: "a" })),
      absent.loadError.code,
    ];
  });
  const wrong = "invalid-argument";
  assert.deepEqual(loads, ["does-not-fit", "http", "failed", wrong, wrong, wrong, wrong, "http"]);

  const found = await page.evaluate(async () => {
    const device = await load(SOURCE, { contextLength: 128, cache: false });
    const using = (when) => routed(when, {}, { load: async () => device });
    const ask = (model, input = "Hi", options = {}) =>
      where(model.generate(input, { maxTokens: 1, ...options }));
    const long = "word ".repeat(150);
    const timed = { maxTokens: 8, ignoreEos: true };
    const none = await using({});
    const roomy = await using({ promptTooLong: true });
    const rescued = await using({ failed: true });
    const late = await using({ tooSlow: { firstTokenMs: 1 } });
    const patient = await using({ tooSlow: { firstTokenMs: 1e6 } });
    const slow = await using({ tooSlow: { tokensPerSecond: 1e9 } });
    return {
      none: await ask(none, long),
      roomy: [await ask(roomy), await ask(roomy, long)],
      rescued: [
        await ask(rescued, long),
        await ask(rescued, "Hi", { topK: -1 }),
        await ask(rescued, "Hi", { signal: AbortSignal.abort() }),
      ],
      late: [await ask(late, "word ".repeat(80)), await ask(patient)],
      slow: [await ask(slow, "Hi", timed), await ask(slow), await ask(slow, "Hi", { logprobs: 1 })],
      disposed: await rescued.dispose().then(() => ask(rescued)),
      causes: measured.flatMap(({ labels }) => labels["minnow.fallback.cause"] ?? []),
    };
  });
  assert.deepEqual(found, {
    none: "context-overflow",
    roomy: ["device", "prompt-too-long"],
    rescued: ["context-overflow", wrong, "AbortError"],
    late: ["too-slow", "device"],
    slow: ["device", "too-slow", "device"],
    disposed: "disposed",
    causes: ["does-not-fit", "failed", "prompt-too-long", "too-slow", "too-slow"],
  });
});

const event = (delta, finish_reason = null) =>
  `data: ${JSON.stringify({ choices: [{ delta, finish_reason }] })}\r\n\r\n`;

/** The last message names how the server is to behave. */
async function openMock(t, behaviours) {
  const bodies = [];
  const intercept = (request, response) =>
    request.url === "/v1/chat/completions" &&
    Boolean(
      json(request).then((body) => {
        bodies.push(body);
        response.setHeader("Content-Type", "text/event-stream");
        behaviours[body.messages.at(-1).content](response);
      }),
    );
  return { ...(await openRouted(t, { url: "/v1/", model: "big", timeoutMs: 2000 }, { intercept })), bodies };
}

test("a failure on the device falls back, unless part of the reply has been streamed", async (t) => {
  const { page } = await openMock(t, { Hi: (response) => response.end(event({ content: "Hello" }, "stop")) });
  const found = await page.evaluate(async () => {
    const lost = new MinnowError("device-lost", "gone");
    async function* halfAReply() {
      yield "Hel";
      throw lost;
    }
    const model = await routed({ failed: true }, {}, { load: async () => ({ stream: halfAReply }) });
    return [(await model.generate("Hi")).text, await where(model.stream("Hi").reply)];
  });
  assert.deepEqual(found, ["Hello", "device-lost"]);
});

test("tool calls and reasoning stream from a server, however its bytes are chunked", async (t) => {
  const call = (index, more) => event({ tool_calls: [{ index, ...more }] });
  const reply = [
    ": a comment\r\n\r\n",
    event({ reasoning_content: "Hmm é" }),
    call(0, { id: "a", function: { name: "add", arguments: '{"x":' } }),
    call(0, { function: { arguments: '"雨"}' } }),
    call(1, { id: "b", function: { name: "add", arguments: '{"x' } }),
    event({}, "length"),
    "data: [DONE]\r\n\r\n",
  ].join("");
  async function dribble(response) {
    for (const byte of Buffer.from(reply))
      await new Promise((done) => response.write(Buffer.of(byte), () => setTimeout(done)));
    response.end();
  }
  const { page, bodies } = await openMock(t, { 3: dribble });
  const { toolCalls, reasoning, finishReason, heard } = await page.evaluate(async () => {
    const model = await routed({ failed: true }, {}, "/missing.gguf");
    const heard = [];
    const history = [
      { role: "assistant", content: "", toolCalls: [{ id: "z", name: "add", arguments: { x: 1 } }] },
      { role: "tool", content: "3", toolCallId: "z" },
    ];
    const listeners = {
      onReasoning: (text) => heard.push(text),
      onToolCall: (piece) => heard.push(piece.id + piece.arguments),
    };
    const tools = [{ name: "add" }, { name: "other" }];
    return {
      ...(await model.generate(history, { tools, toolChoice: { name: "add" }, ...listeners })),
      heard,
    };
  });
  assert.deepEqual(
    [toolCalls, reasoning, finishReason, heard],
    [
      [{ id: "a", name: "add", arguments: { x: "雨" } }],
      "Hmm é",
      "length",
      ["Hmm é", 'a{"x":', 'a"雨"}', 'b{"x'],
    ],
  );
  const [{ model, messages, tools, tool_choice }] = bodies;
  assert.deepEqual(
    [model, messages[0].tool_calls[0].function, messages[1].tool_call_id, tools, tool_choice],
    [
      "big",
      { name: "add", arguments: '{"x":1}' },
      "z",
      [{ type: "function", function: { name: "add" } }],
      "required",
    ],
  );
});

test("a server's faults are typed errors, and cancelling a stream closes the connection", async (t) => {
  let hasLeft = false;
  const faults = {
    refused: [
      (response) => response.writeHead(401).end('{"error":{"message":"bad key"}}'),
      /^http.*401: bad key/,
    ],
    page: [
      (response) => response.setHeader("Content-Type", "text/html").end("<p>"),
      /^http.*stream of events/,
    ],
    moved: [(response) => response.writeHead(307, { Location: "/elsewhere" }).end(), /^network/],
    cut: [(response) => response.end(event({ content: "Half" })), /^network.*broke off/],
    silent: [(response) => response.write(event({ content: "Half" })), /^network.*nothing came/],
    garbled: [(response) => response.end("data: {oops\n\n"), /^http.*not JSON/],
    failing: [(response) => response.end('data: {"error":"overloaded"}\n\n'), /^http.*overloaded/],
    filtered: [(response) => response.end(event({}, "content_filter")), /^http.*content_filter/],
  };
  const { page, requests } = await openMock(t, {
    ...Object.fromEntries(Object.entries(faults).map(([name, [behave]]) => [name, behave])),
    endless(response) {
      const timer = setInterval(() => response.write(event({ content: "More" })), 20);
      response.on("close", () => {
        clearInterval(timer);
        hasLeft = true;
      });
    },
  });
  const found = await page.evaluate(async (names) => {
    const model = await routed({ failed: true }, {}, "/missing.gguf");
    for await (const _ of model.stream("endless")) break;
    return Promise.all(names.map((name) => failure(model.generate(name))));
  }, Object.keys(faults));
  for (const [index, [, expected]] of Object.values(faults).entries()) assert.match(found[index], expected);
  assert.ok(!requests.includes("POST /elsewhere"));
  await eventually(
    () => hasLeft,
    () => "the connection stayed open",
  );
});
