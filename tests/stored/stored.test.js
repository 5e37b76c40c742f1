// Backward compatibility: everything that each release stored still opens, in Chromium, in Node and with the
// command.

import assert from "node:assert/strict";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { test } from "node:test";
import { load, sessions } from "minnow-llm";
import { openPage } from "../browser/support.js";
import { minnowJson, start } from "../command/support.js";
import { tinyFile, tinyGguf } from "../gguf.js";
import { startHub } from "../hub.js";
import { listen } from "../programs.js";
import { scratchFolder, testFiles } from "../support.js";
import { filesIn, GREEDY, here, PICTURE, SITE, SOURCES, TRAINING, TRAINING_TEXT, unpack, visionFiles } from "./fixtures.js";

const RELEASES = ["ed1bdc4"];
const RELEASES_WITH_PICTURES = ["2cabf64"];

/** The greedy tokens of the tiny model with this seed, which identify it. */
async function tokensOf(seed) {
  const model = await load(tinyFile({ seed }), { threads: 1 });
  return (await model.generate("Hi", GREEDY).finally(model.dispose)).tokens;
}

/** Runs in the page. */
async function writeStorage(files) {
  for (const [path, base64] of files) {
    let folder = await navigator.storage.getDirectory();
    const names = path.split("/");
    for (const name of names.slice(0, -1)) folder = await folder.getDirectoryHandle(name, { create: true });
    const writer = await (await folder.getFileHandle(names.at(-1), { create: true })).createWritable();
    await writer.write(Uint8Array.fromBase64(base64));
    await writer.close();
  }
}

/** A page with the release's storage. Its hosts answer with what `site.answer` gives, and at first not at all. */
async function openStored(t, release) {
  const { folder, notes } = unpack(release);
  const opened = await openPage(t);
  const store = join(folder, "store");
  const files = filesIn(store).map((name) => [
    name.replaceAll("\\", "/"),
    readFileSync(join(store, name), "base64"),
  ]);
  await opened.page.evaluate(writeStorage, files);
  const site = { answer: () => undefined, requests: [] };
  await opened.page.route(/^https:/, (route) => {
    site.requests.push(route.request().method());
    const headers = { "Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "ETag" };
    const { body, tag = '"1"' } = site.answer(route.request().url()) ?? {};
    return route.fulfill(body ? { body, headers: { ...headers, ETag: tag } } : { status: 404, headers });
  });
  const tokensAt = (source) =>
    opened.page.evaluate(
      async ([source, GREEDY]) => {
        const ask = async (model) => (await model.generate("Hi", GREEDY).finally(model.dispose)).tokens;
        return load(source, { threads: 1 }).then(ask, ({ code }) => code);
      },
      [source, GREEDY],
    );
  return { ...opened, folder, notes, site, tokensAt };
}

/** Runs in the page, and in Node. */
async function continueSession([entry, source, GREEDY]) {
  const { load, sessions } = await import(entry);
  const [listed] = await sessions.list();
  const model = await load(source, { threads: 1 });
  const session = await model.session({ persist: "trip 🐟" });
  const { messages } = session;
  const { usage } = await session.generate("Encore", { ...GREEDY, toolChoice: "none" });
  const again = await model.session({ persist: "trip 🐟" });
  // It still has the tool.
  const { toolCalls } = await again.generate("Time?", { toolChoice: { name: "clock" }, temperature: 0 });
  await model.dispose();
  const isWhole = JSON.stringify(again.messages.slice(0, 7)) === JSON.stringify(session.messages);
  return {
    listed: [listed.name, listed.messageCount],
    messages,
    isCached: usage.cachedTokens > 200,
    isWhole,
    tool: toolCalls[0].name,
  };
}

const continued = ({ messages }) => ({
  listed: ["trip 🐟", 5],
  messages,
  isCached: true,
  isWhole: true,
  tool: "clock",
});

// Of what 6ce4ece stored, only a session's history differs in format from ed1bdc4's.
for (const release of [...RELEASES, "6ce4ece"]) {
  test(`${release}'s session can be read, renamed and edited`, async () => {
    const { notes, folder } = unpack(release);
    process.env.MINNOW_CACHE = folder;
    assert.deepEqual(await sessions.read("trip 🐟"), notes.messages);
    await sessions.rename("trip 🐟", "journey");
    const model = await load(tinyFile({ seed: "plain" }), { threads: 1 });
    const options = { temperature: 0, toolChoice: { name: "clock" }, replaceFrom: 3 };
    const { usage } = await model
      .session({ persist: "journey" })
      .generate("Encore", options)
      .finally(model.dispose);
    const messages = await sessions.read("journey");
    assert.deepEqual(messages.slice(0, 4), [
      ...notes.messages.slice(0, 3),
      { role: "user", content: "Encore" },
    ]);
    assert.deepEqual([messages[4].toolCalls[0].name, usage.cachedTokens > 200], ["clock", true]);
  });
}

for (const release of RELEASES_WITH_PICTURES) {
  test(`${release}'s sessions keep their pictures, and resume with their KV caches`, async () => {
    const folder = scratchFolder();
    cpSync(join(here, release, "pictures"), folder, { recursive: true });
    const files = visionFiles();
    process.env.MINNOW_CACHE = folder;
    const messages = await sessions.read("photos");
    const [{ image }, { text }] = messages[0].content;
    assert.deepEqual(
      [messages.length, text, image.type, Buffer.from(await image.arrayBuffer())],
      [2, "What is this?", "image/png", PICTURE],
    );
    const model = await load(files.model, { projector: files.projector, threads: 1 });
    const resumed = await model.session({ persist: "photos" }).generate("More", GREEDY).finally(model.dispose);

    const chat = join(folder, "chat.json");
    const read = () => JSON.parse(readFileSync(chat, "utf8")).messages;
    const before = read();
    const flags = ["--projector", files.projector, "--session", chat, "--max-tokens", 2];
    const byCommand = await minnowJson("run", files.model, "More", ...flags);
    assert.deepEqual(read().slice(0, -2), before);
    // The history's 27 tokens fill one page, which has the picture's.
    assert.deepEqual([resumed.usage.cachedTokens, byCommand.usage.cachedTokens], [16, 16]);
  });
}

for (const release of RELEASES) {
  test(`${release}'s models open with no server, and their secrets are erased`, async (t) => {
    const { page, tokensAt } = await openStored(t, release);
    const listed = await page.evaluate(() => store.list());
    assert.deepEqual([listed.length, listed.every(({ isComplete }) => isComplete)], [6, true]);
    assert.doesNotMatch(JSON.stringify(listed), /hunter2/);
    for (const [source, seed] of Object.entries(SOURCES))
      assert.deepEqual(await tokensAt(source), await tokensOf(seed), source);
    assert.equal(await tokensAt(`${SITE}/get?token=b`), "http");
    const entries = await page.evaluate(async () =>
      Promise.all(
        (await storedModels()).map(async (folder) =>
          (await (await folder.getFileHandle("entry.json")).getFile()).text(),
        ),
      ),
    );
    assert.doesNotMatch(entries.join(), /hunter2/);
  });

  test(`a model that ${release} stored without its token serves the URL that it came from, and no other`, async (t) => {
    const { site, tokensAt } = await openStored(t, release);
    site.answer = (url) => ({ body: tinyGguf({ seed: url.at(-1) }), tag: url.endsWith("a") ? '"1"' : '"2"' });
    assert.deepEqual(await tokensAt(`${SITE}/get?token=b`), await tokensOf("b"));
    site.requests.length = 0;
    for (let visit = 0; visit < 2; visit++)
      assert.deepEqual(await tokensAt(`${SITE}/get?token=a`), await tokensOf("a"));
    assert.deepEqual(site.requests, ["HEAD"]);
  });

  test(`${release}'s session resumes, with its KV cache`, async (t) => {
    const { page, notes, folder } = await openStored(t, release);
    const source = `${SITE}/plain.gguf`;
    assert.deepEqual(
      await page.evaluate(continueSession, ["/dist/index.js", source, GREEDY]),
      continued(notes),
    );
    process.env.MINNOW_CACHE = folder;
    assert.deepEqual(await continueSession(["minnow-llm", source, GREEDY]), continued(notes));
  });

  test(`${release}'s channel loads, checks its manifest and rolls back`, async (t) => {
    const { page, site, notes, folder } = await openStored(t, release);
    site.answer = (url) =>
      url.endsWith("manifest.json") && { body: readFileSync(join(folder, "manifest.json")) };
    const found = await page.evaluate(
      async ([options, GREEDY]) => {
        const channel = (await import("/dist/updates.js")).openChannel(options);
        const ask = async () => (await (await channel.load({ threads: 1 })).generate("Hi", GREEDY)).tokens;
        return [await ask(), await channel.check(), (await channel.rollBack()).current, await ask()];
      },
      [{ url: `${SITE}/site/manifest.json`, name: "helper", publicKey: notes.publicKey }, GREEDY],
    );
    assert.deepEqual(found, [
      await tokensOf("2"),
      { current: "2", previous: "1", revoked: [] },
      "1",
      await tokensOf("1"),
    ]);
  });

  test(`${release}'s playground settings are shown`, async (t) => {
    const { page, origin, folder } = await openStored(t, release);
    await page.evaluate(
      (items) => void Object.assign(localStorage, JSON.parse(items)),
      readFileSync(join(folder, "local-storage.json"), "utf8"),
    );
    await page.goto(`${origin}/#settings`);
    await page.waitForFunction(() => document.querySelector("[name=temperature]").value === "0.25");
    assert.equal(await page.inputValue("[name=system]"), "Be brief.");
  });

  const run = async (source, env) => {
    const args = ["run", source, "Hi", "--temperature", 0, "--max-tokens", 6, "--json"];
    const { status, stdout, stderr } = await start(testFiles.command, args, "", env);
    assert.equal(status, 0, stderr);
    return JSON.parse(stdout).tokens;
  };

  test(`${release}'s downloads open with the command, with no network`, async (t) => {
    const proxy = createServer().on("connect", (_, socket) => socket.end("HTTP/1.1 503 Offline\r\n\r\n"));
    const env = {
      MINNOW_CACHE: join(unpack(release).folder, "cache"),
      ALL_PROXY: await listen(t, proxy),
      NO_PROXY: "",
    };
    for (const [source, seed] of Object.entries(SOURCES))
      assert.deepEqual(await run(source, env), await run(tinyFile({ seed })));
  });

  test(`a file that ${release} had from an earlier commit is not downloaded again`, async (t) => {
    const hub = await startHub(t, { "tiny.gguf": tinyGguf({ seed: "hub" }) });
    await run("hf:owner/repo", {
      MINNOW_CACHE: join(unpack(release).folder, "cache"),
      HF_ENDPOINT: hub.origin,
    });
    assert.deepEqual(hub.downloads, []);
  });

  test(`${release}'s session and checkpoint resume with the command`, async () => {
    const { folder } = unpack(release);
    const model = tinyFile({ seed: "plain" });
    const at = (name) => join(folder, name);
    const read = () => JSON.parse(readFileSync(at("chat.json"), "utf8")).messages;
    const before = read();
    const { usage } = await minnowJson(
      "run",
      model,
      "Encore",
      "--session",
      at("chat.json"),
      "--max-tokens",
      2,
    );
    assert.deepEqual([read().slice(0, -2), before.length, usage.cachedTokens >= 64], [before, 5, true]);

    writeFileSync(at("data.txt"), TRAINING_TEXT);
    const trained = await minnowJson(
      "finetune",
      model,
      "-o",
      at("adapter.gguf"),
      "--data",
      at("data.txt"),
      ...TRAINING,
    );
    assert.ok(trained.resumedAt > 0 && trained.steps === 400, JSON.stringify(trained));
  });
}
