// A tab or a process that is frozen while it holds the lock of a download or a session. Each test waits out
// the timeout of 20 seconds.

import assert from "node:assert/strict";
import { symlinkSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { start } from "../command/support.js";
import { tinyFile, tinyGguf } from "../gguf.js";
import { eventually, listen } from "../programs.js";
import { scratchFolder, testFiles } from "../support.js";
import { openPage } from "./support.js";

const MODEL = tinyGguf();
const LONGER_THAN_THE_LIMIT_MS = 24_000;

/** Sends a byte of the model each second, until `finish` is called. */
function trickle() {
  const slow = { requests: 0, isFinished: false, finish: () => Object.assign(slow, { isFinished: true }) };
  slow.send = async (response) => {
    slow.requests++;
    let sent = 0;
    for (; !slow.isFinished && !response.destroyed; await sleep(1000))
      response.write(MODEL.subarray(sent, ++sent));
    response.end(MODEL.subarray(sent));
  };
  slow.begun = () =>
    eventually(
      () => slow.requests > 0,
      () => "the download did not start",
    );
  return slow;
}

async function openTabs(t) {
  const slow = trickle();
  const stopped = [];
  const routes = {
    "/slow.gguf": slow.send,
    "/tiny.gguf": (response) => response.end(MODEL),
    "/stop": (response) => stopped.push(response),
  };
  const intercept = ({ url }, response) => !!routes[url.split("?")[0]]?.(response);
  const { page, open } = await openPage(t, { intercept, isolated: false });
  const holder = await open(await page.context().newPage());
  t.after(() => holder.close());
  await holder.evaluate(async () => {
    globalThis.downloading = failure(load("/slow.gguf"));
    // A turn that ends when it is told to.
    const validate = (value) =>
      new Promise((resolve) => Object.assign(globalThis, { endTurn: () => resolve({ value }) }));
    const schema = { "~standard": { vendor: "test", validate, jsonSchema: { input: () => ({ const: 1 }) } } };
    globalThis.talking = failure(
      (await load("/tiny.gguf")).session({ persist: "chat" }).generate("first", { schema }),
    );
  });
  await Promise.all([slow.begun(), holder.waitForFunction(() => globalThis.endTurn, null, { polling: 100 })]);
  const wait = () =>
    page.evaluate(async () => {
      const session = (await load("/tiny.gguf")).session({ persist: "chat" });
      const turn = session.then(() => session.generate("second", { maxTokens: 1 }));
      return Promise.all([load("/slow.gguf"), turn].map(failure));
    });
  const finish = () =>
    slow.finish() &&
    holder.evaluate(() => {
      endTurn();
      return Promise.all([downloading, talking]);
    });
  // Chromium does not freeze a tab that it is driving, so each thread is stopped in a synchronous request.
  async function freeze() {
    const threads = [...holder.workers(), holder];
    const stop = (index) => {
      const request = new XMLHttpRequest();
      request.open("GET", `/stop?${index}`, false);
      setTimeout(() => request.send());
    };
    for (const [index, thread] of threads.entries()) await thread.evaluate(stop, index);
    await eventually(
      () => stopped.length === threads.length,
      () => "a thread did not stop",
    );
  }
  const thaw = () => stopped.map((response) => response.end());
  return { page, freeze, thaw, wait, finish, slow };
}

const inNode = (script, env) =>
  start(
    process.execPath,
    ["--input-type=module", "--eval", `import { load } from "minnow-llm"; ${script}`],
    "",
    env,
  );
const needsSignals = { skip: process.platform === "win32" && "it needs signals" };

describe("a lock holder", { concurrency: true, timeout: 120_000 }, () => {
  test("that is a frozen tab makes the others busy, and loses nothing", async (t) => {
    const { page, freeze, thaw, wait, finish } = await openTabs(t);
    await freeze();
    const removals = page.evaluate(async () => {
      const { id } = (await store.list()).find(({ isComplete }) => !isComplete);
      return Promise.all([store.remove(id), sessions.remove("chat")].map(failure));
    });
    for (const outcome of [...(await wait()), ...(await removals)])
      assert.match(outcome, /^busy: .*20 seconds/);
    thaw();
    assert.deepEqual([await finish(), await wait()].flat(), Array(4).fill("it worked"));
  });

  test("that is a slow tab is waited for", async (t) => {
    const { wait, finish, slow } = await openTabs(t);
    const outcomes = await Promise.all([wait(), sleep(LONGER_THAN_THE_LIMIT_MS).then(finish)]);
    assert.deepEqual([outcomes.flat(), slow.requests], [Array(4).fill("it worked"), 1]);
  });

  const clients = {
    Node: (url, env) =>
      inNode(`await load("${url}", { threads: 1 }).catch(({ code }) => console.error(\`[\${code}]\`));`, env),
    "the command": (url, env) => start(testFiles.command, ["inspect", url], "", env),
  };
  for (const [name, download] of Object.entries(clients)) {
    for (const isStopped of [true, false]) {
      test(
        `that is ${name}, ${isStopped ? "stopped, makes the others busy" : "and slow, is waited for"}`,
        needsSignals,
        async (t) => {
          const slow = trickle();
          const env = { MINNOW_CACHE: scratchFolder() };
          const url = `${await listen(
            t,
            createServer((_, response) => slow.send(response)),
          )}/slow.gguf`;
          const holder = download(url, env);
          t.after(() => holder.child.kill("SIGKILL"));
          await slow.begun();
          if (isStopped) holder.child.kill("SIGSTOP");
          else sleep(LONGER_THAN_THE_LIMIT_MS).then(slow.finish);
          const { stderr } = await download(url, env);
          assert.deepEqual([/\[.*]/.exec(stderr)?.[0], slow.requests], [isStopped ? "[busy]" : undefined, 1]);
        },
      );
    }
  }
});

test(
  "processes that reach one store by different paths, as containers do, lose no turn",
  needsSignals,
  async () => {
    const cache = scratchFolder();
    const link = join(scratchFolder(), "link");
    symlinkSync(cache, link);
    const open = `const session = await (await load(${JSON.stringify(tinyFile())}, { threads: 1 })).session({ persist: "chat" });`;
    const talk = `${open} for (let turn = 0; turn < 40; turn++) await session.generate("Hi", { maxTokens: 1 });`;
    await Promise.all([cache, link].map((MINNOW_CACHE) => inNode(talk, { MINNOW_CACHE })));
    assert.equal(
      (await inNode(`${open} console.log(session.messages.length);`, { MINNOW_CACHE: cache })).stdout,
      "160\n",
    );
  },
);
