// Gemma 4's per-layer table, which stays in the file whatever happens to the store, and `inspect` against `load`.

import assert from "node:assert/strict";
import { test } from "node:test";
import { gemma4Gguf, SMALL } from "../gemma4.js";
import { sha256 } from "./host.js";
import { modelUrl, openPage } from "./support.js";

const [OLD, NEW] = ["old", "new"].map((seed) => Buffer.concat([...gemma4Gguf(SMALL, seed)]));

/** Runs in the page. */
function addHelpers() {
  globalThis.say = async (model) => {
    const options = { temperature: 0, maxTokens: 3, ignoreEos: true, logprobs: 1, cachePrompt: false };
    return JSON.stringify((await model.generate({ tokens: [9, 62_999, 30_000] }, options)).logprobs);
  };
  globalThis.removedFiles = async () => {
    const minnow = await (await navigator.storage.getDirectory()).getDirectoryHandle("minnow");
    return (await Array.fromAsync((await minnow.getDirectoryHandle("removed-v1")).keys())).length;
  };
}

async function openSite(t) {
  const site = { file: OLD };
  const intercept = ({ url }, response) =>
    url === "/gemma" &&
    !!response.writeHead(200, { ETag: `"${sha256(site.file.subarray(-99))}"` }).end(site.file);
  return { site, ...(await openPage(t, { intercept, setUp: addHelpers })) };
}

test("the table is not held in memory, whether the source is stored, not stored or a blob", async (t) => {
  const { page } = await openSite(t);
  const found = await page.evaluate(async () => {
    const blob = await (await fetch("/gemma")).blob();
    const found = [];
    for (const source of [["/gemma"], ["/gemma", { cache: false }], [blob]]) {
      const model = await load(...source);
      found.push({ says: await say(model), ...(await model.stats()) });
      await model.dispose();
    }
    return found;
  });
  for (const { says, memoryBytes } of found) {
    assert.equal(says, found[0].says);
    assert.ok(memoryBytes < 0.75 * OLD.length, `${memoryBytes} of ${OLD.length}`);
  }
});

test("loaded models keep running when another tab replaces or removes their file", async (t) => {
  const { page, open, site } = await openSite(t);
  const other = await open(await page.context().newPage());
  t.after(() => other.close());
  await other.evaluate(addHelpers);
  const start = (tab, name, options) =>
    tab.evaluate(
      async ([name, options]) => {
        globalThis[name] = await load("/gemma", { threads: 1, ...options });
        return say(globalThis[name]);
      },
      [name, options],
    );
  const old = await start(page, "first");
  assert.equal(await start(other, "second"), old);
  site.file = NEW;
  const revised = await start(other, "third", { refresh: true });
  assert.notEqual(revised, old);
  assert.equal(await page.evaluate(() => say(first)), old);

  const removal = async () => [
    await store.remove((await store.list())[0].id),
    await store.list(),
    await removedFiles(),
  ];
  assert.deepEqual(await page.evaluate(removal), [true, [], 2]);
  // This download takes the name that the first model's file had.
  assert.equal(await start(page, "fourth"), revised);
  assert.deepEqual(await other.evaluate(async () => [await say(second), await say(third)]), [old, revised]);

  await other.close();
  await page.evaluate(() => first.dispose());
  // A closed worker's locks are released a moment later.
  const freed = async () => {
    while ((await store.list()) && (await removedFiles()) > 0)
      await new Promise((resolve) => setTimeout(resolve, 20));
  };
  await page.evaluate(freed);

  const afterEviction = await page.evaluate(async () => {
    await (await navigator.storage.getDirectory()).removeEntry("minnow", { recursive: true });
    return failure(say(fourth));
  });
  assert.match(afterEviction, /^corrupt-model: .*changed or gone/);
});

test("inspect gives load's context and refusals, and the default context suits the device", async (t) => {
  const { page } = await openSite(t);
  const both = (source, gibibytes, options = {}) =>
    page.evaluate(
      async ([source, value, options]) => {
        Object.defineProperty(navigator, "deviceMemory", { value, configurable: true });
        const { fits, reason, contextLength } = await inspect(source, options);
        const loaded = await load(source, { threads: 1, ...options }).then(
          (model) => model.dispose().then(() => model.info.contextLength),
          (error) => error.message,
        );
        return [fits ? contextLength : reason, loaded];
      },
      [source, gibibytes, options],
    );
  // 64 MiB hold 2,912 positions of this model.
  assert.deepEqual(await both(modelUrl("Q4_0"), 1), [2816, 2816]);
  assert.deepEqual(await both("/gemma", 8), [4096, 4096]);
  const [reason, error] = await both("/gemma", 8, { memoryLimit: 2e7 });
  assert.deepEqual([reason, /memoryLimit/.test(reason)], [error, true]);
});
