// `shared: true`: one model for all of an origin's tabs, and what happens when its owner goes.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { tinyGguf } from "../gguf.js";
import { eventually } from "../programs.js";
import { hubRoutes, VISION_NAME } from "./hub.js";
import { modelUrl } from "./support.js";
import { cutOf, cutShort, MODEL, openOrigin, untilWorkers, workerOf } from "./tabs.js";

const LIMIT = { timeout: 180_000 };

const dispatch = (tab, type) => tab.evaluate((type) => document.dispatchEvent(new Event(type)), type);

/** Opens tabs that load the model in turn, so the first owns it. */
async function sharingTabs(newTab, count) {
  const tabs = [];
  while (tabs.length < count) {
    tabs.push(await newTab());
    await tabs.at(-1).evaluate(() => join());
  }
  return tabs;
}

test("tabs share one download and one worker, and a tab that leaves frees the engine", LIMIT, async (t) => {
  let download;
  const { newTab, requests } = await openOrigin(t, {
    "/tiny.gguf"(response) {
      download = response.writeHead(200, { "Content-Length": MODEL.length });
      response.write(MODEL.subarray(0, 20_000));
      return true;
    },
  });
  const [owner, client] = [await newTab(), await newTab()];
  assert.ok(!requests.some((request) => request.includes("/tabs/")), "the code loads on demand");
  for (const tab of [owner, client]) {
    await tab.evaluate(
      () =>
        new Promise((resolve) => {
          const onProgress = (progress) => {
            globalThis.last = progress;
            resolve();
          };
          globalThis.joining = join({ onProgress });
        }),
    );
    assert.equal(await tab.evaluate(() => last.phase), "download");
  }
  download.end(MODEL.subarray(20_000));
  const outcome = (tab) => tab.evaluate(async () => [await joining, last]);
  assert.deepEqual(await outcome(client), await outcome(owner));
  await untilWorkers([owner, client], [1, 0]);
  assert.equal(requests.filter((request) => request === "GET /tiny.gguf").length, 1);

  const use = (tab) =>
    tab.evaluate(async () => [
      (await model.generate("Hi", { ...LETTERS, seed: 1 })).text,
      await model.tokenize("Hi"),
      (await model.classify("Hi", ["a", "b"])).map(({ label }) => label).sort(),
      await failure(model.generate("Hi", { topK: -1 })),
      await failure(model.generate("Hi".repeat(1024))),
    ]);
  const found = await use(client);
  assert.deepEqual(found, await use(owner));
  assert.match(found.join("\n"), /^[a-z]{80}\n75,108\na,b\ninvalid-argument: .*topK.*\ncontext-overflow: /);

  const worker = await workerOf(owner);
  const untilCancels = (count) =>
    eventually(
      () => worker.evaluate((count) => calls.filter((type) => type === "cancel").length === count, count),
      () => "the engine was not told to stop",
    );
  const start = () => {
    globalThis.controller = new AbortController();
    globalThis.running = failure(record(model, { ...LETTERS, signal: controller.signal }));
  };
  await cutShort(owner, client, [4], start);
  assert.match(await client.evaluate(() => controller.abort() ?? running), /^AbortError/);
  await untilCancels(1);
  await cutShort(owner, client, [4], start);
  await dispatch(client, "freeze");
  await untilCancels(2);
  await dispatch(client, "resume");
  assert.equal(await client.evaluate(async () => `${await running} ${shown.length}`), "it worked 80");
  await cutShort(owner, client, [4], start);
  await client.close();
  await untilCancels(3);
});

/** Runs in the page: one request of each kind, at once. */
function startEveryKind(seed) {
  const word = { type: "string", pattern: "^[a-z]{60}$" };
  const schema = { type: "object", properties: { word }, required: ["word"], additionalProperties: false };
  const common = { ...LETTERS, seed };
  const tools = { tools: [{ name: "spell", parameters: schema }], toolChoice: { name: "spell" } };
  const kinds = [
    common,
    { ...common, presencePenalty: 1, repeatPenalty: 1.3, stop: ["aaaaaaaa", "bbbbbbbb"] },
    { ...common, logprobs: 2 },
    { ...common, thinking: true },
    { ...common, schema, thinking: false, maxTokens: 300 },
    { ...common, ...tools, thinking: false, maxTokens: 300 },
  ];
  globalThis.running = Promise.all(kinds.map((options) => record(model, options)));
}

/** Checks that what was streamed is the reply, and returns the parts that a seed decides. */
function checked({ seen, reply }) {
  const { text, reasoning = "", toolCalls = [], tokens, json, logprobs, finishReason, usage } = reply;
  const streamedCalls = seen.calls.map(({ ids, json }) => [ids, JSON.parse(json)]);
  assert.deepEqual(
    [seen.text, seen.reasoning, streamedCalls],
    [text, reasoning, toolCalls.map((call) => [[call.id], call.arguments])],
  );
  const calls = toolCalls.map((call) => call.arguments);
  const counts = [usage.promptTokens, usage.completionTokens];
  return { text, reasoning, calls, tokens, json, logprobs, finishReason, counts };
}

test("a reply whose picture fetched the projector is whole after a takeover", LIMIT, async (t) => {
  const { newTab } = await openOrigin(t, hubRoutes());
  const [owner, client] = [await newTab(), await newTab()];
  for (const tab of [owner, client]) await tab.evaluate((name) => join({}, name), VISION_NAME);
  await cutShort(owner, client, [20], () => {
    globalThis.phases = new Set();
    const content = [{ type: "image", image: new ImageData(4, 4) }];
    const onProgress = ({ phase }) => phases.add(phase);
    globalThis.running = record(model, { ...LETTERS, onProgress }, [{ role: "user", content }]);
  });
  // The next owner finds the projector in the store, and so reports less progress.
  await owner.evaluate(() => model.dispose());
  assert.equal(checked(await client.evaluate(() => running)).text.length, 80);
  assert.ok(await client.evaluate(() => phases.has("download")));
});

test("replies of every kind carry on through two takeovers, wherever they are cut", LIMIT, async (t) => {
  const { newTab, cutNextWorker } = await openOrigin(t);
  const [owner, heir, client] = await sharingTabs(newTab, 3);
  const finish = async () => (await client.evaluate(() => running)).map(checked);
  let state = 7;
  const below = (limit) => {
    state = (state * 48_271) % 2_147_483_647;
    return state % limit;
  };
  const cuts = () => Array.from({ length: 6 }, () => 1 + below(60));

  // Without a seed, only replaying the tokens can make the rest fit what was shown.
  for (const seed of [1, undefined]) {
    await client.evaluate(startEveryKind, seed);
    const whole = await finish();
    assert.deepEqual(
      [whole[2].logprobs.length, whole[3].reasoning.length, whole[4].json.word.length, whole[5].calls.length],
      [80, 80, 60, 1],
    );
    await cutShort(owner, client, cuts(), startEveryKind, seed);
    // The first takeover is cut short as well, during its replay or after it.
    cutNextWorker(cuts().map((count) => count + 20));
    await owner.evaluate(() => model.dispose());
    await cutOf(heir);
    cutNextWorker([]);
    await heir.evaluate(() => model.dispose());
    const resumed = await finish();
    if (seed !== undefined) assert.deepEqual(resumed, whole);
    await client.evaluate(() => model.dispose());
    for (const tab of [owner, heir, client]) await tab.evaluate(() => join());
  }
});

test("streams in OpenAI's formats keep their ids and their events through a takeover", LIMIT, async (t) => {
  const { newTab } = await openOrigin(t);
  const [owner, client] = await sharingTabs(newTab, 2);
  const start = () => {
    const post = async (path, body) => {
      const json = JSON.stringify({ ...body, stream: true, temperature: 0 });
      return (await model.fetch(`/v1/${path}`, { method: "POST", body: json })).text();
    };
    const messages = [{ role: "user", content: "Hi" }];
    globalThis.running = Promise.all([
      post("chat/completions", { messages, logit_bias: LETTERS.logitBias, max_tokens: 40 }),
      post("responses", { input: "Hi", max_output_tokens: 80 }),
    ]);
  };
  /** Numbers the ids and the times in their order, so that two runs compare equal unless one changes midway. */
  async function finish() {
    return (await client.evaluate(() => running)).map((events) => {
      const fields = /"(\w*id|created|created_at)":("[^"]*"|\d+)/g;
      const values = [...new Set([...events.matchAll(fields)].map(([, , value]) => value))];
      return events.replace(fields, (_, name, value) => `"${name}":${values.indexOf(value)}`);
    });
  }
  await client.evaluate(start);
  const whole = await finish();
  assert.match(whole.join(), /\[DONE].*response\.incomplete/s);
  await cutShort(owner, client, [21, 24], start);
  await owner.close();
  assert.deepEqual(
    ...[await finish(), whole].map((streams) => streams.join().replace(/"cached_tokens":\d+/g, "")),
  );
});

test("a saved session's turn survives each way of losing the owner", LIMIT, async (t) => {
  const stopped = [];
  const { newTab } = await openOrigin(t, { "/stop": (response) => stopped.push(response) });
  const client = await newTab();
  /** Each may return a function that revives the tab. */
  const endings = {
    close: (owner) => owner.close(),
    async navigate(owner) {
      await owner.goto("about:blank");
    },
    async crash(owner) {
      const devtools = await owner.context().newCDPSession(owner);
      await Promise.all([owner.waitForEvent("crash"), void devtools.send("Page.crash").catch(() => {})]);
    },
    async "engine crash"(owner) {
      await (await workerOf(owner)).evaluate(() => {
        globalThis.crashOn = "stats";
      });
      await client.evaluate(() => model.stats());
      return () => {};
    },
    async "freeze event"(owner) {
      await dispatch(owner, "freeze");
      return () => dispatch(owner, "resume");
    },
    // Chromium does not freeze a tab that it is driving, so the tab is stopped in a synchronous request.
    async "silent freeze"(owner) {
      await owner.evaluate(() => {
        const request = new XMLHttpRequest();
        request.open("GET", "/stop", false);
        setTimeout(() => request.send());
      });
      return () => stopped[0].end();
    },
  };
  const expected = [];
  for (const [name, end] of Object.entries(endings)) {
    const [owner] = await sharingTabs(newTab, 1);
    await client.evaluate(() => join());
    const start = (name) => {
      globalThis.shown = "";
      globalThis.running = record(model.session({ persist: "chat" }), { ...LETTERS, maxTokens: 20 }, name);
    };
    await cutShort(owner, client, [15], start, name);
    // A checkpoint has several tokens if a draft was accepted.
    const tokens = await (await workerOf(owner)).evaluate(() => checkpointedTokens);
    assert.ok(tokens >= 7 && tokens < 15, `${tokens}`);
    await client.waitForFunction((tokens) => shown.length === tokens, tokens, { polling: 20 });
    const shown = await client.evaluate(() => shown);
    const revive = await end(owner);
    const { text } = checked(await client.evaluate(() => running));
    assert.match(text, new RegExp(`^${shown}[a-z]{${20 - tokens}}$`), name);
    expected.push(name, text);
    if (revive) {
      await revive();
      await untilWorkers([owner, client], [0, 1]);
      assert.deepEqual(await owner.evaluate(() => model.tokenize("Hi")), [75, 108], name);
      await untilWorkers([owner, client], [0, 1]);
    }
    await client.evaluate(() => model.dispose());
    await owner.close();
  }
  await client.evaluate(() => join());
  const saved = await client.evaluate(async () => (await model.session({ persist: "chat" })).messages);
  assert.deepEqual(
    saved.map(({ content }) => content),
    expected,
  );
});

test("a tab that aborts each call early still takes over from a frozen owner", LIMIT, async (t) => {
  const { newTab } = await openOrigin(t);
  const [owner, client] = await sharingTabs(newTab, 2);
  const devtools = await owner.context().newCDPSession(owner);
  await devtools.send("Debugger.enable");
  await devtools.send("Debugger.pause");
  await client.evaluate(async () => {
    const attempt = () => failure(model.generate("Hi", { maxTokens: 1, signal: AbortSignal.timeout(900) }));
    while ((await attempt()) !== "it worked");
  });
  await untilWorkers([client], [1]);
});

test("a request that keeps crashing the engine fails, and the model lives on", LIMIT, async (t) => {
  const { newTab } = await openOrigin(t);
  const tabs = await sharingTabs(newTab, 2);
  assert.match(await tabs[1].evaluate(() => failure(model.generate("CRASH"))), /^internal: .*crashed/);
  for (const tab of tabs)
    assert.equal(await tab.evaluate(() => failure(model.generate("Hi", LETTERS))), "it worked");
});

test("an owner whose load is aborted or refused fails alone", LIMIT, async (t) => {
  const waiting = [];
  const { newTab } = await openOrigin(t, {
    "/tiny.gguf": (response, { headers }) => (headers.token ? response.end(MODEL) : waiting.push(response)),
  });
  const tabs = [await newTab(), await newTab(), await newTab()];
  const queued = async () => (await navigator.locks.query()).pending.filter(({ name }) => !/link/.test(name));
  const until = (condition) => eventually(condition, () => `not so: ${condition}`);
  for (const [index, tab] of tabs.entries()) {
    await tab.evaluate((hasToken) => {
      globalThis.controller = new AbortController();
      globalThis.joining = failure(
        join({ signal: controller.signal, headers: hasToken ? { token: 1 } : {} }),
      );
    }, index === 2);
    await until(async () => waiting.length === 1 && (await tab.evaluate(queued)).length === index);
  }
  await tabs[0].evaluate(() => controller.abort());
  await until(() => waiting.length === 2);
  waiting[1].writeHead(403).end();
  const outcomes = await Promise.all(tabs.map((tab) => tab.evaluate(() => joining)));
  assert.match(outcomes.join("\n"), /^AbortError.*\nhttp: .*403.*\nit worked$/);
  await untilWorkers(tabs, [0, 0, 1]);
});

test("a takeover never changes the weights in silence", LIMIT, async (t) => {
  let served = MODEL;
  const { newTab } = await openOrigin(t, {
    "/tiny.gguf": (response) => !!response.writeHead(200, { ETag: `"${served.length}"` }).end(served),
  });
  const [owner, client] = await sharingTabs(newTab, 2);
  const ask = () => client.evaluate(() => failure(model.generate("Hi", LETTERS)));
  const { fingerprint } = await owner.evaluate(() => model.info);
  served = tinyGguf();
  await owner.evaluate(async () => {
    await store.prefetch("/tiny.gguf", { refresh: true });
    await model.dispose();
  });
  assert.deepEqual(
    [await ask(), await client.evaluate(() => model.info.fingerprint)],
    ["it worked", fingerprint],
  );

  await owner.evaluate(async () => (await load("/tiny.gguf", { threads: 1 })).dispose());
  await owner.evaluate(() => join());
  await client.evaluate(() => document.dispatchEvent(new Event("freeze")));
  assert.match(await owner.evaluate(() => failure(model.tokenize("Hi"))), /^disposed: .*has changed/);
});

test("only the same files, options and build are shared", LIMIT, async (t) => {
  let build = "first";
  const { newTab } = await openOrigin(t, {
    "/other.gguf": (response) => response.end(tinyGguf({ seed: "other" })),
    "/dist/rpc/build.js": (response) =>
      response.setHeader("Content-Type", "text/javascript").end(`export const BUILD = "${build}";`),
  });
  const [owner, client] = [await newTab(), await newTab()];
  const joinWithFile = async (url) => {
    await join({}, new File([await (await fetch(url)).blob()], "model.gguf", { lastModified: 1 }));
    return (await model.generate("Hi", { ...LETTERS, seed: 1 })).text;
  };
  const text = await owner.evaluate(joinWithFile, "/tiny.gguf");
  assert.notEqual(await client.evaluate(joinWithFile, "/other.gguf"), text);
  await client.evaluate(() => model.dispose());
  assert.equal(await client.evaluate(joinWithFile, "/tiny.gguf"), text);
  await untilWorkers([owner, client], [1, 0]);

  await owner.evaluate(() => join({ kvCache: "f16", backend: "cpu" }));
  await client.evaluate(() => join({ backend: "cpu", gpuLayers: undefined, kvCache: "f16", cache: false }));
  await untilWorkers([owner, client], [2, 0]);
  assert.equal((await client.evaluate(() => join({ contextLength: 64 }))).contextLength, 64);
  build = "second";
  const newer = await newTab();
  await newer.evaluate(() => join({ kvCache: "f16", backend: "cpu" }));
  await untilWorkers([owner, client, newer], [2, 1, 1]);

  assert.match(await newer.evaluate(() => failure(join({ shared: "yes" }))), /^invalid-argument: shared/);
  const { fallbackReason } = await newer.evaluate(
    () => delete Navigator.prototype.locks && join({ cache: false }),
  );
  assert.match(fallbackReason, /not shared/);
});

test("a second tab adds under 30 MB", { ...LIMIT, skip: process.platform !== "linux" }, async (t) => {
  const { newTab, prepare } = await openOrigin(t);
  const [owner, client] = [await newTab(), await newTab()];
  const devtools = await owner.context().browser().newBrowserCDPSession();
  /** The proportional set size of all the browser's processes, which counts a shared page once. */
  async function megabytes() {
    const { processInfo } = await devtools.send("SystemInfo.getProcessInfo");
    const sizeOf = ({ id }) => /^Pss:\s+(\d+)/m.exec(readFileSync(`/proc/${id}/smaps_rollup`, "utf8"))[1];
    return processInfo.reduce((sum, process) => sum + (sizeOf(process) * 1024) / 1e6, 0);
  }
  const chat = async (url) => {
    const model = await load(url, { shared: true, cache: false });
    return (await record(model, GREEDY, QUESTION)).seen.text;
  };
  // An empty page of the origin, without the package.
  await client.reload();
  const blank = await megabytes();
  assert.match(await owner.evaluate(chat, modelUrl("Q4_0")), /Paris/);
  const withOne = await megabytes();
  assert.match(await (await prepare(client)).evaluate(chat, modelUrl("Q4_0")), /Paris/);
  const added = (await megabytes()) - withOne;
  t.diagnostic(`the first tab adds ${Math.round(withOne - blank)} MB, and the second ${added.toFixed(1)} MB`);
  assert.ok(withOne - blank > 90 && added < 30);
});
