// minnow-llm/updates, on manifests that the command signs and the browser's own Ed25519 checks.

import assert from "node:assert/strict";
import { createPrivateKey, sign } from "node:crypto";
import { copyFileSync, existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { targetRelease } from "../../dist/updates/rollout.js";
import { minnowJson } from "../command/support.js";
import { tinyGguf } from "../gguf.js";
import { scratchFolder } from "../support.js";
import { convertTiny, convertTinyAdapter, tiny } from "../tiny.js";
import { openPage } from "./support.js";

/** Each version has weights of another architecture, so that a loaded model shows whose they are. */
const FILES = { 1: "llama-3.2", 2: "qwen2", 3: "qwen3" };
const release = (version, more) => ({ version: `${version}`, model: `${version}.gguf`, ...more });

async function openSite(t, options) {
  const folder = scratchFolder();
  const at = (name) => join(folder, name);
  for (const [version, name] of Object.entries(FILES))
    copyFileSync(convertTiny(tiny.models[name]), at(`${version}.gguf`));
  const site = { at, isDown: false, authorised: [], keys: [] };
  for (const name of ["key.pem", "other.pem"])
    site.keys.push((await minnowJson("keygen", "-o", at(name))).publicKey);

  const opened = await openPage(t, {
    ...options,
    intercept(request, response) {
      if (!request.url.startsWith("/site/")) return false;
      const file = at(decodeURIComponent(request.url.slice(6)));
      site.authorised.push(request.headers.authorization === "yes");
      if (site.isDown || !existsSync(file)) response.writeHead(404).end();
      else response.end(readFileSync(file));
      return true;
    },
  });
  site.connect = (tab = opened.page, publicKey = site.keys[0]) =>
    tab.evaluate(async (publicKey) => {
      const { openChannel } = await import("/dist/updates.js");
      globalThis.channel = openChannel({
        url: "/site/manifest.json",
        name: "helper",
        publicKey,
        headers: { Authorization: "yes" },
      });
      globalThis.running = async (options) => {
        const model = await channel.load({ threads: 1, ...options });
        await model.dispose();
        return `${model.info.version} ${model.info.architecture}`;
      };
    }, publicKey);
  site.publish = async (releases, more, flags = ["--key", at("key.pem")]) => {
    writeFileSync(at("releases.json"), JSON.stringify({ name: "helper", releases, ...more }));
    await minnowJson("sign", at("releases.json"), ...flags);
    return readFileSync(at("manifest.json"), "utf8");
  };
  site.downloads = () => opened.requests.filter((request) => /^GET .*\.gguf/.test(request)).length;
  await site.connect();
  return { ...opened, site };
}

const running = (page) => page.evaluate(() => running());
const storedCount = (page) => page.evaluate(async () => (await store.list()).length);
const call = (page, method, ...args) =>
  page.evaluate(
    ([method, args]) => channel[method](...args).catch((error) => `${error.code}: ${error.message}`),
    [method, args],
  );

test("an update installs beside the running version, and survives a reload with no network", async (t) => {
  const { page, open, site } = await openSite(t);
  await site.publish([release(1)]);
  const tokens = () =>
    page.evaluate(async () => {
      globalThis.first ??= await channel.load({ threads: 1 });
      return (await first.generate({ tokens: [1, 2, 3] }, { ...GREEDY, ignoreEos: true })).tokens;
    });
  const before = await tokens();

  const { shards } = await minnowJson(
    "split",
    site.at("2.gguf"),
    "--max-bytes",
    "200K",
    "-o",
    site.at("a #2"),
  );
  assert.ok(shards.length > 1);
  await site.publish([release(2, { model: shards[0].path.split(/[\\/]/).pop() }), release(1)]);
  const downloadBytes = shards.reduce((sum, { bytes }) => sum + bytes, 0);
  assert.deepEqual(await call(page, "check"), {
    current: "1",
    available: { version: "2", downloadBytes },
    revoked: [],
  });
  assert.equal(await running(page), "1 llama");

  const other = await open(await page.context().newPage());
  t.after(() => other.close());
  await site.connect(other);
  const installed = await Promise.all([page, other].map((tab) => call(tab, "install")));
  assert.deepEqual(installed, Array(2).fill({ current: "2", previous: "1", revoked: [] }));
  assert.deepEqual([site.downloads(), await tokens()], [1 + shards.length, before]);
  assert.ok(site.authorised.every(Boolean));

  site.isDown = true;
  await site.connect(await open());
  assert.match(await call(page, "check"), /^http/);
  assert.equal(await running(page), "2 qwen2");
  assert.deepEqual((await call(page, "rollBack")).current, "1");
  assert.equal(await running(page), "1 llama");
  assert.match(await call(page, "rollBack"), /^invalid-argument/);

  site.isDown = false;
  assert.deepEqual(
    [await call(page, "install"), await storedCount(page)],
    [{ current: "1", revoked: [] }, 1],
  );
});

test("a manifest pins the template and the adapters, and the same weights are not fetched again", async (t) => {
  const { page, site } = await openSite(t);
  copyFileSync(convertTinyAdapter("llama-3.2"), site.at("lora.gguf"));
  writeFileSync(site.at("template.jinja"), "{{ raise_exception('the signed template') }}");
  await site.publish([release(1)]);
  await call(page, "install");
  await site.publish([
    release("1b", { model: "1.gguf", chatTemplate: "template.jinja", adapters: { tone: "lora.gguf" } }),
  ]);
  await call(page, "install");
  site.isDown = true;
  const found = await page.evaluate(async () => {
    const model = await channel.load({ threads: 1 });
    const first = async (adapter) =>
      (await model.generate({ tokens: [1, 2] }, { ...GREEDY, ignoreEos: true, logprobs: 0, adapter }))
        .logprobs[0].logprob;
    return [
      (await first("tone")) !== (await first()),
      await failure(model.generate("a")),
      await failure(running({ chatTemplate: "" })),
    ];
  });
  assert.match(found.join("|"), /^true\|template.*the signed template.*\|invalid-argument/s);
  assert.equal(site.downloads(), 2);
});

test("a tampered, foreign, expired or replayed manifest is refused, and the current version keeps working", async (t) => {
  const { page, open, site } = await openSite(t);
  const old = await site.publish([release(3)]);
  await site.publish([release(1)]);
  await call(page, "install");
  const seen = JSON.parse(JSON.parse(readFileSync(site.at("manifest.json"), "utf8")).payload).sequence;
  const good = await site.publish([release(2)]);
  const resigned = (changes) => {
    const payload = JSON.stringify({ ...JSON.parse(JSON.parse(good).payload), ...changes });
    const signature = sign(
      null,
      Buffer.from(`minnow-manifest-v1\n${payload}`),
      createPrivateKey(readFileSync(site.at("key.pem"))),
    );
    return JSON.stringify({
      version: 1,
      payload,
      signatures: [{ key: site.keys[0], signature: signature.toString("hex") }],
    });
  };
  const foreign = await site.publish([release(2)], {}, ["--key", site.at("other.pem")]);
  const cases = [
    [good.replace("2.gguf", "3.gguf"), /changed after signing/],
    [JSON.stringify({ ...JSON.parse(good), signatures: [null] }), /changed after signing/],
    [foreign, /another key/],
    [foreign.replace(site.keys[1], site.keys[0]), /another key/],
    [old, /sequence/],
    [resigned({ sequence: seen }), /sequence/],
    [resigned({ name: "another" }), /for "another"/],
    [resigned({ expiresAt: Date.now() - 1000 }), /expired/],
    [resigned({ releases: [{ version: "9" }] }), /malformed/],
    [good.replace('"version": 1', '"version": 2'), /newer format/],
    ["<!doctype html>", /something else/],
    ["null", /something else/],
  ];
  await site.connect(await open());
  for (const [text, why] of cases) {
    writeFileSync(site.at("manifest.json"), text);
    assert.match(await call(page, "install"), new RegExp(`^signature.*${why.source}`));
  }
  assert.deepEqual([await running(page), site.downloads()], ["1 llama", 1]);

  // A stolen key has signed the highest sequence. The app drops that key, and the next one starts afresh.
  writeFileSync(site.at("manifest.json"), resigned({ sequence: Number.MAX_SAFE_INTEGER }));
  assert.equal((await call(page, "check")).available.version, "2");
  writeFileSync(site.at("manifest.json"), foreign);
  await site.connect(page, site.keys);
  assert.match(await call(page, "install"), /^signature.*sequence/);
  await site.connect(page, site.keys[1]);
  assert.equal((await call(page, "install")).current, "2");
});

test("a tampered or missing file installs nothing, and the current version keeps working", async (t) => {
  const { page, site } = await openSite(t);
  await site.publish([release(1)]);
  await call(page, "install");
  await site.publish([release(2)]);
  const good = readFileSync(site.at("2.gguf"));
  const flipped = Buffer.from(good);
  flipped[good.length - 100] ^= 1;
  for (const [bytes, code] of [
    [flipped, /^integrity.*SHA-256/],
    [Buffer.concat([good, Buffer.alloc(9)]), /^integrity.*longer/],
    [good.subarray(0, -999), /^corrupt-model/],
    [undefined, /^http/],
  ]) {
    if (bytes) writeFileSync(site.at("2.gguf"), bytes);
    else rmSync(site.at("2.gguf"));
    assert.match(await call(page, "install"), code);
    assert.deepEqual([await running(page), await storedCount(page)], ["1 llama", 1]);
  }
  writeFileSync(site.at("2.gguf"), good);
  await call(page, "install");

  // The browser has evicted the new version, and the server is gone.
  site.isDown = true;
  const info = await page.evaluate(async (bytes) => {
    await store.remove((await store.list()).find((model) => model.bytes === bytes).id);
    return (await channel.load({ threads: 1 })).info;
  }, good.length);
  assert.match(`${info.version} ${info.fallbackReason}`, /^1 Version 2 did not load.*404/);
});

test("staged roll-outs, rollbacks and revocations apply, and only a revocation overrides a pin", async (t) => {
  const { page, site } = await openSite(t);
  const after = async (releases, more) => {
    await site.publish(releases, more);
    const { current, previous = "-", pinned = "-" } = await call(page, "install");
    return `${current} ${previous} ${pinned} ${await storedCount(page)}`;
  };
  assert.equal(await after([release(2, { rollout: 0 }), release(1)]), "1 - - 1");
  assert.equal(await after([release(2), release(1)]), "2 1 - 2");
  assert.equal(await after([release(1)]), "1 2 - 2");
  assert.equal(site.downloads(), 2);
  assert.equal(await after([release(3), release(2)]), "3 1 - 2");
  assert.match(await call(page, "pin", "9"), /^invalid-argument/);
  await call(page, "pin", "2");
  assert.equal(await after([release(1)]), "2 3 2 2");
  assert.equal((await call(page, "unpin")).available.version, "1");
  await call(page, "pin", "2");

  await site.publish([release(3)], { revoked: ["2"] });
  assert.deepEqual(await call(page, "check"), { current: "3", revoked: ["2"] });
  assert.deepEqual([await running(page), await storedCount(page)], ["3 qwen3", 1]);
  assert.match(await call(page, "pin", "2"), /^invalid-argument.*revoked/);
  await site.publish([], { revoked: ["2", "3"] });
  await call(page, "check");
  assert.match(await page.evaluate(() => failure(running())), /^signature.*no version/);
});

test("updates that fail to load never evict the version that works", async (t) => {
  const { page, site } = await openSite(t);
  // Only the first fits the memory.
  const { memoryBytes } = await page.evaluate(() => inspect("/site/1.gguf"));
  for (const version of [2, 3])
    writeFileSync(site.at(`${version}.gguf`), tinyGguf({ hidden: 4096 * version }));
  for (const version of [1, 2, 3]) {
    await site.publish([release(version)]);
    assert.equal((await call(page, "install")).current, `${version}`);
    assert.equal(await page.evaluate((memoryLimit) => running({ memoryLimit }), memoryBytes), "1 llama");
  }
});

test("either copy of the state is enough, and with no storage a channel still loads", async (t) => {
  const { page, site } = await openSite(t);
  await site.publish([release(1)]);
  await call(page, "install");
  await page.evaluate(async () => {
    const minnow = await (await navigator.storage.getDirectory()).getDirectoryHandle("minnow");
    const [folder] = await Array.fromAsync((await minnow.getDirectoryHandle("updates-v1")).values());
    await (await (await folder.getFileHandle("state.json")).createWritable()).close();
  });
  assert.equal((await call(page, "status")).current, "1");

  await page.evaluate(() => {
    navigator.storage.getDirectory = () => Promise.reject(new DOMException("private", "SecurityError"));
  });
  await site.connect();
  assert.deepEqual(await call(page, "status"), { revoked: [] });
  assert.equal(await page.evaluate(() => running({ cache: false })), "1 llama");
});

test("a roll-out reaches its share of devices, and none leaves it as it grows", async () => {
  const reached = async (version, rollout) => {
    const manifest = { revoked: [], releases: [{ version, rollout }] };
    const choices = Array.from({ length: 2000 }, (_, seed) =>
      targetRelease({ seed: `${seed}`, skipped: [], manifest }),
    );
    return (await Promise.all(choices)).flatMap((choice, seed) => (choice ? [seed] : []));
  };
  const few = await reached("2", 10);
  const half = await reached("2", 50);
  const next = await reached("3", 10);
  assert.ok(
    Math.abs(few.length - 200) < 45 && Math.abs(half.length - 1000) < 75,
    `${few.length}, ${half.length}`,
  );
  assert.ok(few.every((seed) => half.includes(seed)));
  assert.ok(few.filter((seed) => next.includes(seed)).length < 45);
});
