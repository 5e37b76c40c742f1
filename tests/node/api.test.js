// The package in Node: worker threads, paths, and a folder as the store.

import assert from "node:assert/strict";
import { copyFileSync, readdirSync, readFileSync } from "node:fs";
import { join, relative } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { inspect, load, sessions, store } from "minnow-llm";
import { serve } from "../../scripts/lib/server.js";
import { host, model as hosted, MIB, sha256 } from "../browser/host.js";
import { minnowJson, start } from "../command/support.js";
import { assertCompletes, assertEmbeds } from "../openai.js";
import { eventually } from "../programs.js";
import { modelPath, scratchFolder, testFiles } from "../support.js";
import { using } from "./support.js";

const QUESTION = "What is the capital of France?";
const GREEDY = { temperature: 0, maxTokens: 12 };
const runNode = (script, env) => start(process.execPath, ["--input-type=module", "--eval", script], "", env);

test("a model on worker threads answers, aborts, saves a session, and has OpenAI's methods", async (t) => {
  const model = await using(t, relative(".", modelPath("Q8_0")), { threads: 2 });
  assert.deepEqual([model.info.threads, model.info.backend], [2, "cpu"]);
  await assertCompletes(model);

  const stream = await model.completions.create({ prompt: "1, 2,", ignore_eos: true, stream: true });
  for await (const _ of stream) break;
  const { running, cachePages } = await model.stats();
  assert.deepEqual([running, cachePages.used], [0, 0]);

  await model.session({ persist: "trip" }).generate(QUESTION, GREEDY);
  const session = await (await using(t, pathToFileURL(modelPath("Q8_0")), { threads: 1 })).session({
    persist: "trip",
  });
  assert.match(session.messages[1].content, /Paris/);
  assert.ok((await session.generate("And of Spain?", { maxTokens: 1 })).usage.cachedTokens >= 32);
  assert.deepEqual(
    [(await sessions.list()).length, await sessions.remove("trip"), await sessions.list()],
    [1, true, []],
  );
  assert.deepEqual(await store.list(), []);
});

test("paths: any shard finds the rest, odd names work, and a wrong one is a typed error", async (t) => {
  const folder = scratchFolder();
  copyFileSync(join(testFiles.models, "MiniLM-F16.gguf"), join(folder, "a #1 100%?.gguf"));
  const { shards } = await minnowJson("split", join(folder, "a #1 100%?.gguf"), "--max-bytes", "25M");
  await assertEmbeds(await using(t, shards[1].path));
  assert.equal((await inspect(shards[0].path)).downloadBytes, 0);
  for (const path of [join(folder, "gone.gguf"), folder])
    await assert.rejects(load(path), { code: "invalid-argument" });
  await assert.rejects(load("package.json"), { code: "not-gguf" });
  await assert.rejects(load(shards[0].path, { backend: "webgpu" }), { code: "backend-unavailable" });
});

test("processes share one download, and one takes over from another that is killed", async (t) => {
  let hasStalled = false;
  const { intercept, starts } = host((number) => number === 0 && { stopAt: 9 * MIB });
  const server = await serve({ intercept });
  t.after(server.close);
  const url = `${server.origin}/host/model.gguf`;
  const script = `
    import { load } from "minnow-llm";
    const model = await load("${url}", { onProgress: ({ loaded }) => loaded === ${9 * MIB} && console.error("stalled") });
    console.log((await model.embed("a"))[0].length);`;
  const inChild = () => runNode(script, { MINNOW_CACHE: process.env.MINNOW_CACHE });
  const first = inChild();
  first.child.stderr.on("data", (text) => {
    hasStalled ||= text.includes("stalled");
  });
  await eventually(
    () => hasStalled,
    () => "the download did not start",
  );
  const second = inChild();
  const own = store.prefetch(url);
  first.child.kill("SIGKILL");
  // It never disposes of its model, and ends all the same.
  assert.deepEqual([(await second).stdout, (await second).status], ["384\n", 0]);
  const { id, bytes } = await own;
  assert.deepEqual([starts.length, starts[1] >= 7 * MIB, bytes], [2, true, hosted.length]);
  const folder = join(process.env.MINNOW_CACHE, "store", "minnow", "v1", id);
  assert.deepEqual(
    [readdirSync(folder), sha256(readFileSync(join(folder, "0")))],
    [["0", "entry.json"], sha256(hosted)],
  );

  server.close();
  await using(t, url);
  assert.deepEqual([await store.remove(id), await store.remove(id)], [true, false]);
});

test("importing any entry point changes no global, and starts nothing", async () => {
  const entries = Object.keys(JSON.parse(readFileSync("package.json", "utf8")).exports).filter(
    (name) => !name.endsWith(".json"),
  );
  const { stdout, stderr } = await runNode(`
    const state = () => JSON.stringify([Reflect.ownKeys(globalThis).map(String), process.getActiveResourcesInfo().filter((kind) => !/Req/.test(kind))]);
    const before = state();
    for (const name of ${JSON.stringify(entries)}) await import("minnow-llm" + name.slice(1));
    console.log(state() === before);`);
  assert.equal(stdout, "true\n", stderr);
});
