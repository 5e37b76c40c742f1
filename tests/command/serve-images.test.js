// `minnow serve --projector`, with SmolVLM-256M and OpenAI's client.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { test } from "node:test";
import { testFiles } from "../support.js";
import { greyPng } from "./png.js";
import { serve } from "./server.js";

/** Five rows of five pixels. */
const LETTERS = {
  E: "11111 10000 11110 10000 11111",
  F: "11111 10000 11110 10000 10000",
  H: "10001 10001 11111 10001 10001",
  I: "01110 00100 00100 00100 01110",
  L: "10000 10000 10000 10000 11111",
};

function wordUrl(word) {
  const shade = (x, y) => {
    const [column, row] = [Math.floor(x / 14) - 3, Math.floor(y / 20) - 10];
    return LETTERS[word[Math.floor(column / 6)]]?.split(" ")[row]?.[column % 6] === "1" ? 0 : 255;
  };
  return `data:image/png;base64,${greyPng(512, shade).toString("base64")}`;
}

const QUESTION = "What word is written in this image?";
const asking = (url) => ({
  role: "user",
  content: [
    { type: "image_url", image_url: { url, detail: "auto" } },
    { type: "text", text: QUESTION },
  ],
});

test("SmolVLM reads words through both APIs, and no URL is fetched", async (t) => {
  const path = (prefix) => join(testFiles.models, `${prefix}SmolVLM-256M-Instruct-Q8_0.gguf`);
  const { client } = await serve(t, path(""), "--projector", path("mmproj-"), "--backend", "cpu");
  const chat = (messages, options) =>
    client.chat.completions.create({ model: "", messages, temperature: 0, max_tokens: 12, ...options });

  const question = asking(wordUrl("HILL"));
  const content = [
    { type: "input_image", image_url: wordUrl("LIFE"), detail: "auto" },
    { type: "input_text", text: QUESTION },
  ];
  const [first, second] = await Promise.all([
    chat([question]),
    client.responses.create({ input: [{ role: "user", content }], temperature: 0, max_output_tokens: 16 }),
  ]);
  assert.match(first.choices[0].message.content, /hill/i);
  assert.match(second.output_text, /life/i);
  // As transformers' processor counts it, with a longest_edge of 512.
  assert.equal(first.usage.prompt_tokens, 83);

  const { usage } = await chat([question, first.choices[0].message, { role: "user", content: "Sure?" }]);
  assert.ok(usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16);

  let fetches = 0;
  const host = createServer((_, response) => response.end(String(++fetches))).listen(0, "127.0.0.1");
  t.after(() => host.close());
  await once(host, "listening");
  for (const [messages, options, message] of [
    [[asking(`http://127.0.0.1:${host.address().port}/a.png`)], {}, /messages\[0].*no URL/],
    // It is larger than a text model's body may be.
    [[asking(`data:image/png;base64,${"A".repeat(5e6)}`)], {}, /cannot decode/],
    [[question], { image_tokens: 0 }, /image_tokens must be/],
    [Array(100).fill(question), {}, /images alone.*image_tokens/],
  ])
    await assert.rejects(chat(messages, options), { status: 400, message });
  assert.equal(fetches, 0);
});
