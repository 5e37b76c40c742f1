// Each form of an image, decoded by Chromium and by the module for Node, against what Pillow and transformers gave.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { recorded } from "../support.js";
import { openPage } from "./support.js";

const { files, expansions } = recorded("pictures.json");

/** Runs in the page and in Node. `root` is the URL of the package. */
async function addPictureHelpers(root) {
  const { toStoredImage } = await import(`${root}client/images.js`);
  const { preparePicture } = await import(`${root}worker/pictures.js`);
  /** Gives the one tile that Qwen3-VL's preprocessing makes. The defaults leave 32 by 16 pixels as they are. */
  globalThis.tileOf = async (image, patchSize = 4, maxTokens = 8) => {
    const preprocessing = Uint32Array.of(4, 768, patchSize, 2, 0, maxTokens);
    const picture = await preparePicture(await toStoredImage(image), new Uint8Array(preprocessing.buffer));
    const tile = picture.slice(4 + "<|image_pad|>".length);
    const [width, height] = new Uint32Array(tile.buffer, 0, 2);
    return { width, height, rgb: tile.subarray(8 + 32) };
  };
  /** The colours in the middle of a recorded file's cells, or the error. */
  globalThis.coloursOf = (image) =>
    globalThis.tileOf(image).then(
      ({ width, height, rgb }) => ({
        size: [width, height],
        colours: Array.from({ length: 24 }, (_, index) => {
          const cell = Math.floor(index / 3);
          return rgb[3 * (32 * (8 * (cell >> 2) + 4) + 8 * (cell % 4) + 4) + (index % 3)];
        }),
      }),
      (error) => `${error.code}: ${error.message}`,
    );
}

const dataUrl = (base64) => `data:image/png;base64,${base64}`;
const fileNamed = (wanted) => files.find(({ name }) => name === wanted);

/** Decoders of JPEG round in their own ways, and a canvas rounds what it premultiplies. */
function assertShows(found, { name, colours }, form = name) {
  assert.deepEqual(found.size, [32, 16], `${form}: ${JSON.stringify(found)}`);
  const errors = Buffer.from(colours, "hex").map((value, index) => Math.abs(value - found.colours[index]));
  assert.ok(Math.max(...errors) <= 2, `${form}: ${errors.join()}`);
}

async function inChromium(t) {
  const opened = await openPage(t);
  await opened.page.evaluate(addPictureHelpers, "/dist/");
  return opened;
}

const HOSTS = {
  async Chromium(t) {
    const { page } = await inChromium(t);
    return (work, argument) => page.evaluate(work, argument);
  },
  async Node() {
    await addPictureHelpers(new URL("../../dist/", import.meta.url).href);
    return (work, argument) => work(argument);
  },
};

for (const [host, start] of Object.entries(HOSTS)) {
  test(`in ${host}, files come out turned, in colour and on white`, async (t) => {
    const run = await start(t);
    for (const file of files)
      assertShows(await run((url) => globalThis.coloursOf(url), dataUrl(file.base64)), file);
  });

  test(`in ${host}, pixels are resized to the bytes that transformers gives`, async (t) => {
    const expected = expansions.find(({ family, width }) => family === "qwen3vl" && width === 9);
    const run = await start(t);
    const rgb = await run(async ({ width, height, maxTokens }) => {
      const data = Uint8Array.from({ length: 4 * width * height }, (_, index) => {
        const [x, y, channel] = [(index >> 2) % width, Math.floor(index / 4 / width), index % 4];
        return channel === 3 ? 255 : (x * (3 + channel)) ^ (y * (5 - channel));
      });
      return (await globalThis.tileOf({ data, width, height }, 16, maxTokens)).rgb.join();
    }, expected);
    const hash = createHash("sha256")
      .update(Uint8Array.from(rgb.split(",")))
      .digest("hex");
    assert.ok(expected.text.endsWith(` ${hash.slice(0, 8)}]`));
  });

  test(`in ${host}, a bad image gets a typed error`, async (t) => {
    const run = await start(t);
    const huge = Buffer.from(fileNamed("animated GIF").base64, "base64");
    for (const at of [6, 8]) huge.writeUInt16LE(30_000, at);
    const cases = [
      [dataUrl(huge.toString("base64")), /too large: it is 30000 by 30000/],
      [dataUrl(btoa("not a picture")), /cannot decode/],
      [dataUrl(""), /cannot decode/],
      [dataUrl("?"), /not valid base64/],
      ["/icon.svg", /no URL in a message is fetched/],
      [{ data: new Uint8Array(12), width: 2, height: 2 }, /4 bytes/],
      [{ data: new Uint8Array(4 * 40_000), width: 40_000, height: 1 }, /too large/],
      [null, /must be a Blob/],
      [{}, /must be a Blob/],
    ];
    for (const [image, cause] of cases) {
      const error = await run((image) => globalThis.coloursOf(image), image);
      assert.match(error, /^invalid-argument: /);
      assert.match(error, cause);
    }
  });
}

test("every form that a page has gives the same picture, as it was at the call", async (t) => {
  const { page, requests } = await inChromium(t);
  for (const file of ["transparent PNG", "turned JPEG"].map(fileNamed)) {
    const forms = await page.evaluate(async (base64) => {
      const { coloursOf } = globalThis;
      const bytes = Uint8Array.fromBase64(base64);
      const blob = new Blob([bytes]);
      const bitmap = await createImageBitmap(blob);
      const canvas = Object.assign(document.createElement("canvas"), { width: 32, height: 16 });
      const context = canvas.getContext("2d");
      context.drawImage(bitmap, 0, 0);
      const pixels = context.getImageData(0, 0, 32, 16);
      const frame = new VideoFrame(canvas, { timestamp: 0 });
      const loading = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
      const images = { blob, bytes, buffer: bytes.buffer, bitmap, canvas, pixels, frame, loading };
      const results = Object.entries(images).map(async ([form, image]) => [form, await coloursOf(image)]);
      context.clearRect(0, 0, 32, 16);
      for (const array of [bytes, pixels.data]) array.fill(0);
      for (const closable of [bitmap, frame]) closable.close();
      return Promise.all(results);
    }, file.base64);
    for (const [form, found] of forms) assertShows(found, file, `${file.name} as ${form}`);
  }
  assert.deepEqual(
    [...new Set(requests.filter((request) => request.endsWith(".wasm")))],
    ["GET /dist/wasm/image.wasm"],
  );
});
