// Sessions, channels and models on storage that fills up, and sessions that are removed.

import assert from "node:assert/strict";
import { test } from "node:test";
import { tinyGguf } from "../gguf.js";
import { openPage } from "./support.js";

/**
 * Runs in the worker. Files other than KV caches accept only `room` more bytes, and the bytes written are
 * counted.
 */
function limitStorage() {
  const channel = new BroadcastChannel("storage");
  const names = new WeakMap();
  const state = { room: Number.POSITIVE_INFINITY, written: 0 };
  channel.onmessage = ({ data }) => data.set && channel.postMessage(Object.assign(state, data.set));
  const { createSyncAccessHandle } = FileSystemFileHandle.prototype;
  FileSystemFileHandle.prototype.createSyncAccessHandle = async function () {
    const handle = await createSyncAccessHandle.call(this);
    names.set(handle, this.name);
    return handle;
  };
  const { write } = FileSystemSyncAccessHandle.prototype;
  FileSystemSyncAccessHandle.prototype.write = function (bytes, place) {
    if (names.get(this) === "cache") return write.call(this, bytes, place);
    const count = write.call(this, bytes.subarray(0, Math.min(bytes.length, state.room)), place);
    Object.assign(state, { room: state.room - count, written: state.written + count });
    if (count < bytes.length) throw new DOMException("It is full", "QuotaExceededError");
    return count;
  };
}

/** Runs in the page. */
function addStorageHelpers() {
  globalThis.tiny = () => load("/tiny.gguf", { threads: 1, contextLength: 200 });
  globalThis.say = (session, text) =>
    failure(session.generate(text, { maxTokens: 2, ignoreEos: true })).then(
      (outcome) => outcome.split(":")[0],
    );
  globalThis.asked = ({ messages }) =>
    messages.flatMap(({ role, content }) => (role === "user" ? content : [])).join(" ");
  /** Resolves once that many workers have received the setting. */
  globalThis.setStorage = (set, workers = 1) =>
    new Promise((resolve) => {
      const channel = new BroadcastChannel("storage");
      const answers = [];
      channel.onmessage = ({ data }) => answers.push(data) === workers && resolve(data);
      channel.postMessage({ set });
    });
}

const openFailing = (t) =>
  openPage(t, {
    inWorker: `(${limitStorage})()`,
    setUp: addStorageHelpers,
    intercept: (request, response) => request.url === "/tiny.gguf" && !!response.end(tinyGguf()),
  });

test("an interrupted save loses no earlier turn, at any byte and however often", async (t) => {
  const { page } = await openFailing(t);
  const { outcomes, sizes } = await page.evaluate(async () => {
    const model = await tiny();
    const outcomes = [];
    const sizes = [];
    const session = model.session({ persist: "chat" });
    for (let turn = 0; turn < 12; turn++) {
      await setStorage({ written: 0 });
      await say(session, `${turn % 10}`);
      sizes.push((await setStorage({})).written);
    }
    for (let room = 0; room < 6000; room += 1 + room) {
      const before = (await sessions.list())[0].messageCount;
      await setStorage({ room });
      const first = await say(session, "a");
      await setStorage({ room: 0 });
      const second = await say(session, "b");
      const gained = (await sessions.list())[0].messageCount - before;
      await setStorage({ room: 1e9 });
      await say(session, "c");
      const isWhole =
        JSON.stringify((await model.session({ persist: "chat" })).messages) ===
        JSON.stringify(session.messages);
      outcomes.push(`${first} ${second} ${gained} ${isWhole} ${session.messages.length - before}`);
    }
    return { outcomes, sizes };
  });
  assert.deepEqual([...new Set(outcomes)], ["quota quota 0 true 6", "it worked quota 2 true 6"]);
  assert.ok(sizes[11] < 1.5 * sizes[1], `${sizes}`);
});

test("an interrupted edit changes nothing, or is saved whole", async (t) => {
  const { page } = await openFailing(t);
  const outcomes = await page.evaluate(async () => {
    const session = (await tiny()).session({ persist: "chat" });
    const outcomes = new Set();
    for (let room = 0; room < 700; room += 50) {
      await setStorage({ room: 1e9 });
      await session.setMessages([{ role: "user", content: "old" }]);
      await setStorage({ room });
      const outcome = await failure(session.setMessages([{ role: "user", content: "new" }]));
      const saved = asked({ messages: await sessions.read("chat") });
      outcomes.add(`${outcome.split(":")[0]} ${asked(session)} ${saved}`);
    }
    return [...outcomes];
  });
  assert.deepEqual(outcomes, ["quota old old", "it worked new new"]);
});

test("a turn that could not be saved is kept beside another tab's", async (t) => {
  const { page, open } = await openFailing(t);
  const other = await open(await page.context().newPage());
  t.after(() => other.close());
  await other.evaluate(addStorageHelpers);
  const failed = await page.evaluate(async () => {
    globalThis.session = (await tiny()).session({ persist: "chat" });
    await say(session, "a1");
    await setStorage({ room: 20 });
    return say(session, "a2").finally(() => setStorage({ room: 1e9 }));
  });
  await other.evaluate(async () => say((await tiny()).session({ persist: "chat" }), "b1"));
  const found = await page.evaluate(async () => [
    await say(session, "a3"),
    asked(session),
    asked(await (await tiny()).session({ persist: "chat" })),
  ]);
  assert.deepEqual([failed, ...found], ["quota", "it worked", "a1 b1 a2 a3", "a1 b1 a2 a3"]);
});

test("a removed session stays removed, with its KV cache, even while it is open", async (t) => {
  const { page, open } = await openFailing(t);
  const other = await open(await page.context().newPage());
  t.after(() => other.close());
  const SECRET = "a secret that fills some pages of the cache";
  const goOn = () =>
    page.evaluate(async () => {
      await say(session, "new");
      const [{ messageCount, bytes }] = await sessions.list();
      return [asked(session), session.messages[0].content, messageCount, bytes];
    });
  await page.evaluate(async () => {
    globalThis.session = (await tiny()).session({ system: "Hi", persist: "chat" });
  });
  const [, , , freshBytes] = await goOn();
  for (const [remover, room] of [
    [page, 1e9],
    [other, 1e9],
    [other, 0],
  ]) {
    await page.evaluate(
      ([text, room]) =>
        setStorage({ room })
          .then(() => say(session, text))
          .then(() => setStorage({ room: 1e9 })),
      [SECRET, room],
    );
    await remover.evaluate(() => sessions.remove("chat"));
    const [questions, system, count, bytes] = await goOn();
    assert.deepEqual([questions, system, count, bytes < freshBytes + 3000], ["new", "Hi", 3, true]);
  }
  const neverSaved = await page.evaluate(async () => {
    await sessions.remove("chat");
    await setStorage({ room: 0 });
    await say(session, "unsaved");
    await setStorage({ room: 1e9 });
    await sessions.remove("chat");
    await say(session, "new");
    return asked(session);
  });
  assert.equal(neverSaved, "new");
});

test("a history that is damaged, or of a later version, is refused and left as it is", async (t) => {
  const { page } = await openFailing(t);
  const found = await page.evaluate(async () => {
    const model = await tiny();
    for (const text of "ab") await say(model.session({ persist: "chat" }), text);
    const root = await (await navigator.storage.getDirectory()).getDirectoryHandle("minnow");
    const [folder] = await Array.fromAsync((await root.getDirectoryHandle("sessions-v1")).values());
    const handle = await folder.getFileHandle("history.jsonl");
    const read = async () => (await handle.getFile()).text();
    const original = await read();
    const outcomes = [];
    for (const text of [
      original.replace('"turns"', "turns"),
      original.replace('"version":2', '"version":4'),
    ]) {
      await new Blob([text]).stream().pipeTo(await handle.createWritable());
      outcomes.push([
        await say(model.session({ persist: "chat" }), "c"),
        (await read()) === text,
        (await sessions.list())[0].name,
      ]);
    }
    return outcomes;
  });
  assert.deepEqual(found, [
    ["integrity", true, "chat"],
    ["invalid-argument", true, "chat"],
  ]);
});

test("a two-copy JSON record reads as the old or the new value after any failed write", async (t) => {
  const { page } = await openFailing(t);
  const outcomes = await page.evaluate(async () => {
    const connection = new (await import("/dist/rpc/connection.js")).Connection();
    const write = (value) =>
      failure(
        connection.call("writeRecord", {
          folder: ["test"],
          names: ["main", "copy"],
          text: JSON.stringify([value]),
        }),
      );
    await write("start");
    const folder = await (
      await (await navigator.storage.getDirectory()).getDirectoryHandle("minnow")
    ).getDirectoryHandle("test");
    const parse = async (name) =>
      JSON.parse(await (await (await folder.getFileHandle(name)).getFile()).text())[0];
    const outcomes = new Set();
    for (let room = 0; room < 20; room++) {
      await setStorage({ room: 1e9 });
      await write("old");
      await setStorage({ room });
      const said = (await write("new")).split(":")[0];
      await setStorage({ room: 0 });
      await write("newer");
      outcomes.add(`${said}, ${await parse("main").catch(() => parse("copy"))}`);
    }
    return [...outcomes];
  });
  assert.deepEqual(outcomes, ["quota, old", "it worked, new"]);
});
