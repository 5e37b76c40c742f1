// How a projector is found, fetched, stored and counted, against a hub of our own.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect, load, sessions, store } from "minnow-llm";
import { loadWithFallback } from "minnow-llm/fallback";
import { createLanguageModel } from "minnow-llm/prompt-api";
import { serve } from "../../scripts/lib/server.js";
import { closing } from "../support.js";
import { look, TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { using } from "./support.js";

const PROJECTOR = tinyProjector();
const REPOSITORIES = {
  vision: {
    "M.gguf": TEXT_MODEL,
    "mmproj-F16.gguf": tinyProjector({ seed: "other" }),
    "mmproj-Q8_0.gguf": PROJECTOR,
  },
  text: { "M.gguf": TEXT_MODEL },
  unknown: { "M.gguf": TEXT_MODEL, "mmproj.gguf": tinyProjector({ type: "unheard-of" }) },
};
const image = { data: new Uint8ClampedArray(4), width: 1, height: 1 };
const message = { role: "user", content: [{ type: "image", image }] };
const hub = { fetched: [], isDown: false, isSlow: () => false };

/** Takes up to ten seconds, while the hub is slow. */
async function send(response, bytes) {
  const step = Math.ceil(bytes.length / 200);
  let sent = 0;
  for (; hub.isSlow() && sent < bytes.length; sent += step) {
    response.write(bytes.subarray(sent, sent + step));
    await sleep(50);
  }
  response.end(bytes.subarray(sent));
}

const server = closing(
  await serve({
    intercept({ url }, response) {
      const [, repository, file] = /\/o\/(\w+)\/(?:revision|resolve\/abc\/(.*))/.exec(url);
      const files = REPOSITORIES[repository];
      hub.fetched.push(file ?? "listing");
      const siblings = Object.keys(files).map((rfilename) => ({ rfilename }));
      response.writeHead(hub.isDown ? 404 : 200);
      return !!(file ? send(response, files[file]) : response.end(JSON.stringify({ sha: "abc", siblings })));
    },
  }),
);
process.env.HF_ENDPOINT = server.origin;

const fetchedFiles = () => [...new Set(hub.fetched.splice(0))].filter((name) => name !== "listing");
const fromBlobs = (projector, options) => [
  new Blob([TEXT_MODEL]),
  { projector: new Blob([projector]), threads: 1, ...options },
];

/** Counts the message's tokens, and checks that the projector was still on its way. The hub then speeds up. */
async function countWhileFetching(model) {
  let wasFetching = false;
  const count = await model.countTokens([message], {
    onProgress() {
      wasFetching = true;
      hub.isSlow = () => false;
    },
  });
  assert.ok(wasFetching, "an earlier call waited for the projector");
  return count;
}

test("an hf: name fetches its projector with the first picture, and the store keeps it with the model", async (t) => {
  const before = await inspect("hf:o/vision");
  const alone = await inspect("hf:o/vision", { projector: false });
  assert.deepEqual(
    [before.projectorBytes, before.downloadBytes - alone.downloadBytes, alone.projectorBytes],
    [PROJECTOR.length, PROJECTOR.length, undefined],
  );
  assert.ok(before.memoryBytes > alone.memoryBytes);
  fetchedFiles();

  const model = await using(t, "hf:o/vision", { threads: 1 });
  await model.generate("Hi", { maxTokens: 1 });
  assert.deepEqual([model.info.inputs, fetchedFiles()], [["text", "image"], ["M.gguf"]]);
  hub.isDown = true;
  await assert.rejects(look(model), { code: "http" });
  hub.isDown = false;
  const [seen, other] = await Promise.all([look(model), look(model, 90)]);
  assert.deepEqual(fetchedFiles(), ["mmproj-Q8_0.gguf"]);
  assert.notDeepEqual(seen, other);
  assert.deepEqual(await look(await using(t, ...fromBlobs(PROJECTOR))), seen);

  assert.deepEqual(await look(await using(t, "hf:o/vision", { threads: 1 })), seen);
  assert.deepEqual(hub.fetched, []);
  const [{ id, source, bytes }, ...others] = await store.list();
  assert.deepEqual([source, bytes, others], ["hf:o/vision", TEXT_MODEL.length + PROJECTOR.length, []]);
  await store.remove(id);
  assert.deepEqual(await store.list(), []);
});

test("a turn that is stopped is kept without waiting for the projector", async (t) => {
  const model = await using(t, "hf:o/vision", { cache: false, threads: 1 });
  const session = model.session({ persist: "stopped", keepPartial: true });
  const stop = async (abortsOn) => {
    const controller = new AbortController();
    const onProgress = () => controller.abort();
    const turn = session.generate(message, { signal: controller.signal, onProgress, replaceFrom: 0 });
    if (abortsOn === "start") controller.abort();
    await assert.rejects(turn, { name: "AbortError" });
    assert.equal((await sessions.read("stopped"))[0].content[0].image.type, "image/png");
    return session.tokenCount;
  };
  hub.isSlow = () => true;
  t.after(() => Object.assign(hub, { isSlow: () => false }));
  const withoutImage = await stop("progress");
  const whole = await countWhileFetching(model);
  assert.ok(withoutImage < whole);
  assert.equal(await stop("start"), whole);
  fetchedFiles();
});

test("the fallback and the Prompt API can be aborted while they count a picture's tokens", async (t) => {
  const routed = await loadWithFallback("hf:o/vision", {
    cache: false,
    threads: 1,
    server: { url: `${server.origin}/unused`, model: "any" },
    when: { promptTooLong: 1000 },
  });
  t.after(routed.dispose);
  const prompted = await createLanguageModel(routed.device).create();
  hub.isSlow = () => true;
  t.after(() => Object.assign(hub, { isSlow: () => false }));
  const controller = new AbortController();
  const { signal } = controller;
  const calls = [
    prompted.append([{ role: "user", content: [{ type: "image", value: image }] }], { signal }),
    routed.generate([message], { signal, onProgress: ({ loaded }) => loaded > 0 && controller.abort() }),
  ];
  await Promise.all(calls.map((call) => assert.rejects(call, { name: "AbortError" })));
  assert.ok((await countWhileFetching(routed.device)) > 0);
  fetchedFiles();
});

test("each request that waits for the projector is told of its progress", async (t) => {
  const model = await using(t, "hf:o/vision", { cache: false, threads: 1 });
  const told = new Set();
  const finishedPhases = async (ask) => {
    const finished = new Set();
    const onProgress = ({ phase, loaded }) => {
      told.add(ask);
      if (loaded === PROJECTOR.length) finished.add(phase);
    };
    await ask({ maxTokens: 1, onProgress });
    return [...finished];
  };
  const asks = [
    (options) => model.generate([message], options),
    (options) => model.session().generate(message, options),
    (options) => model.countTokens([message], options),
  ];
  // Or the download could end before the last request has begun to wait.
  hub.isSlow = () => told.size < asks.length;
  t.after(() => Object.assign(hub, { isSlow: () => false }));
  for (const phases of await Promise.all(asks.map(finishedPhases)))
    assert.deepEqual(phases, ["download", "load"]);
  assert.deepEqual(await finishedPhases(asks[0]), []);
  await assert.rejects(model.generate("Hi", { onProgress: 1 }), { code: "invalid-argument" });
  fetchedFiles();
});

test("true fetches it at load or in a prefetch, and false never", async (t) => {
  await using(t, "hf:o/vision", { projector: true, cache: false, threads: 1 });
  assert.deepEqual(fetchedFiles(), ["M.gguf", "mmproj-Q8_0.gguf"]);
  const { bytes } = await store.prefetch("hf:o/vision", { projector: true });
  assert.equal(bytes, TEXT_MODEL.length + PROJECTOR.length);
  for (const [name, projector] of [["hf:o/vision", false], ["hf:o/text"]]) {
    const model = await using(t, name, { projector, threads: 1 });
    assert.deepEqual(model.info.inputs, ["text"]);
    await assert.rejects(look(model), { code: "unsupported-model", message: /projector/ });
  }
});

test("a projector that cannot run does not stop a text chat", async (t) => {
  assert.equal((await inspect("hf:o/unknown")).fits, true);
  const model = await using(t, "hf:o/unknown", { threads: 1 });
  await assert.rejects(look(model), { code: "unsupported-model", message: /unheard-of/ });
  await model.generate("Hi", { maxTokens: 1 });
});

test("a projector that is given as the model is refused before the rest of it has come", async (t) => {
  const endless = await serve({
    intercept(_, response) {
      response.write(Buffer.concat([PROJECTOR], 3 << 20));
      return true;
    },
  });
  t.after(endless.close);
  const error = { code: "unsupported-model", message: /is a projector/ };
  await assert.rejects(load(`${endless.origin}/mmproj.gguf`, { threads: 1 }), error);
});

test("inspect and load refuse the same projectors", async () => {
  for (const [args, message] of [
    [fromBlobs(tinyProjector({ outputs: 64 })), /64/],
    [fromBlobs(TEXT_MODEL), /projector|mmproj/],
    [["hf:o/text", { projector: true }], /has no projector/],
    [[new Blob([TEXT_MODEL]), { projector: true }], /only an hf: name/],
  ]) {
    await assert.rejects(inspect(...args), { message });
    await assert.rejects(load(...args), { message });
  }
});
