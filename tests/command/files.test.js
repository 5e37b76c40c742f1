// What the command does to files that are there already: sessions, and outputs.

import assert from "node:assert/strict";
import { chmodSync, lstatSync, readFileSync, rmSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { tinyFile } from "../gguf.js";
import { scratchFolder, testFiles } from "../support.js";
import { convertTinyAdapter } from "../tiny.js";
import { assertFails, minnow, minnowJson, start } from "./support.js";

const model = tinyFile();
const onUnix = { skip: process.platform === "win32" && "it needs Unix's permissions and limits" };
const turn = (session, text, ...more) => [
  "run",
  model,
  text,
  "--session",
  session,
  "--max-tokens",
  2,
  "--threads",
  1,
  ...more,
];
const userMessages = (session) =>
  JSON.parse(readFileSync(session, "utf8")).messages.flatMap(({ role, content }) =>
    role === "user" ? content : [],
  );
const numbers = (count) => Array.from({ length: count }, (_, index) => `${index}`);

test("a full context trims only the prompt, which still hits the prefix cache", async () => {
  const session = join(scratchFolder(), "chat.json");
  const replies = [];
  for (const text of numbers(12)) replies.push(await minnowJson(...turn(session, text, "--context", 200)));
  assert.deepEqual(userMessages(session), numbers(12));
  const isSteady = (reply, index) =>
    reply.droppedMessages > 0 && reply.droppedMessages === replies[index - 1].droppedMessages;
  const steady = replies.filter(isSteady);
  assert.ok(
    steady.length > 0 && steady.every(({ usage }) => usage.cachedTokens >= 32),
    JSON.stringify(replies),
  );
  // A larger context has room for them again.
  assert.equal((await minnowJson(...turn(session, "More"))).droppedMessages, undefined);
});

test("six runs at once lose no turn", async () => {
  const session = join(scratchFolder(), "chat.json");
  await Promise.all(numbers(6).map((text) => minnowJson(...turn(session, text))));
  assert.deepEqual(userMessages(session).sort(), numbers(6));
});

test(
  "a session is private, keeps its permissions and its link, and survives a full disk",
  onUnix,
  async () => {
    const [session, link] = ["chat.json", "link.json"].map((name) => join(scratchFolder(), name));
    const modes = () => [session, `${session}.cache`].map((path) => statSync(path).mode & 0o777);
    await minnowJson(...turn(session, "0"));
    assert.deepEqual(modes(), [0o600, 0o600]);
    chmodSync(session, 0o640);
    chmodSync(`${session}.cache`, 0o644);
    symlinkSync(session, link);
    await minnowJson(...turn(link, "1"));
    assert.deepEqual([modes(), lstatSync(link).isSymbolicLink()], [[0o640, 0o640], true]);

    const full = await start("bash", [
      "-c",
      'trap "" XFSZ; ulimit -f 0; exec "$@"',
      "-",
      testFiles.command,
      ...turn(session, "2"),
    ]);
    assert.match(full.stderr, /\[quota]/);
    assert.deepEqual(userMessages(session), ["0", "1"]);
  },
);

test("a deleted session stays deleted, and a file in its cache's place is left alone", async () => {
  const session = join(scratchFolder(), "notes");
  await minnowJson(...turn(session, "0"));
  rmSync(session);
  await minnowJson(...turn(session, "1"));
  assert.deepEqual(userMessages(session), ["1"]);
  rmSync(session);
  writeFileSync(`${session}.cache`, "Someone's work");
  await assertFails(turn(session, "2"), /notes\.cache exists, and is not a session's cache/);
  assert.equal(readFileSync(`${session}.cache`, "utf8"), "Someone's work");
});

test("an output replaces only a file of its own kind, unless it is forced", async () => {
  const folder = scratchFolder();
  const [notes, text, shard] = ["notes.txt", "text.txt", "part-00001-of-00001.gguf"].map((name) =>
    join(folder, name),
  );
  for (const path of [notes, shard]) writeFileSync(path, "Someone's work");
  writeFileSync(text, "The minnow is a small fish. ".repeat(80));
  const adapter = convertTinyAdapter("llama-3.2");
  const other = tinyFile({ seed: "other" });
  const checkpoint = join(adapter, "..");
  const before = [notes, shard, adapter, other].map((path) => readFileSync(path));
  const refused = [
    ["quantize", model, "-o", notes],
    ["quantize", model, "-o", adapter],
    ["quantize", model, "-o", join(folder, "new.gguf"), "--calibration", text, "--save-imatrix", other],
    ["prune", model, "-o", notes, "--ratio", 0.2, "--calibration", text],
    ["finetune", model, "-o", other, "--data", text],
    ["merge", model, adapter, "-o", notes],
    ["convert", checkpoint, "-o", other],
    ["split", model, "-o", join(folder, "part")],
    ["eval", model, "--text", text, "--report", notes],
  ];
  for (const args of refused) await assertFails(args, /exists, and is not an? .*--force/);
  assert.deepEqual(
    [notes, shard, adapter, other].map((path) => readFileSync(path)),
    before,
  );

  const report = ["eval", model, "--text", text, "--report", join(folder, "report.html")];
  for (const args of [
    ["quantize", model, "-o", other],
    ["quantize", model, "-o", notes, "--force"],
    report,
    report,
  ]) {
    const { status, stderr } = await minnow(...args);
    assert.equal(status, 0, stderr);
  }
  assert.equal(readFileSync(notes, "latin1").slice(0, 4), "GGUF");
});
