// How a source maps to a stored model, and when a newer version replaces it.

import assert from "node:assert/strict";
import { test } from "node:test";
import { tinyGguf, writeGguf } from "../gguf.js";
import { sha256, storedDigests } from "./host.js";
import { openPage } from "./support.js";

/** `site.fileAt` gives the bytes at a URL under /get. */
async function openSite(t) {
  const site = { downloads: 0, hasTags: true };
  const opened = await openPage(t, {
    intercept(request, response) {
      if (!request.url.startsWith("/get")) return false;
      const file = site.fileAt(new URL(request.url, "http://localhost"));
      site.downloads += request.method === "GET";
      return !!response
        .writeHead(file ? 200 : 404, file && site.hasTags ? { ETag: `"${sha256(file)}"` } : {})
        .end(file);
    },
  });
  const run = (source, options = {}) =>
    opened.page.evaluate(
      async ([source, options]) => {
        const model = await load(source, { threads: 1, backend: "cpu", ...options }).catch(
          ({ code }) => code,
        );
        if (typeof model === "string") return { says: model };
        const asking = model.generate("Hi", { temperature: 0, maxTokens: 6, ignoreEos: true });
        const says = await asking
          .then(
            ({ tokens }) => tokens.join(),
            ({ code }) => code,
          )
          .finally(model.dispose);
        return { says, why: model.info.fallbackReason };
      },
      [source, options],
    );
  const says = async (...args) => (await run(...args)).says;
  return { ...opened, site, run, says, digests: () => opened.page.evaluate(storedDigests) };
}

const [OLD, NEW] = ["old", "new"].map((seed) => tinyGguf({ seed }));
const filled = (name, value) => tinyGguf({ edit: (tensors) => tensors.get(name).values.fill(value) });
const templated = (template) => tinyGguf({ metadata: { "tokenizer.chat_template": template } });

test("refresh keeps the working model until a newer one has loaded", async (t) => {
  const { site, run, says, digests } = await openSite(t);
  site.fileAt = () => OLD;
  const old = await says("/get");
  const broken = [
    [filled("blk.0.ffn_up.weight", Number.NaN), /ffn_up/],
    [filled("output_norm.weight", 3e38), /not finite/],
    [tinyGguf({ edit: (tensors) => tensors.delete("blk.0.attn_k.weight") }), /attn_k/],
    [tinyGguf({ metadata: { "tokenizer.ggml.model": "unheard-of" } }), /unheard-of/],
    [templated("{% if"), /not closed/],
    [templated("{{ raise_exception('Never') }}"), /Never/],
    [templated(undefined), /no chat template/],
    [undefined, /404/],
  ];
  for (const [file, cause] of broken) {
    site.fileAt = () => file;
    const found = await run("/get", { refresh: true });
    assert.deepEqual(
      [found.says, await says("/get"), await digests()],
      [old, old, [sha256(OLD)]],
      `${cause}`,
    );
    assert.match(found.why, cause);
  }

  // This file is valid, so it is kept until a load has enough memory, and is not downloaded again.
  const large = tinyGguf({ hidden: 16_384 });
  site.fileAt = () => large;
  site.downloads = 0;
  for (let round = 0; round < 2; round++) {
    const found = await run("/get", { refresh: true, memoryLimit: 36e6 });
    assert.deepEqual([found.says, /memoryLimit/.test(found.why), await says("/get")], [old, true, old]);
  }
  assert.notEqual(await says("/get", { refresh: true }), old);
  assert.deepEqual([await digests(), site.downloads], [[sha256(large)], 1]);
});

test("a broken file never replaces a working one through prefetch, a digest, an adapter or a draft model", async (t) => {
  const { page, site, run, says, digests } = await openSite(t);
  const nan = filled("blk.0.ffn_up.weight", Number.NaN);
  const adapter = (columns) => {
    const half = (shape) => ({ shape, values: new Float32Array(shape[0] * shape[1]) });
    const tensors = new Map([
      ["blk.0.attn_q.weight.lora_a", half([columns, 16])],
      ["blk.0.attn_q.weight.lora_b", half([16, 32])],
    ]);
    return writeGguf(
      { "general.type": "adapter", "general.architecture": "llama", "adapter.type": "lora" },
      tensors,
    );
  };
  const files = { "/get": OLD, "/get/adapter": adapter(32), "/get/draft": OLD };
  site.fileAt = ({ pathname }) => files[pathname];
  const all = { adapters: { tone: "/get/adapter" }, draft: "/get/draft" };
  const old = await says("/get", all);
  const prefetch = () => page.evaluate(() => store.prefetch("/get", { refresh: true }));

  files["/get"] = nan;
  await prefetch();
  assert.deepEqual(
    [await says("/get"), await says("/get", { sha256: sha256(nan) }), await says("/get")],
    [old, "corrupt-model", old],
  );
  for (const change of [
    { "/get/adapter": adapter(64) },
    { "/get/adapter": adapter(32), "/get/draft": nan },
  ]) {
    Object.assign(files, { "/get": NEW }, change);
    const found = await run("/get", { ...all, refresh: true });
    assert.deepEqual([found.says, /did not load/.test(found.why), await says("/get", all)], [old, true, old]);
  }
  await prefetch();
  site.fileAt = () => undefined;
  assert.notEqual(await says("/get"), old);
  assert.deepEqual(await digests(), [NEW, OLD, adapter(32)].map(sha256).sort());
});

test("with no ETag or date, staleness is checked by sampling blocks of the file", async (t) => {
  const { site, says } = await openSite(t);
  Object.assign(site, { hasTags: false, fileAt: () => OLD });
  const old = await says("/get");
  assert.equal(await says("/get", { refresh: true }), old);
  site.fileAt = () => NEW;
  assert.notEqual(await says("/get", { refresh: true }), old);
});

test("every query parameter distinguishes models, unless there is a cacheKey", async (t) => {
  const { page, site, says } = await openSite(t);
  site.fileAt = ({ search }) => (search.endsWith("a") ? OLD : NEW);
  const first = await says("/get?file=a");
  const second = await says("/get?file=b");
  assert.notEqual(first, second);
  for (const name of ["token", "sig", "policy", "signature", "expires"])
    assert.deepEqual([await says(`/get?${name}=a`), await says(`/get?${name}=b`)], [first, second], name);

  site.downloads = 0;
  for (const token of ["1a", "2a"])
    assert.equal(await says(`/get?token=${token}`, { cacheKey: "mine", draft: "/get?file=b" }), first);
  const sources = await page.evaluate(async () => (await store.list()).map(({ source }) => source));
  assert.deepEqual(
    [site.downloads, sources.includes("mine"), await says("/get", { cacheKey: 1 })],
    [1, true, "invalid-argument"],
  );
});

test("a secret in a URL is never stored, listed or reported, and what is listed still loads", async (t) => {
  const { page, site, says, origin } = await openSite(t);
  site.fileAt = ({ search }) => (search.includes("hunter2") ? OLD : undefined);
  const old = await says("/get?access_token=hunter2");
  for (const query of ["file=1&api_key=hunter2", "hunter2", "hunter2=", "name=a%3Fkey%3Dhunter2"])
    await says(`/get?${query}`);
  const { listed, told } = await page.evaluate(async (origin) => {
    const told = await Promise.all(
      [
        "/missing?key=hunter2",
        origin.replace("//", "//me:hunter2@"),
        "http://?key=hunter2",
        "hf:a/b?token=hunter2",
      ].map((url) => failure(load(url))),
    );
    told.push(await failure(load("/get", { headers: { Authorization: "hunter2\nmore" } })));
    for (const folder of await storedModels())
      for await (const handle of folder.values())
        told.push(handle.name, await (await handle.getFile()).text());
    return { listed: await store.list(), told };
  }, origin);
  assert.doesNotMatch(JSON.stringify([listed, told]), /hunter2/);
  assert.equal(listed.length, 5);
  for (const { source } of listed) assert.equal(await says(source, { refresh: true }), old);
  // Another address cannot borrow a listed one's model.
  assert.equal(await says(listed[0].source.replace("/get", "/get/other")), "http");
});

test("the hub gets no Referer, and other hosts do", async (t) => {
  const { page } = await openPage(t);
  const referers = [];
  await page.route(/^https:/, async (route) => {
    const url = route.request().url();
    referers.push(`${new URL(url).host} ${"referer" in (await route.request().allHeaders())}`);
    const answer = url.includes("/api/")
      ? { json: { sha: "abc", siblings: [{ rfilename: "a.gguf" }] } }
      : { body: OLD };
    return route.fulfill({ ...answer, headers: { "Access-Control-Allow-Origin": "*" } });
  });
  for (const source of [
    "hf:owner/repo",
    "https://huggingface.co/a/b/resolve/main/a.gguf",
    "https://models.example/a.gguf",
  ])
    await page.evaluate((source) => store.prefetch(source), source);
  assert.deepEqual([...new Set(referers)], ["huggingface.co false", "models.example true"]);
});
