// `minnow run --image`, with a tiny model and its projector.

import assert from "node:assert/strict";
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { scratchFolder } from "../support.js";
import { TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { greyPng } from "./png.js";
import { assertFails, minnowJson } from "./support.js";

const folder = scratchFolder();

function saved(name, bytes) {
  writeFileSync(join(folder, name), bytes);
  return join(folder, name);
}

const png = (shade) => greyPng(1, () => shade);
const model = saved("model.gguf", TEXT_MODEL);
const projector = ["--projector", saved("mmproj.gguf", tinyProjector())];
/** Long enough to fill a page of the KV cache. */
const QUESTION = "What is in this picture, and what colour is it?";
const run = (...flags) =>
  minnowJson("run", model, QUESTION, "--temperature", 0, "--max-tokens", 2, "--logprobs", 1, ...flags);

test("a session keeps its picture, and its next turn reuses the cache", async () => {
  const session = join(folder, "chat.json");
  const light = saved("light.png", png(220));
  const first = await run(...projector, "--image", light, "--session", session);
  const dark = await run(...projector, "--image", saved("dark.png", png(20)));
  assert.notDeepEqual(first.logprobs, dark.logprobs);
  rmSync(light);
  assert.equal(JSON.parse(readFileSync(session, "utf8")).version, 2);
  const next = await run(...projector, "--session", session);
  assert.ok(next.usage.cachedTokens > 0 && next.usage.promptTokens > first.usage.promptTokens);
  await assertFails(["run", model, "Hi", "--session", session], /--projector/);
});

test("a missing projector, a wrong one and a file that is no picture are named", async () => {
  const image = ["--image", saved("grey.png", png(99))];
  await assertFails(["run", model, "Hi", ...image], /--projector/);
  await assertFails(
    ["run", model, "Hi", "--projector", saved("wide.gguf", tinyProjector({ outputs: 64 }))],
    /wide\.gguf.*64/,
  );
  await assertFails(["run", model, "Hi", ...projector, "--image", saved("notes.txt", "Hi")], /picture|image/);
});
