// Sessions, in memory and across reloads.

import assert from "node:assert/strict";
import { test } from "node:test";
import { tinyGguf } from "../gguf.js";
import { modelUrl, openPage } from "./support.js";

const Q4 = modelUrl("Q4_0");
const Q8 = modelUrl("Q8_0");

/** Runs in the page. */
function addSessionHelpers() {
  globalThis.SYSTEM = "You are a helpful assistant. You answer briefly, and you like fish. ".repeat(10);
  globalThis.SHORT = { temperature: 0, maxTokens: 8, logprobs: 0 };
  globalThis.savedFile = async (name) => {
    const minnow = await (await navigator.storage.getDirectory()).getDirectoryHandle("minnow");
    const [folder] = await Array.fromAsync((await minnow.getDirectoryHandle("sessions-v1")).values());
    return folder.getFileHandle(name);
  };
  globalThis.overwrite = async (name, position, data) => {
    const writable = await (await savedFile(name)).createWritable({ keepExistingData: true });
    await writable.write({ type: "write", position, data });
    await writable.close();
  };
  /** Runs one turn in a newly loaded model, and then the same messages without the prefix cache. */
  globalThis.savedTurn = async (url, options) => {
    const model = await load(url, options);
    const session = await model.session({ persist: "a/../b 🐟" });
    const before = session.messages.length;
    const reply = await session.generate("Name a fish.", SHORT);
    const cold = await model.generate(session.messages.slice(0, -1), { ...SHORT, cachePrompt: false });
    await model.dispose();
    const isSame = JSON.stringify(reply.logprobs) === JSON.stringify(cold.logprobs);
    return { before, isSame, isRestored: reply.usage.cachedTokens > 150 };
  };
}

const serveTiny = (request, response) => request.url === "/tiny.gguf" && !!response.end(tinyGguf());
const openSessions = (t, options) => openPage(t, { setUp: addSessionHelpers, ...options });

test("a session keeps its history, takes turns in order, and can be cloned", async (t) => {
  const { page } = await openSessions(t);
  const found = await page.evaluate(async (url) => {
    const model = await load(url);
    const session = model.session({ system: SYSTEM });
    const [first, second] = await Promise.all([
      session.generate(QUESTION, SHORT),
      session.stream("And Spain?", SHORT).reply,
    ]);
    const clone = await session.clone();
    const third = await clone.generate("Thanks", SHORT);
    const messages = session.messages;
    const controller = new AbortController();
    const failures = [
      session.generate("One", { signal: controller.signal }),
      session.generate("Two", { topP: 2 }),
    ].map(failure);
    controller.abort();
    await Promise.all(failures);
    const running = failure(clone.generate("Count to 1000", { ignoreEos: true }));
    await clone.dispose();
    return {
      texts: [first.text, second.text],
      messages,
      isUnchanged: session.messages === messages && Object.isFrozen(messages) && Object.isFrozen(messages[1]),
      counts: [
        session.tokenCount,
        second.usage.promptTokens + second.usage.completionTokens,
        clone.messages.length,
      ],
      fresh: [
        (await model.session({ system: SYSTEM })).tokenCount,
        await model.countTokens([{ role: "system", content: SYSTEM }]),
      ],
      uncached: third.usage.promptTokens - third.usage.cachedTokens,
      failures: await Promise.all([
        ...failures,
        running,
        failure(clone.generate("Hi")),
        failure(Promise.resolve(model.session({ tools: [{}] }))),
        failure((async () => model.session({ sytem: "" }))()),
      ]),
    };
  }, Q4);
  assert.deepEqual(
    found.messages.slice(1).map(({ role, content }) => [role, content]),
    [
      ["user", "What is the capital of France?"],
      ["assistant", found.texts[0]],
      ["user", "And Spain?"],
      ["assistant", found.texts[1]],
    ],
  );
  assert.deepEqual(
    [found.isUnchanged, found.counts[0], found.counts[2], found.fresh[0]],
    [true, found.counts[1], 7, found.fresh[1]],
  );
  assert.ok(found.uncached < 32, found.uncached);
  const causes = [
    /^AbortError/,
    /^invalid-argument: topP/,
    /^disposed/,
    /^disposed/,
    /^invalid-argument: tools\[0]/,
    /^invalid-argument: .*sytem/,
  ];
  for (const [index, cause] of causes.entries()) assert.match(found.failures[index], cause);
});

test("a full context leaves the oldest turns out of the prompt and in the history, or fails", async (t) => {
  const { page } = await openSessions(t);
  const found = await page.evaluate(async (url) => {
    const model = await load(url, { contextLength: 96 });
    const session = model.session({ system: "Be brief.", persist: "long" });
    const replies = [];
    for (let turn = 0; turn < 12; turn++) replies.push(await session.generate(`Say ${turn}`, SHORT));
    const reopened = await (await load(url, { contextLength: 96 })).session({ persist: "long" });
    const saved = reopened.messages;
    const roomy = await (await load(url)).session({ persist: "long" });
    const recent = session.messages.slice(1 + replies[11].droppedMessages, -1);
    return {
      messages: session.messages,
      saved,
      dropped: replies.map(({ droppedMessages = 0 }) => droppedMessages),
      prompts: [replies[11].usage.promptTokens, await model.countTokens([session.messages[0], ...recent])],
      refusal: await failure(session.clone({ overflow: "error" }).generate("More", SHORT)),
      inRoom: (await roomy.generate("More", SHORT)).droppedMessages,
    };
  }, Q4);
  const asked = found.messages.filter(({ role }) => role === "user").map(({ content }) => content);
  assert.deepEqual(
    asked,
    Array.from({ length: 12 }, (_, turn) => `Say ${turn}`),
  );
  assert.deepEqual(
    [found.messages.length, found.saved, found.prompts[0], found.inRoom],
    [25, found.messages, found.prompts[1], undefined],
  );
  // The prompt's start stays put for several turns at a time.
  assert.ok(found.dropped[11] > 12 && new Set(found.dropped).size <= 7, `${found.dropped}`);
  assert.match(found.refusal, /^context-overflow/);
});

for (const isolated of [true, false]) {
  test(`the history and the KV cache outlive a reload ${isolated ? "with" : "without"} threads`, async (t) => {
    const { page, open } = await openSessions(t, { isolated });
    await page.evaluate(async (url) => {
      await (await load(url)).session({ system: SYSTEM, persist: "a/../b 🐟" }).generate(QUESTION, SHORT);
    }, Q4);
    await open();
    const turn = (...args) => page.evaluate((args) => savedTurn(...args), args);
    assert.deepEqual(await turn(Q4), { before: 3, isSame: true, isRestored: true });
    if (!isolated) return;

    await page.evaluate(() => overwrite("cache", 1_000_000, "damage"));
    assert.deepEqual(await turn(Q4), { before: 5, isSame: true, isRestored: false });
    // Simulates a tab that closed in the middle of a save.
    await page.evaluate(async () => {
      const { size } = await (await savedFile("history.jsonl")).getFile();
      await overwrite("history.jsonl", size, '{"turns":[{"role":"us');
    });
    assert.deepEqual(await turn(Q4), { before: 7, isSame: true, isRestored: true });
    assert.deepEqual(await turn(Q4, { kvCache: "q8_0" }), { before: 9, isSame: true, isRestored: false });
    assert.deepEqual(await turn(Q8, { kvCache: "q8_0" }), { before: 11, isSame: true, isRestored: false });

    const [[listed], ...rest] = await page.evaluate(async () => [
      await sessions.list(),
      await sessions.remove("a/../b 🐟"),
      await sessions.remove("a/../b 🐟"),
      await sessions.list(),
    ]);
    assert.deepEqual([listed.name, listed.messageCount, rest], ["a/../b 🐟", 13, [true, false, []]]);
    assert.ok(
      listed.bytes > 2e6 && listed.tokenCount > 200 && Math.abs(listed.savedAt - Date.now()) < 60_000,
    );
  });
}

test("two tabs that share a saved session lose no turn", async (t) => {
  const { page, open } = await openSessions(t);
  const other = await open(await page.context().newPage());
  t.after(() => other.close());
  const talk = async ([url, name]) => {
    const session = (await load(url, { threads: 1 })).session({ persist: "shared" });
    for (const turn of [1, 2]) await session.generate(`${name}${turn}`, { maxTokens: 2 });
  };
  await Promise.all([page.evaluate(talk, [Q4, "a"]), other.evaluate(talk, [Q4, "b"])]);
  const messages = await page.evaluate(
    async (url) => (await (await load(url)).session({ persist: "shared" })).messages,
    Q4,
  );
  assert.deepEqual(
    messages
      .filter(({ role }) => role === "user")
      .map(({ content }) => content)
      .sort(),
    ["a1", "a2", "b1", "b2"],
  );
});

test("another tab opens, reads and follows a session during a turn, and renames it with no model", async (t) => {
  const { page, open } = await openSessions(t, { intercept: serveTiny });
  const other = await open(await page.context().newPage());
  t.after(() => other.close());
  await page.evaluate(async () => {
    globalThis.session = (await load("/tiny.gguf", { threads: 1 })).session({ persist: "chat" });
    await session.generate(SYSTEM, SHORT);
    // The turn holds the session's lock until its reply has been validated.
    await new Promise((hasBegun) => {
      const validate = (value) =>
        new Promise((resolve) => {
          globalThis.endTurn = () => resolve({ value });
          hasBegun();
        });
      const jsonSchema = { input: () => ({ const: 1 }) };
      void session.generate("slow", { schema: { "~standard": { vendor: "test", validate, jsonSchema } } });
    });
  });
  const during = await other.evaluate(async () => {
    globalThis.model = await load("/tiny.gguf", { threads: 1 });
    globalThis.session = await model.session({ persist: "chat" });
    globalThis.nextChange = (target) =>
      new Promise((resolve) => target.addEventListener("change", resolve, { once: true }));
    globalThis.changed = Promise.all([session, sessions].map(nextChange));
    return [session.messages.length, (await sessions.read("chat")).length];
  });
  await page.evaluate(() => endTurn());
  const found = await other.evaluate(async () => {
    await changed;
    const { messages } = session;
    await model.dispose();
    await Promise.all([nextChange(session), sessions.rename("chat", "renamed")]);
    const renamed = await (await load("/tiny.gguf", { threads: 1 })).session({ persist: "renamed" });
    return {
      followed: messages.length,
      left: [session.messages, (await sessions.list()).map(({ name }) => name)],
      isWhole: JSON.stringify(renamed.messages) === JSON.stringify(messages),
      isCached: (await renamed.generate("More", { maxTokens: 1 })).usage.cachedTokens > 600,
    };
  });
  assert.deepEqual(during, [2, 2]);
  assert.deepEqual(found, { followed: 4, left: [[], ["renamed"]], isWhole: true, isCached: true });
});

test("an edit on a shared model is saved once and whole, though the owning tab closes in its middle", async (t) => {
  const { page, open } = await openSessions(t, { intercept: serveTiny });
  const owner = await open(await page.context().newPage());
  await owner.evaluate(async () => {
    const session = (await load("/tiny.gguf", { threads: 1, shared: true })).session({ persist: "chat" });
    for (const text of ["one", "two"]) await session.generate(text, { maxTokens: 2 });
  });
  await page.evaluate(async () => {
    globalThis.session = (await load("/tiny.gguf", { threads: 1, shared: true })).session({
      persist: "chat",
    });
    globalThis.stream = session.stream("edited", { replaceFrom: 2, maxTokens: 3000, ignoreEos: true });
    await stream.getReader().read();
  });
  await owner.close();
  const { text, messages, saved } = await page.evaluate(async () => ({
    text: (await stream.reply).text,
    messages: session.messages,
    saved: await sessions.read("chat"),
  }));
  const contents = messages.map(({ content }) => content);
  assert.deepEqual([contents.toSpliced(1, 1), saved], [["one", "edited", text], messages]);
});

test("a write that arrives twice is saved once, and one that arrives late is refused", async (t) => {
  const { page } = await openSessions(t, { intercept: serveTiny });
  const found = await page.evaluate(async () => {
    const model = await load("/tiny.gguf", { threads: 1 });
    const rpc = (await import("/dist/client/model.js")).rpcClientOf(model);
    const call = rpc.call.bind(rpc);
    const writes = [];
    rpc.call = async (method, argument, listeners) => {
      if (method === "writeHistory") {
        writes.push(argument);
        await call(method, argument);
      }
      return call(method, argument, listeners);
    };
    const session = model.session({ persist: "chat" });
    for (const replaceFrom of [0, 2, 2, 0]) await session.generate("Hi", { ...SHORT, replaceFrom });
    const late = [];
    for (const write of writes.slice(0, -1))
      late.push((await failure(call("writeHistory", write))).split(":")[0]);
    return [late, JSON.stringify(await sessions.read("chat")) === JSON.stringify(session.messages)];
  });
  assert.deepEqual(found, [["busy", "busy", "busy"], true]);
});

test("a history of version 1 opens", async (t) => {
  const { page } = await openSessions(t);
  const history = {
    version: 1,
    name: "old",
    savedAt: 1798000000000,
    messages: [
      { role: "user", content: "Time?" },
      {
        role: "assistant",
        content: "",
        reasoning: "Ask.",
        toolCalls: [{ id: "abcdefghi", name: "clock", arguments: {} }],
      },
      { role: "tool", content: "9:00", toolCallId: "abcdefghi" },
    ],
    tools: [{ name: "clock" }],
    tokenCount: 99,
  };
  const found = await page.evaluate(
    async ([url, history]) => {
      let folder = await navigator.storage.getDirectory();
      const id = new Uint8Array(
        await crypto.subtle.digest("SHA-256", new TextEncoder().encode("old")),
      ).toHex();
      for (const name of ["minnow", "sessions-v1", id])
        folder = await folder.getDirectoryHandle(name, { create: true });
      await folder.getFileHandle("history.json", { create: true });
      await overwrite("history.json", 0, JSON.stringify(history));
      const session = await (await load(url)).session({ persist: "old" });
      return [
        session.messages,
        session.tokenCount,
        (await session.generate("Again", { toolChoice: { name: "clock" } })).toolCalls[0].name,
      ];
    },
    [Q4, history],
  );
  assert.deepEqual(found, [history.messages, 99, "clock"]);
});

test("with no room for the KV cache, the history is still saved", async (t) => {
  const { page, origin } = await openSessions(t);
  const devtools = await page.context().newCDPSession(page);
  await devtools.send("Storage.overrideQuotaForOrigin", { origin, quotaSize: 3_500_000 });
  const [saved] = await page.evaluate(async (url) => {
    const session = (await load(url, { cache: false })).session({
      system: SYSTEM.repeat(2),
      persist: "small",
    });
    await session.generate("Hi", SHORT);
    return sessions.list();
  }, Q4);
  assert.ok(saved.messageCount === 3 && saved.bytes < 10_000, JSON.stringify(saved));
});
