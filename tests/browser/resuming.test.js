// Resumable downloads: connections that drop, servers that refuse, files that change, and tabs that are
// killed.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { launchChromium } from "../../scripts/lib/browser.js";
import { serve } from "../../scripts/lib/server.js";
import { isLarge, needsLlama, scratchFolder, testFiles } from "../support.js";
import { host, MIB, model, revised, sha256, storedDigests } from "./host.js";
import { openPage } from "./support.js";

const IN_FLIGHT = 4e6;
const FILE = "/host/model.gguf";
const fetchInto = (page, source, options) =>
  page.evaluate((args) => failure(store.prefetch(...args)), [source, options]);
const first = (settings) => (number) => (number === 0 ? settings : {});
const cut = first({ cutAt: 20.5 * MIB });

/**
 * Each case: a name, the server's behaviour for each request and for all of them, the expected range starts,
 * and the expected file.
 */
const CASES = [
  ["a dropped connection", cut, {}, [0, 19]],
  [
    "more dropped connections than the retry limit",
    (number) => (number < 7 ? { cutAt: (3 * number + 3.5) * MIB } : {}),
    {},
    [0, 2, 5, 8, 11, 14, 17, 20],
  ],
  ["a server that ignores ranges", cut, { ignoresRange: true }, [0, 19]],
  ["a server that gives no length", cut, { hasNoLength: true }, [0, 19]],
  ["a server that sends no ETag", cut, { hasNoTag: true }, [0, 0]],
  ["a file that changes", first({ cutAt: 20.5 * MIB, file: model }), { file: revised }, [0, 19, 0], revised],
  [
    "a 429 and a 503",
    (number, _, response) =>
      number < 2 ? !!response.writeHead([429, 503][number], { "Retry-After": 1 }).end() : {},
    {},
    [0, 0, 0],
  ],
  [
    "compression",
    (_, __, response) => !!response.setHeader("Content-Encoding", "gzip").end(gzipSync(model, { level: 1 })),
    {},
    [0],
  ],
  ["a stall", first({ stopAt: 20.5 * MIB }), {}, [0, 19]],
];

test("a download survives", { concurrency: 2 }, async (t) => {
  const run = ([name, decide, always, expected, file = model]) =>
    t.test(name, async (t) => {
      const { intercept, starts } = host(decide, () => always);
      const { page } = await openPage(t, { intercept });
      assert.equal(await fetchInto(page, FILE), "it worked");
      assert.deepEqual(await page.evaluate(storedDigests), [sha256(file)]);
      assert.deepEqual(
        starts.map((start) => start / MIB),
        expected,
      );
    });
  // The stall takes half a minute, beside the others.
  await Promise.all(CASES.toReversed().map(run));
});

test("each retry follows the redirect again, and another origin gets none of the headers", async (t) => {
  const seen = [];
  const tickets = [];
  const cdn = host((number, request, response) => {
    seen.push(request.headers.authorization, request.headers["x-key"]);
    if (request.url !== tickets.at(-1)) return !!response.writeHead(403).end();
    return cut(number);
  });
  const cors = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Headers": "*",
    "Access-Control-Expose-Headers": "ETag",
  };
  const other = await serve({
    intercept: (request, response) =>
      response.setHeaders(new Headers(cors)) && cdn.intercept(request, response),
  });
  t.after(other.close);
  const intercept = (request, response) => {
    if (request.url !== "/moved") return false;
    tickets.push(`${FILE}?ticket=${tickets.length}`);
    return !!response
      .writeHead(request.headers.authorization ? 302 : 401, { Location: other.origin + tickets.at(-1) })
      .end();
  };
  const { page } = await openPage(t, { intercept });
  assert.equal(
    await fetchInto(page, "/moved", { headers: { Authorization: "Bearer x", "X-Key": "y" } }),
    "it worked",
  );
  assert.deepEqual([cdn.starts, seen.filter(Boolean)], [[0, 19 * MIB], []]);
});

test("when the server stays down, the error is typed and the next load resumes", async (t) => {
  let isDown = true;
  const { intercept, starts } = host((number, request) =>
    number > 0 && isDown ? !!request.destroy() : cut(number),
  );
  const { page } = await openPage(t, { intercept });
  assert.match(await fetchInto(page, FILE), /^network/);
  isDown = false;
  const [[listed], { cachedBytes, downloadBytes }] = await page.evaluate(
    async (url) => [await store.list(), await inspect(url)],
    FILE,
  );
  assert.ok(!listed.isComplete && cachedBytes >= 20 * MIB && cachedBytes + downloadBytes === model.length);
  assert.equal(listed.source, new URL(FILE, page.url()).href);
  assert.equal(await fetchInto(page, listed.source, {}), "it worked");
  assert.deepEqual([starts.at(-1), await page.evaluate(storedDigests)], [19 * MIB, [sha256(model)]]);
});

test("an unfinished download is listed with its secrets hidden, and resumes from its whole address", async (t) => {
  const { intercept, starts } = host(first({ stopAt: 3.5 * MIB }));
  const { page } = await openPage(t, { intercept });
  const url = `${FILE}?key=secret`;
  const [{ id, source }] = await page.evaluate(
    async ([url, enough]) => {
      const controller = new AbortController();
      const onProgress = ({ loaded }) => loaded >= enough && controller.abort();
      await failure(store.prefetch(url, { signal: controller.signal, onProgress }));
      return store.list();
    },
    [url, 3.5 * MIB],
  );
  assert.equal(source, new URL(`${FILE}?key=hidden-${id}`, page.url()).href);
  assert.match(await fetchInto(page, source), /^http: this address has its secrets hidden/);
  assert.deepEqual([await fetchInto(page, url), starts], ["it worked", [0, 2 * MIB]]);
});

test("with no storage, a download resumes in memory", async (t) => {
  const { intercept, starts } = host(cut);
  const withoutStorage = (request, response) => {
    if (request.url !== "/dist/worker/main.js") return intercept(request, response);
    const source = readFileSync(new URL("../../dist/worker/main.js", import.meta.url), "utf8");
    return !!response
      .setHeader("Content-Type", "text/javascript")
      .end(`delete StorageManager.prototype.getDirectory;${source}`);
  };
  const { page } = await openPage(t, { intercept: withoutStorage });
  const found = await page.evaluate(
    async ([url, sha256]) => [
      (await (await load(url, { sha256 })).embed("Hi"))[0].length,
      await store.list(),
    ],
    [FILE, sha256(model)],
  );
  assert.deepEqual(
    [found, starts],
    [
      [384, []],
      [0, 19 * MIB],
    ],
  );
});

test("shards download in parallel, and a missing one is named", needsLlama, async (t) => {
  const names = readdirSync(testFiles.models).filter((name) => name.startsWith("split-"));
  const read = (request) => ({
    file: readFileSync(join(testFiles.models, request.url.slice("/host/".length))),
  });
  const held = [];
  const server = host(undefined, read);
  let isMissing = true;
  const intercept = (request, response) => {
    if (isMissing && request.url.endsWith(names[1])) return !!response.writeHead(404).end();
    if (isMissing || request.method !== "GET" || !request.url.startsWith("/host/") || held.length === 2)
      return server.intercept(request, response);
    // Neither is answered until both have been asked for.
    if (held.push(() => server.intercept(request, response)) === 2) for (const answer of held) answer();
    return true;
  };
  const { page } = await openPage(t, { intercept });
  assert.match(await fetchInto(page, `/host/${names[0]}`), /^http: .*00002-of.* 404/);
  isMissing = false;
  assert.match(await page.evaluate((url) => ask(url), `/host/${names[0]}`), /Paris/);
});

test("if the downloading tab closes, a waiting tab resumes the download", async (t) => {
  const stopped = {};
  stopped.promise = new Promise((resolve) => Object.assign(stopped, { resolve }));
  const { intercept, starts } = host(
    first({ stopAt: 20.5 * MIB, onStop: () => setTimeout(stopped.resolve, 300) }),
  );
  const { page, open } = await openPage(t, { intercept });
  const other = await open(await page.context().newPage());
  await other.evaluate((url) => void store.prefetch(url), FILE);
  await stopped.promise;
  const waiting = fetchInto(page, FILE);
  await other.close();
  assert.deepEqual([await waiting, starts], ["it worked", [0, 19 * MIB]]);
});

const KILLED_FILES = isLarge ? 10 : 3;

test(`${5 * KILLED_FILES} kills at random points repeat few bytes, and every file ends intact`, async (t) => {
  let seed = 7;
  let stop;
  let worst = 0;
  const random = () => {
    seed = (seed * 48271) % 2147483647;
    return seed / 2147483647;
  };
  const { intercept, starts } = host(() => stop ?? {});
  const server = await serve({
    intercept: (request, response) =>
      intercept(request, response) ||
      (request.url === "/" && !!response.setHeader("Content-Type", "text/html").end("")),
  });
  const profile = scratchFolder();
  let browser = await launchChromium(profile);
  t.after(() => browser.close().finally(server.close));
  /** Resolves once the page has got as far as `until`, or to the end. */
  async function begin(url, until = Number.POSITIVE_INFINITY) {
    const page = await browser.newPage();
    await page.goto(server.origin);
    const fetchUpTo = async ([url, until]) => {
      const { store } = await import("/dist/index.js");
      await new Promise((resolve, reject) =>
        store
          .prefetch(url, { onProgress: ({ loaded }) => loaded >= until && resolve() })
          .then(resolve, reject),
      );
    };
    await page.evaluate(fetchUpTo, [url, until]);
    return page;
  }

  for (let file = 0; file < KILLED_FILES; file++) {
    const points = Array.from({ length: 5 }, () => Math.ceil(random() * (model.length - 1))).sort(
      (a, b) => a - b,
    );
    const url = `/host/${file}.gguf`;
    const firstRequest = starts.length;
    for (const [index, stopAt] of points.entries()) {
      stop = { stopAt };
      // As on a fast network, some of what was sent is still on its way.
      const page = await begin(url, stopAt - IN_FLIGHT);
      if (file % 2 === 0 && index === 3) {
        const { processInfo } = await (await browser.browser().newBrowserCDPSession()).send(
          "SystemInfo.getProcessInfo",
        );
        const closed = browser.waitForEvent("close");
        for (const { id } of processInfo.toSorted((a, b) => (a.type === "browser") - (b.type === "browser")))
          process.kill(id, "SIGKILL");
        await closed;
        browser = await launchChromium(profile);
      } else {
        await page.close();
      }
    }
    stop = undefined;
    const page = await begin(url);
    const check = async (args) => {
      const { load, store } = await import("/dist/index.js");
      await (await load(...args)).dispose();
      for (const { id } of await store.list()) await store.remove(id);
    };
    await page.evaluate(check, [url, { sha256: sha256(model), threads: 1 }]);
    await page.close();
    assert.equal(starts.length, firstRequest + 6, "a file that matches its digest is not fetched again");
    worst = Math.max(worst, ...points.map((point, index) => point - starts[firstRequest + index + 1]));
  }
  t.diagnostic(`the worst kill cost ${(worst / 1e6).toFixed(1)} MB`);
  assert.ok(worst <= 8e6);
});
