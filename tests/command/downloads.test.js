// The command's downloads, from servers that fail.

import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readFileSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { serve } from "../../scripts/lib/server.js";
import { host, MIB, model, revised, sha256 } from "../browser/host.js";
import { tinyFile, tinyGguf } from "../gguf.js";
import { startHub } from "../hub.js";
import { eventually } from "../programs.js";
import { scratchFolder, testFiles } from "../support.js";
import { start } from "./support.js";

/** Helpers to run the command with a download cache of its own. */
function withCache(env) {
  const cache = scratchFolder();
  const folder = join(cache, "downloads-v1");
  const minnow = (...args) => start(testFiles.command, args, "", { MINNOW_CACHE: cache, ...env });
  const large = () =>
    readdirSync(folder)
      .map((name) => join(folder, name))
      .filter((path) => statSync(path).size > 10_000);
  return {
    minnow,
    folder,
    large,
    digests: () => large().map((path) => sha256(readFileSync(path))),
    /** "ok", or the error. */
    outcome: (...args) =>
      minnow("inspect", ...args).then(({ status, stderr }) =>
        status === 0 ? "ok" : stderr.trim().split("\n").at(-1),
      ),
  };
}

async function hosted(t, ...rules) {
  const { intercept, starts } = host(...rules);
  const server = await serve({ intercept });
  t.after(server.close);
  return { url: `${server.origin}/host/model.gguf`, starts, ...withCache() };
}

const zeroed = (bytes, at = 2 * MIB) => Buffer.from(bytes).fill(0, at, Math.min(at + 100_000, bytes.length));

test("a download resumes after dropped connections and errors, and is then cached", async (t) => {
  const { url, starts, outcome, digests } = await hosted(t, (number, _, response) =>
    number === 1 ? !!response.writeHead(503).end() : number < 3 && { cutAt: (number + 2.5) * MIB },
  );
  assert.deepEqual([await outcome(url), await outcome(url)], ["ok", "ok"]);
  assert.deepEqual([starts, digests()], [[0, 2.5 * MIB, 2.5 * MIB, 4.5 * MIB], [sha256(model)]]);
  assert.match(await outcome(url.replace("/host/", "/missing/")), /404.*\[http]/);
});

for (const [change, file, ignoresRange] of [
  ["nothing", model],
  ["the file", revised],
  ["its ranges", model, true],
]) {
  test(`the next run resumes a killed download, when the server has changed ${change}`, async (t) => {
    const { url, starts, minnow, outcome, digests, large } = await hosted(t, (number) =>
      number === 0 ? { stopAt: 9 * MIB } : { file, ignoresRange },
    );
    const first = minnow("inspect", url);
    await eventually(
      () => starts.length > 0 && large().some((path) => statSync(path).size === 9 * MIB),
      () => "nothing came",
    );
    first.child.kill("SIGKILL");
    await first;
    assert.equal(await outcome(url), "ok");
    assert.deepEqual(
      [starts.slice(1), digests()],
      [file === model ? [8 * MIB] : [8 * MIB, 0], [sha256(file)]],
    );
  });
}

test("runs at once share one download, and stale parts are cleared", async (t) => {
  const { url, starts, outcome, folder } = await hosted(t);
  mkdirSync(folder);
  for (const [name, days] of [
    [".minnow-old.part", 8],
    ["abc.part", 8],
    ["abc.part.sums", 8],
    ["recent.part", 1],
  ]) {
    writeFileSync(join(folder, name), "");
    utimesSync(join(folder, name), ...Array(2).fill(Date.now() / 1000 - days * 86_400));
  }
  assert.deepEqual(await Promise.all([url, url, url].map((source) => outcome(source))), ["ok", "ok", "ok"]);
  assert.deepEqual(
    [starts, readdirSync(folder).filter((name) => name.includes(".part"))],
    [[0], ["recent.part"]],
  );
});

test("--sha256 refuses a damaged file, and a stored file that is damaged is repaired", async (t) => {
  let file = zeroed(model);
  const { url, starts, outcome, digests, large } = await hosted(t, () => ({ file }));
  assert.match(await outcome(url, "--sha256", sha256(model)), /damaged.*\[integrity]/);
  assert.deepEqual(digests(), []);
  file = model;
  assert.equal(await outcome(url, "--sha256", sha256(model).toUpperCase()), "ok");
  assert.match(await outcome(url, "--sha256", sha256(revised)), /\[integrity]/);
  writeFileSync(large()[0], zeroed(model, 20 * MIB));
  assert.equal(await outcome(url, "--sha256", sha256(model)), "ok");
  assert.deepEqual([starts.at(-1), digests()], [20 * MIB, [sha256(model)]]);
  writeFileSync(large()[0], zeroed(model));
  assert.deepEqual([await outcome(url), digests()], ["ok", [sha256(model)]]);

  const local = tinyFile();
  assert.equal(await outcome(local, "--sha256", sha256(tinyGguf())), "ok");
  assert.match(await outcome(local, "--sha256", sha256(model)), /\[integrity]/);
  assert.match(await outcome(local, "--sha256", `${sha256(model)},${sha256(model)}`), /2 digest.*1 file/);
});

test("no secret in a URL is printed or stored, and a re-signed URL is not downloaded again", async (t) => {
  const bodies = {
    good: tinyGguf(),
    page: Buffer.from("<html>"),
    broken: tinyGguf({ edit: (all) => all.delete("blk.0.ffn_up.weight") }),
  };
  const { url, starts, minnow, folder } = await hosted(t, (_, request, response) => {
    const body = bodies[/(\w+)\?/.exec(request.url)[1]];
    return !!response.writeHead(body ? 200 : 403).end(body);
  });
  const at = (name, query = "access_token=hunter2") =>
    `${url.replace("//", "//me:hunter2@")}/${name}?${query}`;
  const [suite, report] = ["suite.jsonl", "report.html"].map((name) => join(scratchFolder(), name));
  writeFileSync(suite, '{"prompt":"Hi","contains":"a","options":{"maxTokens":1}}');
  const runs = [
    ...["page", "broken", "forbidden"].map((name) => ["run", at(name), "Hi"]),
    ["run", at("good"), "Hi", "--adapter", at("good")],
    ["convert", at("good"), "-o", join(scratchFolder(), "out.gguf")],
    ["eval", at("good"), "--suite", suite, "--compare", at("good"), "--report", report, "--json"],
  ];
  let printed = "";
  for (const args of runs) {
    const { status, stdout, stderr } = await minnow(...args);
    assert.equal(status, args[0] === "eval" ? 0 : 1, stderr);
    printed += stdout + stderr;
  }
  const stored = readdirSync(folder).map((name) => readFileSync(join(folder, name), "latin1"));
  assert.doesNotMatch([printed, readFileSync(report, "utf8"), ...stored].join(), /hunter2/);
  assert.match(printed, /model\.gguf\/forbidden answered 403/);

  starts.length = 0;
  for (const signature of "ab")
    await minnow("inspect", at("good", `Expires=1&Key-Pair-Id=k&Signature=${signature}`));
  assert.equal(starts.length, 1);
});

test("the hub's digest is checked, and only a changed model is fetched again", async (t) => {
  const hub = await startHub(t, { "README.md": "One", "tiny.gguf": tinyGguf() });
  const { outcome, digests } = withCache({ HF_ENDPOINT: `${hub.origin}/` });
  hub.alter = (bytes) => zeroed(bytes, 20_000);
  assert.match(await outcome("hf:owner/repo"), /\[integrity]/);
  assert.deepEqual(digests(), []);
  hub.alter = (bytes) => bytes;
  assert.equal(await outcome("hf:owner/repo"), "ok");
  hub.files["README.md"] = "Two";
  assert.deepEqual([await outcome("hf:owner/repo"), hub.downloads.length], ["ok", 2]);
  hub.files["tiny.gguf"] = tinyGguf({ seed: "new" });
  assert.deepEqual([await outcome("hf:owner/repo"), hub.downloads.length], ["ok", 3]);
});

test("a checkpoint's small files are checked by their git ids", async (t) => {
  const hub = await startHub(t, { "config.json": '{"model_type":"unheard-of"}' });
  const { minnow } = withCache({ HF_ENDPOINT: hub.origin });
  const convert = async () =>
    (await minnow("convert", "hf:owner/repo", "-o", join(scratchFolder(), "out.gguf"))).stderr;
  hub.alter = (bytes) => bytes.reverse();
  assert.match(await convert(), /config\.json.*\[integrity]/);
  hub.alter = (bytes) => bytes;
  assert.match(await convert(), /unheard-of/);
});

test("a stored model opens while the hub fails, even if it has a newer one", async (t) => {
  const hub = await startHub(t, { "tiny.gguf": tinyGguf() });
  const { outcome } = withCache({ HF_ENDPOINT: hub.origin });
  hub.status = 429;
  assert.match(await outcome("hf:owner/repo"), /429.*\[http]/);
  for (hub.status of [undefined, 429, 500, 503]) assert.equal(await outcome("hf:owner/repo"), "ok");
  Object.assign(hub, {
    status: undefined,
    fileStatus: 503,
    files: { "tiny.gguf": tinyGguf({ seed: "new" }) },
  });
  assert.deepEqual([await outcome("hf:owner/repo"), hub.downloads.length], ["ok", 1]);
});

const home = scratchFolder();
writeFileSync(join(home, "token"), "from-login\n");
const LOAD = 'import { load } from "minnow-llm"; await (await load("hf:owner/repo")).dispose();';

for (const [client, program, args] of [
  ["the command", testFiles.command, ["inspect", "hf:owner/repo"]],
  ["Node", process.execPath, ["--input-type=module", "--eval", LOAD]],
]) {
  test(`${client} sends the token through the hub's redirects, and to no other origin`, async (t) => {
    const hub = await startHub(t, { "tiny.gguf": tinyGguf() });
    const run = (env) =>
      start(program, args, "", {
        MINNOW_CACHE: scratchFolder(),
        HF_ENDPOINT: hub.origin,
        HF_TOKEN: "",
        HF_HOME: home,
        ...env,
      });
    for (const [token, env] of [["from-login"], ["own", { HF_TOKEN: "own" }]]) {
      hub.token = token;
      const { status, stderr } = await run(env);
      assert.equal(status, 0, stderr);
    }
    assert.match((await run()).stderr, /answered 401/);
    assert.deepEqual([hub.downloads.length, hub.tokensElsewhere], [2, []]);
  });
}
