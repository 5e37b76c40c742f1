// Gemma 4's per-layer table stays in the file, which Node keeps open.

import assert from "node:assert/strict";
import { rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { store } from "minnow-llm";
import { serve } from "../../scripts/lib/server.js";
import { gemma4Gguf, SMALL } from "../gemma4.js";
import { scratchFolder } from "../support.js";
import { using } from "./support.js";

const [OLD, NEW] = ["old", "new"].map((seed) => Buffer.concat([...gemma4Gguf(SMALL, seed)]));

async function say(model) {
  const options = { temperature: 0, maxTokens: 3, ignoreEos: true, logprobs: 1, cachePrompt: false };
  return (await model.generate({ tokens: [9, 62_999, 30_000] }, options)).logprobs;
}

test("a model outlives its file, and refuses to read one that was overwritten", async (t) => {
  const server = await serve({ intercept: (_, response) => !!response.end(OLD) });
  t.after(server.close);
  const path = join(scratchFolder(), "model.gguf");
  writeFileSync(path, OLD);
  const [fromBlob, fromPath, fromStore] = await Promise.all(
    [new Blob([OLD]), path, `${server.origin}/gemma`].map((source) => using(t, source, { threads: 1 })),
  );
  const expected = await say(fromBlob);
  assert.ok((await fromPath.stats()).memoryBytes < 0.75 * OLD.length);

  writeFileSync(path, NEW);
  await assert.rejects(say(fromPath), { code: "corrupt-model", message: /has changed/ });
  writeFileSync(path, OLD);
  rmSync(path);
  assert.ok(await store.remove((await store.list())[0].id));
  assert.deepEqual([await say(fromPath), await say(fromStore)], [expected, expected]);
});
