// Asking about pictures in a page: SmolVLM-256M's real answers, and on a tiny model, storage and other tabs.

import assert from "node:assert/strict";
import { test } from "node:test";
import { TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { openPage } from "./support.js";
import { openOrigin } from "./tabs.js";

const SMOLVLM = "SmolVLM-256M-Instruct-Q8_0.gguf";

test("SmolVLM reads a word and describes a scene, and a follow-up reuses the cache", async (t) => {
  const { page } = await openPage(t);
  const { word, scene, followUp } = await page.evaluate(async (name) => {
    const model = await load(`/models/${name}`, { projector: `/models/mmproj-${name}`, cache: false });
    const canvas = new OffscreenCanvas(512, 512);
    const context = canvas.getContext("2d");
    const fill = (fillStyle, ...box) => Object.assign(context, { fillStyle }).fillRect(...box);
    const content = [
      { type: "image", image: canvas },
      { type: "text", text: "What is in this image?" },
    ];
    const options = { temperature: 0, maxTokens: 12 };

    fill("white", 0, 0, 512, 512);
    // Strokes, since fonts differ between machines.
    const hello = [
      "M60 200v110M60 255h60M120 200v110",
      "M210 200h-55v110h55M155 255h45",
      "M245 200v110h50",
      "M328 200v110h50",
      "M440 200a38 55 0 0 0 0 110a38 55 0 0 0 0-110",
    ];
    Object.assign(context, { lineWidth: 16, lineCap: "square" }).stroke(new Path2D(hello.join("")));
    // The canvas is redrawn while this runs.
    const reading = model.generate([{ role: "user", content }], options);

    fill("white", 0, 0, 512, 512);
    context.arc(256, 256, 150, 0, 2 * Math.PI);
    Object.assign(context, { fillStyle: "red" }).fill();
    const chat = model.session();
    const [word, scene] = await Promise.all([reading, chat.generate({ role: "user", content }, options)]);
    return { word, scene, followUp: await chat.generate("What color is it?", options) };
  }, SMOLVLM);
  t.diagnostic(JSON.stringify([word, scene, followUp].map(({ text, usage }) => [text, usage])));
  assert.match(word.text, /hello/i);
  assert.match(scene.text, /red.*circle|circle.*red/is);
  assert.doesNotMatch(scene.text, /hello/i);
  assert.match(followUp.text, /red/i);
  // The cache holds whole pages of 16 tokens.
  assert.ok(followUp.usage.cachedTokens > scene.usage.promptTokens - 16);
});

test("a saved session's pictures reach another tab, which shares the model, and survive a rename", async (t) => {
  const { newTab, requests } = await openOrigin(t, {
    "/vision.gguf": (response) => response.end(TEXT_MODEL),
    "/mmproj.gguf": (response) => response.end(tinyProjector()),
  });
  const tabs = [await newTab(), await newTab()];
  for (const tab of tabs)
    await tab.evaluate(async () => {
      await join({ projector: "/mmproj.gguf" }, "/vision.gguf");
      globalThis.chat = await model.session({ persist: "a" });
      globalThis.SHORT = { ...LETTERS, maxTokens: 2 };
    });
  await tabs[1].evaluate(() => chat.generate("Hi", SHORT));
  assert.deepEqual(
    requests.filter((request) => /image-files|history-images|image\.wasm/.test(request)),
    [],
  );

  await tabs[1].evaluate(async () => {
    const pixels = new ImageData(new Uint8ClampedArray(4 * 3 * 2).fill(255).fill(40, 0, 3), 3);
    const frame = new VideoFrame(await createImageBitmap(pixels), { timestamp: 0 });
    const content = [pixels, frame].map((image) => ({ type: "image", image }));
    const turn = chat.generate({ role: "user", content }, SHORT);
    frame.close();
    await turn;
  });
  const found = await tabs[0].evaluate(async () => {
    await chat.generate("More", SHORT);
    await sessions.rename("a", "b");
    const messages = await sessions.read("b");
    await sessions.remove("b");
    const firstPixels = async ({ image }) => {
      const context = new OffscreenCanvas(3, 2).getContext("2d");
      context.drawImage(await createImageBitmap(image), 0, 0);
      return [image.type, ...context.getImageData(0, 0, 2, 1).data];
    };
    return [messages.length, ...(await Promise.all(messages[2].content.map(firstPixels)))];
  });
  const drawn = ["image/png", 40, 40, 40, 255, 255, 255, 255, 255];
  assert.deepEqual(found, [6, drawn, drawn]);
});
