// Editing a session's history: in memory, on disk and between processes, on a tiny model.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { load, sessions } from "minnow-llm";
import { start } from "../command/support.js";
import { TEMPLATE, tinyFile } from "../gguf.js";
import { using } from "./support.js";

// Jinja drops a last line feed, and a continued reply must follow the same text as a new one.
const file = tinyFile({ metadata: { "tokenizer.chat_template": `${TEMPLATE}\n` } });
const model = await load(file, { threads: 1 });
after(model.dispose);

/** The model has a token for each byte. These keep to lowercase letters, so a reply's text gives its tokens back. */
const LETTERS = Object.fromEntries(Array.from({ length: 26 }, (_, letter) => [100 + letter, 50]));
const SHORT = { temperature: 0, maxTokens: 6, logitBias: LETTERS, logprobs: 0 };
const ENDLESS = { ...SHORT, maxTokens: 3000 };

const user = (content, fields) => ({ role: "user", content, ...fields });
const assistant = (content, fields) => ({ role: "assistant", content, ...fields });
const SYSTEM = { role: "system", content: "Be brief." };
const HISTORY = [SYSTEM, user("first ".repeat(20)), assistant("one"), user("second"), assistant("two")];

/** The reply that the model gives with no session and no prefix cache. */
const cold = (messages, options) => model.generate(messages, { ...SHORT, ...options, cachePrompt: false });

function assertSameReply(found, expected) {
  const summary = ({ text, logprobs, usage }) => [text, logprobs, usage.promptTokens];
  assert.deepEqual(summary(found), summary(expected));
}

function pathOf(name, file = "") {
  const folder = createHash("sha256").update(name).digest("hex");
  return join(process.env.MINNOW_CACHE, "store", "minnow", "sessions-v1", folder, file);
}

test("a session starts from messages, regenerates and branches, and reuses the unchanged start", async () => {
  const session = await model.session({ messages: HISTORY });
  assert.deepEqual([session.messages, session.tokenCount], [HISTORY, await model.countTokens(HISTORY)]);
  await session.generate("third", SHORT);

  const edited = [...HISTORY.slice(0, 3), user("other")];
  await session.setMessages(edited);
  assert.deepEqual([session.messages, session.tokenCount], [edited, await model.countTokens(edited)]);
  const reply = await session.generate([], SHORT);
  assertSameReply(reply, await cold(edited));
  assert.ok(reply.usage.cachedTokens >= 144, `${reply.usage.cachedTokens}`);
  assert.deepEqual(session.messages, [...edited, assistant(reply.text)]);

  const branch = await session.clone({ messages: session.messages.slice(0, 2), persist: "branch" });
  assert.deepEqual(await sessions.read("branch"), HISTORY.slice(0, 2));
  assert.ok((await branch.generate([], SHORT)).usage.cachedTokens >= 128);
  assert.deepEqual([branch.messages.length, session.messages.length], [3, 5]);
  // What is saved comes before what a session would start from.
  assert.deepEqual((await model.session({ messages: HISTORY, persist: "branch" })).messages, branch.messages);
});

test("the session's own system message stays unless the messages bring another", async () => {
  const session = model.session({ system: SYSTEM.content, messages: HISTORY.slice(1) });
  assert.deepEqual(session.messages, HISTORY);
  await session.setMessages([]);
  assert.deepEqual(session.messages, [SYSTEM]);
  const other = [{ role: "system", content: "Be kind." }, user("a")];
  await session.setMessages(other);
  assertSameReply(await session.generate([], SHORT), await cold(other));
});

test("so does a saved or inherited one, until a function removes it", async () => {
  await model.session({ messages: HISTORY, persist: "system" });
  const reopened = await model.session({ persist: "system" });
  for (const session of [reopened.clone(), reopened]) {
    await session.generate("a", { ...SHORT, replaceFrom: 0 });
    await session.setMessages([]);
    assert.deepEqual(session.messages, [SYSTEM]);
    await session.setMessages(() => []);
    assert.deepEqual(session.messages, []);
  }
  await sessions.remove("system");
  await reopened.setMessages((latest) => latest);
  assert.equal(await sessions.read("system"), undefined);
});

test("replaceFrom edits or regenerates in one change, or not at all", async () => {
  const messages = HISTORY.map((message, index) => ({ ...message, id: `m${index}` }));
  const session = await model.session({ messages, persist: "replace" });
  let changes = 0;
  session.onchange = () => changes++;
  await assert.rejects(session.generate("a".repeat(5000), { replaceFrom: 1 }), { code: "context-overflow" });
  await assert.rejects(
    session.generate([], { replaceFrom: -1, keepPartial: true, signal: AbortSignal.abort() }),
  );
  assert.deepEqual([session.messages, await sessions.read("replace"), changes], [messages, messages, 0]);

  const again = await session.generate([], { ...SHORT, replaceFrom: -1 });
  assertSameReply(again, await cold(HISTORY.slice(0, 4)));
  const { text } = await session.generate("new", { ...SHORT, replaceFrom: "m3" });
  const expected = [...messages.slice(0, 3), user("new"), assistant(text)];
  assert.deepEqual([session.messages, await sessions.read("replace"), changes], [expected, expected, 2]);
});

test("a continued reply is one message, and equals a reply that was never cut", async () => {
  const whole = await cold([user("go")], { maxTokens: 18 });
  const session = model.session({ persist: "continued" });
  const fields = { id: "a", metadata: { likes: 1 } };
  await session.generate("go", { ...SHORT, reply: fields });
  const second = await session.generate([], { ...SHORT, continue: true });
  await session.setMessages(([question, answer]) => [question, { ...answer, prefix: true }]);
  await session.generate([], SHORT);
  assert.equal(second.text, whole.text.slice(6, 12));
  assert.deepEqual(await sessions.read("continued"), [user("go"), assistant(whole.text, fields)]);

  const { text } = await session.generate([user("more"), assistant("Sure", { prefix: true })], SHORT);
  assert.deepEqual(session.messages.slice(2), [user("more"), assistant(`Sure${text}`)]);
});

test("ids and metadata are saved, and context is not; the model sees only the context", async () => {
  const session = model.session({ persist: "context" });
  // It is larger than any request may be.
  const question = user("why?", { id: "q", metadata: { file: "x".repeat(5 << 20) } });
  const reply = await session.generate(question, { ...SHORT, context: ["passage one", "passage two"] });
  assertSameReply(reply, await cold([user("passage one\n\npassage two\n\nwhy?")]));
  assert.deepEqual(await sessions.read("context"), [question, assistant(reply.text)]);
  const next = [user("why?"), assistant(reply.text), user("and?")];
  assertSameReply(await session.generate("and?", SHORT), await cold(next));
});

test("turns that made room for a long context come back, and an edit keeps the prompt's start", async (t) => {
  const small = await using(t, file, { threads: 1, contextLength: 256 });
  const session = small.session();
  for (const text of "abc") await session.generate(text, SHORT);
  assert.ok((await session.generate("d", { ...SHORT, context: "x".repeat(200) })).droppedMessages > 0);
  assert.equal((await session.generate("e", SHORT)).droppedMessages, undefined);

  let last;
  for (const text of "fghijklmno") last = await session.generate(text, SHORT);
  assert.ok(last.droppedMessages > 0);
  assertSameReply(await session.generate([], { ...SHORT, replaceFrom: -1 }), last);
  assert.equal((await session.generate("z", { ...SHORT, replaceFrom: 2 })).droppedMessages, undefined);
});

test("keepPartial keeps the question and the text so far, however the turn is stopped", async () => {
  const session = model.session({ persist: "partial", keepPartial: true });
  let seen = "";
  for await (const piece of session.stream("break", ENDLESS)) {
    seen += piece;
    if (seen.length >= 3) break;
  }
  const [question, partial] = await sessions.read("partial");
  assert.deepEqual([question, session.messages], [user("break"), [question, partial]]);
  assert.ok(partial.content.startsWith(seen) && partial.content.length < 3000);
  assert.equal(session.tokenCount, await model.countTokens(session.messages));

  const controller = new AbortController();
  const early = session.generate("early", { signal: controller.signal });
  const dropped = session.generate("dropped", { signal: controller.signal, keepPartial: false });
  const invalid = session.generate({ role: "nobody", content: "" }, { signal: controller.signal });
  controller.abort();
  await Promise.all([
    assert.rejects(early, { name: "AbortError" }),
    assert.rejects(dropped, { name: "AbortError" }),
    assert.rejects(invalid, { code: "invalid-argument" }),
  ]);
  assert.deepEqual(session.messages.slice(2), [user("early")]);

  const { value } = await session.stream([], ENDLESS).getReader().read();
  await session.dispose();
  const saved = await sessions.read("partial");
  assert.ok(saved.length === 4 && saved[3].content.startsWith(value));
});

test("bad input is refused by name, and changes nothing", async () => {
  const session = await model.session({ messages: HISTORY.slice(0, 4), persist: "bad" });
  const before = session.messages;
  for (const [attempt, message] of [
    [() => session.setMessages("hello"), /must be a list/],
    [() => session.setMessages([null]), /message 0: it must be an object/],
    [() => session.setMessages([SYSTEM, { role: "robot", content: "" }]), /message 1: role/],
    [() => session.setMessages([user("a", { id: 1 })]), /id must be a string/],
    [() => session.setMessages([assistant("a", { prefix: true }), user("b")]), /prefix/],
    [() => session.setMessages(() => undefined), /must be a list/],
    [() => session.generate([], { continue: true }), /the last is a user's/],
    [() => session.generate("a", { replaceFrom: 9 }), /index into 4 messages/],
    [() => session.generate("a", { replaceFrom: "none" }), /no message has the id/],
    [() => session.generate("a", { context: [{}] }), /context must be/],
    [() => session.generate("a", { keepPartial: 1 }), /keepPartial must be/],
    [() => session.generate("a", { reply: { content: "" } }), /"content"/],
    [() => model.session().generate([]), /nothing to answer/],
    [() => model.session({ system: "a" }).generate([], { context: "b" }), /has none/],
    [() => model.session({ messages: [{ role: "user" }], persist: "never" }), /content/],
    [() => sessions.rename("bad", ""), /name must be/],
    [() => sessions.read(), /name must be/],
  ])
    await assert.rejects(async () => attempt(), { code: "invalid-argument", message });
  assert.equal(session.messages, before);
  assert.deepEqual([await sessions.read("bad"), await sessions.read("never")], [before, undefined]);
});

test("a history may be longer than any one request", async () => {
  const messages = Array.from({ length: 50 }, () => [user("a".repeat(100_000)), assistant("b")]).flat();
  const session = model.session();
  await session.setMessages(messages);
  assert.equal((await session.generate("c", SHORT)).droppedMessages, 100);
});

test("deleted text leaves the disk, and the rest keeps its saved KV cache through a rename", async (t) => {
  const session = model.session({ messages: HISTORY, persist: "old name" });
  await session.generate("my secret is here, and it fills some pages", SHORT);
  // The KV cache file lists its tokens as 64-bit words.
  const asTokens = Buffer.from(BigUint64Array.from(Buffer.from("secret"), (byte) => BigInt(byte + 3)).buffer);
  const filesWithSecret = () =>
    readdirSync(pathOf("old name")).filter((name) =>
      ["secret", asTokens].some((secret) => readFileSync(pathOf("old name", name)).includes(secret)),
    );
  assert.deepEqual(filesWithSecret(), ["cache", "history.jsonl"]);
  await session.setMessages(HISTORY);
  assert.deepEqual(filesWithSecret(), []);

  await model.session({ messages: [user("a")], persist: "taken" });
  await assert.rejects(sessions.rename("old name", "taken"), {
    code: "invalid-argument",
    message: /already/,
  });
  const renames = [
    ["old name", "old name"],
    ["old name", "new name"],
    ["old name", "other"],
  ];
  const outcomes = [];
  for (const names of renames) outcomes.push(await sessions.rename(...names));
  assert.deepEqual([outcomes, existsSync(pathOf("old name"))], [[true, true, false], false]);
  assert.ok(
    (await sessions.list()).some(({ name, messageCount }) => name === "new name" && messageCount === 5),
  );

  const renamed = await (await using(t, file, { threads: 1 })).session({ persist: "new name" });
  assert.deepEqual(renamed.messages, HISTORY);
  assert.ok((await renamed.generate("more", SHORT)).usage.cachedTokens >= 160);
  await renamed.setMessages([]);
  assert.deepEqual(
    [readdirSync(pathOf("new name")), await sessions.read("new name")],
    [["history.jsonl"], [SYSTEM]],
  );
});

test("an edit that a crash cut short at any point reads as the old history or the new one", async () => {
  const [log, journal] = ["history.jsonl", "history-journal.jsonl"].map((name) => pathOf("crash", name));
  const [old, edited] = [[user("a"), assistant("é")], [user("b")]];
  const session = await model.session({ messages: old, persist: "crash" });
  const oldBytes = readFileSync(log);
  await session.setMessages(edited);
  const newBytes = readFileSync(log);
  for (let length = 0; length <= newBytes.length; length++) {
    const part = newBytes.subarray(0, length);
    for (const [logBytes, journalBytes, expected] of [
      [oldBytes, part, length < newBytes.length ? old : edited],
      [part, newBytes, edited],
    ]) {
      writeFileSync(log, logBytes);
      writeFileSync(journal, journalBytes);
      assert.deepEqual(await sessions.read("crash"), expected, `${length}`);
      if (length % 64 !== 0) continue;
      const { text } = await model.session({ persist: "crash" }).generate("c", SHORT);
      const found = [await sessions.read("crash"), existsSync(journal)];
      assert.deepEqual(found, [[...expected, user("c"), assistant(text)], false]);
    }
  }
});

test("random turns and edits from three sessions give the history that a plain list does", async () => {
  let seed = 1;
  const below = (limit) => {
    seed = (seed * 48271) % 2147483647;
    return seed % limit;
  };
  const open = [0, 1, 2].map(() => model.session({ persist: "random" }));
  let expected = [];
  for (let step = 0; step < 80; step++) {
    const session = open[below(3)];
    const cut = below(expected.length + 1);
    const question = user(`q${step}`, { metadata: step });
    const action = below(5);
    if (action === 0) {
      await session.setMessages((latest) => latest.slice(0, cut));
      expected = expected.slice(0, cut);
    } else if (action === 1 && expected.length > 0) {
      const { text } = await session.generate([], {
        ...SHORT,
        continue: expected.at(-1).role === "assistant",
      });
      const start = expected.at(-1).role === "assistant" ? expected.pop().content : "";
      expected.push(assistant(start + text));
    } else {
      const replaceFrom = action === 2 ? cut : undefined;
      const { text } = await session.generate(question, { ...SHORT, replaceFrom });
      expected = [...expected.slice(0, replaceFrom), question, assistant(text)];
    }
    assert.deepEqual([session.messages, await sessions.read("random")], [expected, expected], `step ${step}`);
  }
});

test("change fires for another process's turn, which a listener does not keep alive", async (t) => {
  const session = await model.session({ persist: "watched" });
  t.after(session.dispose);
  const changes = Promise.all([once(session, "change"), once(sessions, "change")]);
  const script = `import { load } from "minnow-llm";
    const session = (await load(${JSON.stringify(file)}, { threads: 1 })).session({ persist: "watched" });
    session.addEventListener("change", () => console.log(session.messages.length));
    await session.generate("from afar", { maxTokens: 1 });`;
  const other = start(process.execPath, ["--input-type=module", "--eval", script], "", process.env);
  const [{ stdout }, [[event]]] = await Promise.all([other, changes]);
  assert.deepEqual([stdout, event.target === session, session.messages[0]], ["2\n", true, user("from afar")]);
});
