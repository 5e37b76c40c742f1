// Downloads, the store, and what happens when either goes wrong.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { modelPath, needsLlama, testFiles } from "../support.js";
import { modelUrl, openPage } from "./support.js";

const url = modelUrl("Q4_0");
const file = readFileSync(modelPath("Q4_0"));
const shards = readdirSync(testFiles.models).filter((name) => name.startsWith("split-"));

const downloads = (requests) => requests.filter((request) => /^GET .*\.gguf/.test(request)).length;
const ask = (page, source, options) => page.evaluate((args) => ask(...args), [source, options]);
const fail = (page, source, options) => page.evaluate((args) => failure(ask(...args)), [source, options]);
const countStored = (page) => page.evaluate(async () => (await storedModels()).length);

/** Answers the first request for the model with `answer`, and later ones properly. */
function once(answer) {
  let isFirst = true;
  return (request, response) => {
    if (!isFirst || request.url !== url) return false;
    isFirst = false;
    answer(response);
    return true;
  };
}

test("a load reports its progress, and a second one after a reload downloads nothing", async (t) => {
  const { page, open, requests } = await openPage(t);
  const track = async (source) => {
    const events = [];
    await ask(source, { onProgress: (event) => events.push(event) });
    return events;
  };
  const events = await page.evaluate(track, url);
  for (const phase of ["download", "load"]) {
    const loaded = events.filter((event) => event.phase === phase).map((event) => event.loaded);
    assert.deepEqual(
      loaded,
      loaded.toSorted((a, b) => a - b),
    );
    assert.deepEqual([loaded[0], loaded.at(-1)], [0, file.length]);
  }
  assert.ok(events.every((event) => event.total === file.length));
  await open();
  assert.ok((await page.evaluate(track, url)).every((event) => event.phase === "load"));
  assert.equal(requests.filter((request) => request.includes(".gguf")).length, 1);
});

test("an entry with no shard checksums is not trusted, and is downloaded again", async (t) => {
  const { page, requests, origin } = await openPage(t);
  const key = origin + url;
  await page.evaluate(
    async ([url, key, id]) => {
      let folder = await navigator.storage.getDirectory();
      for (const name of ["minnow", "v1", id])
        folder = await folder.getDirectoryHandle(name, { create: true });
      const blob = await (await fetch(url)).blob();
      const entry = new Blob([JSON.stringify({ version: 1, key, sizes: [blob.size], storedAt: 0 })]);
      for (const [name, contents] of Object.entries({ 0: blob, "entry.json": entry })) {
        await contents
          .stream()
          .pipeTo(await (await folder.getFileHandle(name, { create: true })).createWritable());
      }
    },
    [url, key, createHash("sha256").update(key).digest("hex")],
  );
  assert.match(await ask(page, key), /Paris/);
  // The first download filled the folder above.
  assert.deepEqual([downloads(requests), await countStored(page)], [2, 1]);
});

test("two tabs that load at once share one download", async (t) => {
  const { page, open, requests } = await openPage(t);
  const other = await open(await page.context().newPage());
  for (const text of await Promise.all([ask(page, url), ask(other, url)])) assert.match(text, /Paris/);
  await other.close();
  assert.equal(downloads(requests), 1);
});

test("files work, and shards in any order", needsLlama, async (t) => {
  const { page } = await openPage(t);
  await page.evaluate(() =>
    document.body.append(Object.assign(document.createElement("input"), { type: "file", multiple: true })),
  );
  await page.setInputFiles(
    "input",
    shards.toReversed().map((name) => join(testFiles.models, name)),
  );
  const [all, one] = await page.evaluate(async () => {
    const { files } = document.querySelector("input");
    return [await ask([...files]), await failure(load(files[0]))];
  });
  assert.match(all, /Paris/);
  assert.match(one, /^invalid-argument: .*pass every shard/);
  await page.setInputFiles("input", modelPath("Q4_0"));
  assert.match(await page.evaluate(() => ask(document.querySelector("input").files[0])), /Paris/);
});

test("any shard's URL finds the same stored model", needsLlama, async (t) => {
  const { page, requests } = await openPage(t);
  const urls = shards.map((name) => `/models/${name}`);
  for (const source of [urls[1], urls[0], urls]) assert.match(await ask(page, source), /Paris/);
  assert.equal(downloads(requests), shards.length);
});

test("an hf: name is pinned to a commit, and needs no network the second time", async (t) => {
  // After a redirect from another origin, even the page's own server must allow the request.
  const intercept = (_, response) => !response.setHeader("Access-Control-Allow-Origin", "*");
  const { page, origin } = await openPage(t, { intercept });
  const asked = [];
  await page.route("https://huggingface.co/**", (route) => {
    asked.push(new URL(route.request().url()).pathname);
    const headers = { "Access-Control-Allow-Origin": "*" };
    const listing = { sha: "abc", siblings: [{ rfilename: "m-Q8_0.gguf" }, { rfilename: "m-Q4_0.gguf" }] };
    return route.fulfill(
      asked.length === 1
        ? { headers, json: listing }
        : { status: 302, headers: { ...headers, Location: origin + url } },
    );
  });
  for (let load = 0; load < 2; load++) assert.match(await ask(page, "hf:owner/repo:Q4_0"), /Paris/);
  assert.deepEqual(asked, ["/api/models/owner/repo/revision/main", "/owner/repo/resolve/abc/m-Q4_0.gguf"]);
});

test("cache: false stores nothing, and headers are sent", async (t) => {
  const intercept = (request, response) =>
    request.url === url && request.headers.authorization !== "Bearer x" && !!response.writeHead(401).end();
  const { page } = await openPage(t, { intercept });
  assert.match(await fail(page, url, { cache: false }), /^http: .*401/);
  assert.match(await ask(page, url, { cache: false, headers: { Authorization: "Bearer x" } }), /Paris/);
  assert.match(await page.evaluate(() => failure(storedModels())), /^NotFoundError/);
});

test("a digest is checked", async (t) => {
  const { page } = await openPage(t);
  assert.match(await fail(page, url, { sha256: "0".repeat(64) }), /^integrity/);
  assert.equal(await countStored(page), 0);
  assert.match(
    await ask(page, url, { sha256: createHash("sha256").update(file).digest("hex").toUpperCase() }),
    /Paris/,
  );
});

const otherArchitecture = Buffer.from(file.subarray(0, 8e6));
otherArchitecture.write(
  "mamba",
  otherArchitecture.indexOf("llama", otherArchitecture.indexOf("general.architecture")),
);

const FAULTS = [
  ["a 404", (response) => response.writeHead(404).end(), /^http: .*404/],
  ["an HTML page", (response) => response.end("<!doctype html><p>Sign in"), /^not-gguf: .*HTML/],
  ["an empty answer", (response) => response.end(), /^not-gguf: .*empty/],
  ["a truncated file", (response) => response.end(file.subarray(0, 5e7)), /^corrupt-model: .*truncated/],
  // This answer never ends, so it must be refused by its header.
  ["an unknown architecture", (response) => response.write(otherArchitecture), /^unsupported-model: .*mamba/],
];

for (const [name, answer, expected] of FAULTS) {
  test(`${name} is a typed error, leaves nothing stored, and the next load works`, async (t) => {
    const { page } = await openPage(t, { intercept: once(answer) });
    assert.match(await fail(page, url), expected);
    assert.equal(await countStored(page), 0);
    assert.match(await ask(page, url), /Paris/);
  });
}

test("an aborted download can be tried again at once", async (t) => {
  const { page } = await openPage(t);
  const abortMidway = (source) => {
    const controller = new AbortController();
    return failure(load(source, { signal: controller.signal, onProgress: () => controller.abort() }));
  };
  assert.match(await page.evaluate(abortMidway, url), /^AbortError/);
  assert.match(await ask(page, url), /Paris/);
  assert.equal(await countStored(page), 1);
});

test("a damaged stored copy is replaced without an error", async (t) => {
  const { page, requests } = await openPage(t);
  await ask(page, url);
  const damages = [
    ["0", { type: "truncate", size: 1e6 }],
    ["0", { type: "write", position: 0, data: "junk" }],
    ["entry.json", { type: "truncate", size: 5 }],
  ];
  for (const damage of damages) {
    await page.evaluate(async ([name, change]) => {
      const writer = await (await (await storedModels())[0].getFileHandle(name)).createWritable({
        keepExistingData: true,
      });
      await writer.write(change);
      await writer.close();
    }, damage);
    assert.match(await ask(page, url), /Paris/);
  }
  assert.equal(downloads(requests), 1 + damages.length);
});

test("a full disk is a quota error, and cache: false still works", async (t) => {
  const { page, origin } = await openPage(t);
  await (await page.context().newCDPSession(page)).send("Storage.overrideQuotaForOrigin", {
    origin,
    quotaSize: 2e7,
  });
  assert.match(await fail(page, url), /^quota: .*cache: false/);
  assert.equal(await countStored(page), 0);
  assert.match(await ask(page, url, { cache: false }), /Paris/);
});
