// Drives the playground as a user would, with a tiny model whose replies are known.

import assert from "node:assert/strict";
import axe from "axe-core";
import { tinyGguf } from "../gguf.js";
import { openPage } from "./support.js";

const LETTERS = "abcdefgh";
const WIDTH = 32;
const FIRST_BYTE_TOKEN = 3;

/** The first `length` characters of every reply of `lettersGguf`. */
export const letters = (length) => LETTERS.repeat(length).slice(0, length);

/** A model that follows each of `LETTERS` with the next, and anything else with the first, for ever. */
export function lettersGguf({ metadata, ...options } = {}) {
  const tokenOf = (index) => FIRST_BYTE_TOKEN + LETTERS.charCodeAt(index % LETTERS.length);
  const edit = (tensors) => {
    const { shape, values: embeddings } = tensors.get("token_embd.weight");
    const output = new Float32Array(embeddings.length);
    for (const name of ["token_embd", "blk.0.attn_output", "blk.0.ffn_down"])
      tensors.get(`${name}.weight`).values.fill(0);
    for (let token = 0; token < shape[1]; token++) {
      const index = LETTERS.indexOf(String.fromCharCode(token - FIRST_BYTE_TOKEN));
      embeddings[token * WIDTH + index + 1] = 1;
      output[tokenOf(index + 1) * WIDTH + index + 1] = 10;
    }
    tensors.set("output.weight", { shape, values: output });
  };
  return tinyGguf({ metadata: { "llama.context_length": 1 << 17, ...metadata }, edit, ...options });
}

const FILES = {
  "/letters.gguf": lettersGguf(),
  "/base.gguf": lettersGguf({ metadata: { "tokenizer.chat_template": undefined } }),
};

/** What a user does, in one tab. */
export function userOf(page) {
  page.setDefaultTimeout(120_000);
  const press = (name) => page.getByRole("button", { name, exact: true }).last().click();
  const go = (name) => page.getByRole("link", { name, exact: true }).click();
  const idle = () => page.locator("#send:enabled").waitFor();
  const send = async (text) => {
    await page.getByLabel("Message", { exact: true }).fill(text);
    await page.keyboard.press("Enter");
  };
  return {
    press,
    go,
    idle,
    send,
    ask: (text) => send(text).then(idle),
    /** Fills in Settings, and goes to the view named `back`. */
    async set(fields, back = "Chat") {
      await go("Settings");
      for (const [label, value] of Object.entries(fields))
        await page
          .getByRole(/prompt|Schema|language/.test(label) ? "textbox" : "spinbutton", { name: label })
          .fill(value);
      await go(back);
    },
    async check(address) {
      await go("Models");
      await page.getByLabel("Model: a URL").fill(address);
      await page.keyboard.press("Enter");
    },
    shown: () => page.locator(".user, .assistant").allTextContents(),
    /** Waits for an element with this text. */
    see: (selector, hasText) => page.locator(selector, { hasText }).first().waitFor(),
  };
}

/** Opens the playground on an origin of its own. With `model`, it follows a link to that, and loads it. */
export async function openPlayground(t, { model, intercept, ...options } = {}) {
  const opened = await openPage(t, {
    path: model ? `/?model=${model}` : "/",
    intercept: (request, response) =>
      intercept?.(request, response) ||
      (request.url in FILES &&
        !!response.setHeader("Content-Length", FILES[request.url].length).end(FILES[request.url])),
    ...options,
  });
  const user = userOf(opened.page);
  if (model) await user.press("Download and chat").then(user.idle);
  return { ...opened, ...user };
}

/** Runs axe, and looks for anything wider than its view: dark and narrow, and then light and wide. */
export async function assertAccessible(page) {
  await page.evaluate(axe.source);
  for (const [colorScheme, width] of [
    ["dark", 340],
    ["light", 1100],
  ]) {
    await Promise.all([page.emulateMedia({ colorScheme }), page.setViewportSize({ width, height: 700 })]);
    const found = await page.evaluate(async () => [
      ...(await axe.run()).violations.map(({ id, nodes }) => `${id}: ${nodes[0].html}`),
      ...[...document.querySelectorAll("html, section, #scroller")]
        .filter((part) => part.scrollWidth > part.clientWidth)
        .map(({ id }) => `${id} is too wide`),
    ]);
    assert.deepEqual(found, []);
  }
}
