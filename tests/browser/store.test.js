// Stored models: repair, staleness, signed URLs, `inspect` and the storage quota.

import assert from "node:assert/strict";
import { test } from "node:test";
import { host, MIB, model, revised, sha256, storedDigests } from "./host.js";
import { openPage } from "./support.js";

const FILE = "/host/MODEL.GGUF";
const tryLoad = (page, source, options) =>
  page.evaluate(
    ([source, options]) => failure(load(source, { threads: 1, ...options }).then((model) => model.dispose())),
    [source, options],
  );

/** Runs in the page. */
async function damage(changes) {
  const writer = await (await (await storedModels())[0].getFileHandle("0")).createWritable({
    keepExistingData: true,
  });
  for (const change of changes) await writer.write(change);
  await writer.close();
}
const spoil = (position) => ({ type: "write", position, data: "spoilt" });

test("only the damaged blocks are fetched again, and never used", async (t) => {
  let state = {};
  const { intercept, starts } = host((_, __, response) =>
    state.isGone ? !!response.writeHead(404).end() : state,
  );
  const { page } = await openPage(t, { intercept });
  await tryLoad(page, FILE);
  await page.evaluate(damage, [spoil(3 * MIB - 2), spoil(9 * MIB), { type: "truncate", size: 22.5 * MIB }]);
  state = { isGone: true };
  assert.match(await tryLoad(page, FILE), /^http/);
  state = {};
  assert.equal(await tryLoad(page, FILE), "it worked");
  assert.deepEqual(
    [starts.slice(2), await page.evaluate(storedDigests)],
    [[2 * MIB, 9 * MIB, 22 * MIB], [sha256(model)]],
  );

  // The server has another version of that block, so the whole file is replaced.
  await page.evaluate(damage, [spoil(2 * MIB + 99)]);
  state = { file: revised };
  assert.equal(await tryLoad(page, FILE), "it worked");
  assert.deepEqual(await page.evaluate(storedDigests), [sha256(revised)]);
});

test("a changed model is noticed, and replaced only by a complete download", async (t) => {
  let file = model;
  const { intercept, starts } = host(undefined, () => ({ file }));
  const { page } = await openPage(t, { intercept });
  const isStale = () => page.evaluate(async (url) => (await inspect(url)).isStale, FILE);
  for (const refresh of [false, true]) await tryLoad(page, FILE, { refresh });
  assert.deepEqual([starts.length, await isStale()], [1, false]);

  file = revised.subarray(0, 9 * MIB);
  assert.equal(await tryLoad(page, FILE, { refresh: true }), "it worked");
  assert.match(await tryLoad(page, FILE, { sha256: sha256(revised) }), /^corrupt-model/);
  file = revised;
  await tryLoad(page, FILE);
  assert.deepEqual([await page.evaluate(storedDigests), await isStale()], [[sha256(model)], true]);
  await tryLoad(page, FILE, { refresh: true });
  assert.deepEqual([await page.evaluate(storedDigests), await isStale()], [[sha256(revised)], false]);
});

test("a URL with a new signature finds the same model, and the signature is not stored", async (t) => {
  const { intercept, starts } = host();
  const { page, origin } = await openPage(t, { intercept });
  const queries = [
    "X-Amz-Signature=a&X-Amz-Date=1",
    "Expires=2&Signature=b&Key-Pair-Id=c",
    "sv=1&se=2&sp=r&sig=d",
  ];
  for (const query of queries) assert.equal(await tryLoad(page, `/host/get?file=1&${query}`), "it worked");
  await tryLoad(page, "/host/get?file=2");
  const sources = await page.evaluate(async () => (await store.list()).map(({ source }) => source).sort());
  assert.deepEqual([starts.length, sources], [2, [1, 2].map((file) => `${origin}/host/get?file=${file}`)]);
});

test("the hub's digest is checked", async (t) => {
  let file = revised;
  const server = host(undefined, () => ({ file }));
  const intercept = (request, response) =>
    response.setHeader("Access-Control-Allow-Origin", "*") && server.intercept(request, response);
  const { page, origin } = await openPage(t, { intercept });
  await page.route("https://huggingface.co/**", (route) => {
    const headers = { "Access-Control-Allow-Origin": "*" };
    const siblings = [{ rfilename: "a b.gguf", lfs: { sha256: sha256(model), size: model.length } }];
    const isListing = route.request().url().endsWith("?blobs=true");
    return route.fulfill(
      isListing
        ? { headers, json: { sha: "abc", siblings } }
        : { status: 302, headers: { ...headers, Location: origin + FILE } },
    );
  });
  assert.match(await tryLoad(page, "hf:owner/repo"), /^integrity/);
  assert.deepEqual(await page.evaluate(() => store.list()), []);
  file = model;
  assert.equal(await tryLoad(page, "hf:owner/repo"), "it worked");
});

test("inspect reads only the header, and the store lists and removes what prefetch downloaded", async (t) => {
  // A download would never end.
  let stopAt = 3 * MIB;
  const { intercept } = host(() => ({ stopAt }));
  const { page, origin } = await openPage(t, { intercept });
  const [before, tight] = await page.evaluate(
    async (url) => [await inspect(url), await inspect(url, { memoryLimit: 1e6 })],
    FILE,
  );
  const { memoryBytes, ...facts } = before;
  assert.deepEqual(facts, {
    architecture: "bert",
    downloadBytes: model.length,
    cachedBytes: 0,
    contextLength: 512,
    backend: "cpu",
    fits: true,
  });
  assert.ok(memoryBytes > model.length && memoryBytes < 3 * model.length);
  assert.deepEqual([tight.fits, /memoryLimit/.test(tight.reason)], [false, true]);

  stopAt = undefined;
  const found = await page.evaluate(async (url) => {
    const stored = await store.prefetch(url);
    const list = await store.list();
    const usage = await store.usage();
    const after = await inspect(url);
    const removals = [
      await store.remove(stored.id),
      await store.remove(stored.id),
      await failure(store.remove("..")),
      await store.list(),
    ];
    return { stored, list, usage, after, removals };
  }, FILE);
  assert.deepEqual(
    [found.list, found.stored.source, found.usage.modelBytes],
    [[found.stored], origin + FILE, model.length],
  );
  assert.deepEqual([found.after.downloadBytes, found.after.cachedBytes], [0, model.length]);
  assert.deepEqual(found.removals, [
    true,
    false,
    "invalid-argument: the id must be one that list() gave",
    [],
  ]);
});

test("too little storage is an error before the download, with both figures", async (t) => {
  const { intercept } = host(() => ({ stopAt: 3 * MIB }));
  const { page, origin } = await openPage(t, { intercept });
  await (await page.context().newCDPSession(page)).send("Storage.overrideQuotaForOrigin", {
    origin,
    quotaSize: 2e7,
  });
  assert.match(
    await tryLoad(page, FILE),
    new RegExp(`^quota: the model needs ${model.length} more bytes of storage, and 1\\d{7} are free`),
  );
  assert.match(await page.evaluate(async (url) => (await inspect(url)).reason, FILE), /storage/);
});
