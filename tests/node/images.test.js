// Images in messages, sessions and the adapters, on a tiny vision model.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { test } from "node:test";
import { generateText } from "ai";
import { load, sessions } from "minnow-llm";
import { minnow } from "minnow-llm/ai-sdk";
import { loadWithFallback } from "minnow-llm/fallback";
import { createLanguageModel } from "minnow-llm/prompt-api";
import OpenAI from "openai";
import { toDataUrl, toPng } from "../../dist/client/image-files.js";
import { folderOf } from "../../dist/storage/saved-sessions.js";
import { serve } from "../../scripts/lib/server.js";
import { closing } from "../support.js";
import { TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { using } from "./support.js";

const VISION = [
  new Blob([TEXT_MODEL]),
  { projector: new Blob([tinyProjector()]), threads: 1, contextLength: 512 },
];
const model = await load(...VISION);
closing({ close: model.dispose });

/** A host that no message may reach, and an OpenAI-compatible server. */
const received = [];
const server = closing(
  await serve({
    intercept(request, response) {
      const chunk = { choices: [{ delta: { content: "Seen" }, finish_reason: "stop" }] };
      received.push(json(request).catch(() => request.url));
      received
        .at(-1)
        .then(() =>
          response.setHeader("Content-Type", "text/event-stream").end(`data: ${JSON.stringify(chunk)}\n\n`),
        );
      return true;
    },
  }),
);

const pixels = (step) => ({
  data: Uint8Array.from({ length: 4 * 16 * 12 }, (_, index) => (index % 4 === 3 ? 255 : index * step)),
  width: 16,
  height: 12,
});
const [FIRST, SECOND] = [pixels(1), pixels(7)];
const [FIRST_URL, SECOND_URL] = await Promise.all([FIRST, SECOND].map(toDataUrl));

const asking = (...images) => ({
  role: "user",
  content: [...images.map((image) => ({ type: "image", image })), { type: "text", text: "Hi" }],
});
const letters = Object.fromEntries(Array.from({ length: 26 }, (_, letter) => [100 + letter, 50]));
const PROBE = { temperature: 0, maxTokens: 2, logprobs: 0, logitBias: letters };

/** A figure that depends on every pixel of the prompt. */
const markOf = (reply) => reply.logprobs[0].logprob;
const mark = async (messages, on = model) =>
  markOf(await on.generate(messages, { ...PROBE, cachePrompt: false }));

test("every form of an image gives the same reply, and another image or order gives another", async () => {
  const file = await toPng(FIRST);
  const expected = await mark([asking(FIRST)]);
  for (const image of [file, file, new Uint8Array(await file.arrayBuffer()), FIRST_URL])
    assert.equal(await mark([asking(image)]), expected);
  const others = await Promise.all(
    [[SECOND], [FIRST, SECOND], [SECOND, FIRST]].map((images) => mark([asking(...images)])),
  );
  assert.equal(new Set([expected, ...others]).size, 4);

  const changing = pixels(1);
  const stream = model.stream([asking(changing)], PROBE);
  changing.data.fill(0);
  assert.equal(markOf(await stream.reply), expected);
  assert.equal(await model.countTokens([asking(file)]), (await stream.reply).usage.promptTokens);
  assert.match(await model.renderPrompt([asking(file)]), /<image>.*Hi/s);
});

test("a bad image or option gets a typed error, no URL is fetched, and the model goes on", async (t) => {
  const expected = await mark([asking(FIRST)]);
  const url = `${server.origin}/a.png`;
  for (const [image, message] of [
    [url, /data: URL/],
    [new URL(url), /data: URL/],
    [new Blob(["text"]), /PNG/],
    [undefined, /an image must be/],
    [{ ...FIRST, width: 3 }, /RGBA/],
  ])
    await assert.rejects(model.generate([asking(SECOND, image)]), { code: "invalid-argument", message });
  for (const imageTokens of [0, -1, 1.5, "many"])
    await assert.rejects(model.generate([asking(SECOND)], { imageTokens }), {
      code: "invalid-argument",
      message: /imageTokens/,
    });
  for (const other of [url, "picture:0"]) {
    const content = [FIRST_URL, other].map((url) => ({ type: "image_url", image_url: { url } }));
    const body = JSON.stringify({ messages: [{ role: "user", content }] });
    assert.equal((await model.fetch("/v1/chat/completions", { method: "POST", body })).status, 400);
  }
  await assert.rejects(generateText({ model: minnow(model), messages: [asking(new URL(url))] }), /data: URL/);
  assert.deepEqual(received, []);

  const controller = new AbortController();
  const aborted = model.generate([asking(SECOND)], { ignoreEos: true, signal: controller.signal });
  setTimeout(() => controller.abort());
  await assert.rejects(aborted, { name: "AbortError" });
  assert.equal(await mark([asking(FIRST)]), expected);
  assert.equal((await model.stats()).running, 0);

  const textOnly = await using(t, VISION[0], { threads: 1 });
  await assert.rejects(textOnly.generate([asking(FIRST)]), { code: "unsupported-model" });
});

test("a session keeps its images as Blobs, and tells two apart", async () => {
  const changing = pixels(1);
  const session = model.session({ messages: [asking(changing)] });
  changing.data.fill(0);
  assert.equal(markOf(await session.generate([], PROBE)), await mark([asking(FIRST)]));
  assert.equal(await toDataUrl(session.messages[0].content[0].image), FIRST_URL);

  await session.setMessages(([, reply]) => [asking(SECOND), reply]);
  assert.equal(await toDataUrl(session.messages[0].content[0].image), SECOND_URL);
  const before = session.messages;
  await assert.rejects(session.generate(asking(new Blob(["text"]))), { code: "invalid-argument" });
  assert.equal(session.messages, before);

  const withContext = await session.clone().generate(asking(FIRST), { ...PROBE, context: "Notes" });
  const content = [{ type: "text", text: "Notes\n\n" }, ...asking(FIRST).content];
  assert.equal(markOf(withContext), await mark([...before, { role: "user", content }]));
});

test("a saved session keeps each image in a file, for as long as a message has it", async (t) => {
  const pathOf = async (name) =>
    join(process.env.MINNOW_CACHE, "store", "minnow", "sessions-v1", await folderOf(name));
  const imageFiles = async (name) =>
    readdirSync(await pathOf(name)).filter((file) => file.startsWith("image-"));
  const version = async (name) =>
    JSON.parse(readFileSync(join(await pathOf(name), "history.jsonl"), "utf8").split("\n")[0]).version;
  const urlsIn = (messages) =>
    Promise.all(messages.flatMap(({ content }) => content[0].image ?? []).map(toDataUrl));

  const session = model.session({ persist: "a" });
  await session.generate("Only text", PROBE);
  assert.equal(await version("a"), 2);
  await session.generate(asking(FIRST), PROBE);
  await session.generate(asking(SECOND_URL), PROBE);
  assert.deepEqual([await version("a"), (await imageFiles("a")).length], [3, 2]);
  assert.equal((await sessions.list())[0].messageCount, 6);

  await sessions.rename("a", "b");
  assert.deepEqual(await urlsIn(await sessions.read("b")), [FIRST_URL, SECOND_URL]);
  const reopened = await (await using(t, ...VISION)).session({ persist: "b" });
  const reply = await reopened.generate("More", PROBE);
  assert.equal(markOf(reply), await mark(reopened.messages.slice(0, -1)));
  assert.ok(reply.usage.cachedTokens > (await model.countTokens(reopened.messages.slice(0, 3))));

  await reopened.setMessages((latest) => latest.slice(0, 4));
  assert.deepEqual(
    [await urlsIn(await sessions.read("b")), (await imageFiles("b")).length],
    [[FIRST_URL], 1],
  );
  rmSync(join(await pathOf("b"), (await imageFiles("b"))[0]));
  await assert.rejects(sessions.read("b"), { code: "integrity" });
  await sessions.remove("b");
  await assert.rejects(imageFiles("b"), { code: "ENOENT" });
  assert.deepEqual(await urlsIn(reopened.messages), [FIRST_URL]);
});

test("OpenAI's client sends images to both endpoints", async () => {
  const client = new OpenAI({ fetch: model.fetch, apiKey: "unused" });
  const urls = [FIRST_URL, SECOND_URL];
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url, detail: "auto" } }));
  const chat = {
    messages: [{ role: "user", content: [...parts, { type: "text", text: "Hi" }] }],
    ...{ model: "any", temperature: 0, max_tokens: 2, logprobs: true, logit_bias: letters },
  };
  const expected = await model.generate([asking(...urls)], PROBE);
  for (const { completions } of [client.chat, model.chat])
    assert.equal((await completions.create(chat)).choices[0].logprobs.content[0].logprob, markOf(expected));

  const content = [
    ...urls.map((image_url) => ({ type: "input_image", image_url })),
    { type: "input_text", text: "Hi" },
  ];
  const { usage } = await client.responses.create({
    input: [{ role: "user", content }],
    max_output_tokens: 1,
  });
  assert.equal(usage.input_tokens, expected.usage.promptTokens);
});

test("the AI SDK and the Prompt API pass images on", async () => {
  const seen = [];
  const spy = (method) => (input, options) => {
    seen.push(input);
    return model[method](input, { ...options, ...PROBE });
  };
  const spied = { ...model, generate: spy("generate"), stream: spy("stream") };
  const file = await toPng(FIRST);
  for (const image of [new Uint8Array(await file.arrayBuffer()), FIRST_URL])
    await generateText({ model: minnow(spied), messages: [asking(image)] });

  const LanguageModel = createLanguageModel(spied);
  const options = { expectedInputs: [{ type: "image" }] };
  assert.equal(await LanguageModel.availability(options), "available");
  const content = [
    { type: "image", value: FIRST },
    { type: "text", value: "Hi" },
  ];
  const session = await LanguageModel.create(options);
  assert.equal(
    await session.measureContextUsage([{ role: "user", content }]),
    await model.countTokens([asking(file)]),
  );
  await session.prompt([{ role: "user", content }]);
  await assert.rejects(session.prompt([{ role: "assistant", content }]), { name: "NotSupportedError" });
  assert.deepEqual(
    await Promise.all(seen.map((input) => mark(input))),
    Array(3).fill(await mark([asking(FIRST)])),
  );
});

test("the fallback sends a server data URLs, and no other URL", async (t) => {
  const routed = await loadWithFallback(VISION[0], {
    ...VISION[1],
    server: { url: `${server.origin}/v1`, model: "any" },
    when: { promptTooLong: 1 },
  });
  t.after(routed.dispose);
  const bytes = await (await toPng(SECOND)).arrayBuffer();
  await assert.rejects(routed.generate([asking(`${server.origin}/a.png`)]), { code: "invalid-argument" });
  assert.equal((await routed.generate([asking(FIRST, bytes)], { imageTokens: 64 })).text, "Seen");
  const parts = [FIRST_URL, SECOND_URL].map((url) => ({ type: "image_url", image_url: { url } }));
  assert.deepEqual(
    (await Promise.all(received)).map(({ messages }) => messages[0].content),
    [[...parts, { type: "text", text: "Hi" }]],
  );
});
