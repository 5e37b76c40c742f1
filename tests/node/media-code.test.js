// The engine's second wasm file, with the code for images and speech: who needs it, and what happens without it.

import assert from "node:assert/strict";
import { cpSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { inspect, load } from "minnow-llm";
import { root } from "../../scripts/lib/shell.js";
import { startHub } from "../hub.js";
import { scratchFolder, testFiles } from "../support.js";
import { look, TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { using } from "./support.js";

const original = join(root, "dist", "wasm");
const MEDIA_FILES = readdirSync(original).filter((name) => name.endsWith("-media.wasm"));
const UNAVAILABLE = { code: "backend-unavailable", message: /-media\.wasm/ };

/** A copy of the package's files that lacks them. `restore` puts them back, with any change. */
function withoutMediaCode() {
  const assetsUrl = scratchFolder();
  cpSync(join(root, "dist"), assetsUrl, { recursive: true });
  writeFileSync(join(assetsUrl, "package.json"), '{ "type": "module" }');
  for (const name of MEDIA_FILES) rmSync(join(assetsUrl, "wasm", name));
  const restore = (change = (text) => text) => {
    for (const name of MEDIA_FILES)
      writeFileSync(
        join(assetsUrl, "wasm", name),
        change(readFileSync(join(original, name), "latin1")),
        "latin1",
      );
  };
  return { options: { assetsUrl, threads: 1 }, restore };
}

test("a text chat needs none of it, and a picture is refused until the right file can be had", async (t) => {
  const hub = await startHub(t, { "M.gguf": TEXT_MODEL, "mmproj.gguf": tinyProjector() });
  process.env.HF_ENDPOINT = hub.origin;
  const { options, restore } = withoutMediaCode();
  assert.equal((await inspect("hf:owner/repo", options)).fits, true);
  const model = await using(t, "hf:owner/repo", options);
  const chat = model.session({ persist: "text" });
  const ask = async () => (await chat.generate("Hi", { maxTokens: 2, ignoreEos: true })).tokens.length;
  assert.equal(await ask(), 2);

  await assert.rejects(look(model), UNAVAILABLE);
  restore((text) => text.replace(/table [0-9a-f]{16}/, `table ${"0".repeat(16)}`));
  await assert.rejects(look(model), { ...UNAVAILABLE, message: /another version/ });
  assert.equal(await ask(), 2);

  restore();
  const intact = await using(t, new Blob([TEXT_MODEL]), {
    projector: new Blob([tinyProjector()]),
    threads: 1,
  });
  assert.deepEqual(await look(model), await look(intact));
});

test("a file that may be a speech model needs it, and a file that is no model does not", async () => {
  const { options } = withoutMediaCode();
  const renamed = (from, to) => Buffer.from(TEXT_MODEL.toString("latin1").replace(from, to), "latin1");
  for (const call of [load, inspect]) {
    const open = (bytes) => call(new Blob([bytes]), options);
    await assert.rejects(open("lmgg".padEnd(200, "\0")), UNAVAILABLE);
    await assert.rejects(
      open(renamed(/(general\.architecture.{4}).{8}llama/s, "$1\x07\0\0\0\0\0\0\0whisper")),
      UNAVAILABLE,
    );
    // The architecture may come much later.
    await assert.rejects(open(renamed("general.architecture", "general.organization")), UNAVAILABLE);
    await assert.rejects(open("<!doctype html>".padEnd(200)), { code: "not-gguf" });
  }
});

test("an embedding model, whose first key is another, needs none of it", async () => {
  const { architecture } = await inspect(
    join(testFiles.models, "MiniLM-Q8_0.gguf"),
    withoutMediaCode().options,
  );
  assert.equal(architecture, "bert");
});
