// whisper.cpp's files in the store. Their tensors' descriptions lie between the data, unlike GGUF's.

import assert from "node:assert/strict";
import { test } from "node:test";
import { toGgml } from "../../scripts/lib/ggml.js";
import { testFiles, whisperPath } from "../support.js";
import { host, MIB, sha256, storedDigests } from "./host.js";
import { openPage } from "./support.js";

const FILE = "/host/ggml-tiny-q8_0.bin";
const file = toGgml(testFiles.command, whisperPath("Q8_0"));

const inspectFile = (page) => page.evaluate((url) => inspect(url), FILE);
const tryLoad = (page) => page.evaluate((url) => failure(load(url).then((model) => model.dispose())), FILE);

test("a ggml file is inspected from its start, resumes its download, and then loads from the store", async (t) => {
  // A download would never end.
  let state = { stopAt: 3 * MIB };
  const { intercept, starts } = host((_, { headers }) => ({ file, ...(!headers.range && state) }));
  const { page, open } = await openPage(t, { intercept });
  const remote = await inspectFile(page);
  assert.deepEqual([remote.architecture, remote.downloadBytes, remote.fits], ["whisper", file.length, true]);
  assert.ok(starts.length <= 3 && starts.every((start) => start < MIB), `${starts}`);

  state = { cutAt: 9.5 * MIB };
  assert.equal(await tryLoad(page), "it worked");
  assert.ok(starts.at(-1) > 0);
  assert.deepEqual(await page.evaluate(storedDigests), [sha256(file)]);
  const requests = starts.length;
  await open();
  assert.equal(await tryLoad(page), "it worked");
  assert.equal(starts.length, requests);
  const { memoryBytes, cachedBytes } = await inspectFile(page);
  assert.deepEqual([memoryBytes, cachedBytes], [remote.memoryBytes, file.length]);
});

test("a truncated ggml file is not stored, and another model in that format is refused from its start", async (t) => {
  let state = { file: file.subarray(0, 5 * MIB) };
  const { page } = await openPage(t, { intercept: host(() => state).intercept });
  assert.match(await tryLoad(page), /^corrupt-model.*truncated/);
  state = { file: Buffer.from(file).fill(7, 48, 56), stopAt: 3 * MIB };
  assert.match(await tryLoad(page), /^not-gguf.*only whisper.cpp's Whisper models/);
  assert.deepEqual(await page.evaluate(() => store.list()), []);
});
