// Stores one of everything with a release, for `stored.test.js` to open with every later one.
//
// In a checkout of the release that `npm test` has built, with `openssl` on the PATH:
//
//     node tests/stored/record.js COMMIT
//
// The tiny models are left out, and `notes.json` says where they go.

import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { createServer as createSecureServer } from "node:https";
import { dirname, join } from "node:path";
import { launchChromium } from "../../scripts/lib/browser.js";
import { serve } from "../../scripts/lib/server.js";
import { minnowJson, start } from "../command/support.js";
import { tinyFile, tinyGguf } from "../gguf.js";
import { eventually } from "../programs.js";
import { scratchFolder, testFiles } from "../support.js";
import { filesIn, GREEDY, here, SITE, SOURCES, TRAINING, TRAINING_TEXT } from "./fixtures.js";

const target = join(here, process.argv[2]);
const site = scratchFolder();
const notes = { models: {} };
const SEEDS = [...Object.values(SOURCES), "1", "2"];

function save(name, bytes) {
  mkdirSync(dirname(join(target, name)), { recursive: true });
  writeFileSync(join(target, name), bytes);
}

/** What the site and the hub answer. */
function contentOf(url) {
  const { pathname } = new URL(url);
  if (pathname.startsWith("/site/")) return readFileSync(join(site, pathname.slice("/site/".length)));
  if (!pathname.startsWith("/api/")) return tinyGguf({ seed: SOURCES[url] ?? "hub" });
  const model = tinyGguf({ seed: "hub" });
  const lfs = { sha256: createHash("sha256").update(model).digest("hex"), size: model.length };
  return JSON.stringify({
    sha: "c0ffee",
    siblings: [{ rfilename: "tiny.gguf", ...(url.endsWith("blobs=true") && { lfs }) }],
  });
}

async function publish(version) {
  writeFileSync(join(site, `${version}.gguf`), tinyGguf({ seed: version }));
  const releases = [{ version, model: `${version}.gguf` }];
  writeFileSync(join(site, "releases.json"), JSON.stringify({ name: "helper", releases }));
  await minnowJson("sign", join(site, "releases.json"), "--key", join(site, "key.pem"));
}

/** Runs in the page. */
async function readStorage(folder, path = "") {
  const files = [];
  for await (const [name, handle] of (folder ?? (await navigator.storage.getDirectory())).entries()) {
    if (handle.kind === "directory") files.push(...(await readStorage(handle, `${path}${name}/`)));
    else files.push([path + name, new Uint8Array(await (await handle.getFile()).arrayBuffer()).toBase64()]);
  }
  return files;
}

async function recordPackage() {
  const server = await serve({});
  const browser = await launchChromium(scratchFolder());
  const page = await browser.newPage();
  await page.route(/^https:/, (route) => {
    const headers = {
      "Access-Control-Allow-Origin": "*",
      "Access-Control-Expose-Headers": "ETag",
      ETag: '"1"',
    };
    return route.fulfill({ headers, body: contentOf(route.request().url()) });
  });
  await page.goto(`${server.origin}/#settings`);
  await page.fill("[name=temperature]", "0.25");
  await page.fill("[name=system]", "Be brief.");
  await page.locator("[name=system]").blur();
  save("local-storage.json", await page.evaluate(() => JSON.stringify(localStorage)));

  await page.goto(`${server.origin}/icon.svg`);
  const converse = async ([sources, GREEDY]) => {
    const { load } = await import("/dist/index.js");
    const models = await Promise.all(sources.map((source) => load(source, { backend: "cpu" })));
    const session = models[0].session({
      system: "Be brief.",
      tools: [{ name: "clock" }],
      persist: "trip 🐟",
    });
    for (const text of ["Où est la gare ?", "Merci"])
      await session.generate(text, { ...GREEDY, toolChoice: "none" });
    return session.messages;
  };
  notes.messages = await page.evaluate(converse, [Object.keys(SOURCES), GREEDY]);

  notes.publicKey = (await minnowJson("keygen", "-o", join(site, "key.pem"))).publicKey;
  for (const version of ["1", "2"]) {
    await publish(version);
    const install = async (options) => (await import("/dist/updates.js")).openChannel(options).install();
    await page.evaluate(install, {
      url: `${SITE}/site/manifest.json`,
      name: "helper",
      publicKey: notes.publicKey,
    });
  }
  save("manifest.json", readFileSync(join(site, "manifest.json")));
  for (const [name, base64] of await page.evaluate(readStorage))
    save(join("store", name), Buffer.from(base64, "base64"));
  await browser.close();
  server.close();
}

/** A proxy on loopback that answers for both hosts itself, under a certificate that only the command is told to trust. */
async function startProxy() {
  const [key, cert] = ["key", "cert"].map((name) => join(scratchFolder(), `${name}.pem`));
  const extensions = ["subjectAltName=DNS:huggingface.co,DNS:models.example", "basicConstraints=CA:FALSE"];
  const request = [
    "req",
    "-x509",
    "-newkey",
    "rsa:2048",
    "-nodes",
    "-subj",
    "/CN=test",
    "-keyout",
    key,
    "-out",
    cert,
  ];
  execFileSync("openssl", [...request, ...extensions.flatMap((text) => ["-addext", text])], {
    stdio: "pipe",
  });
  const hosts = createSecureServer(
    { key: readFileSync(key), cert: readFileSync(cert) },
    ({ headers, url }, response) => response.end(contentOf(`https://${headers.host}${url}`)),
  );
  const proxy = createServer().listen(0, "127.0.0.1").unref();
  proxy.on("connect", (_, socket) =>
    socket.write("HTTP/1.1 200 OK\r\n\r\n", () => hosts.emit("connection", socket)),
  );
  await once(proxy, "listening");
  return { ALL_PROXY: `http://127.0.0.1:${proxy.address().port}`, SSL_CERT_FILE: cert, SSL_CERT_DIR: "" };
}

async function recordCommand() {
  const env = { ...(await startProxy()), MINNOW_CACHE: join(target, "cache") };
  for (const source of Object.keys(SOURCES)) {
    const { status, stderr } = await start(testFiles.command, ["inspect", source], "", env);
    if (status !== 0) throw new Error(stderr);
  }
  const model = tinyFile({ seed: "plain" });
  const flags = [
    "--session",
    join(target, "chat.json"),
    "--system",
    "Be brief.",
    "--temperature",
    0,
    "--max-tokens",
    6,
  ];
  for (const text of ["Où est la gare ?", "Merci"]) await minnowJson("run", model, text, ...flags);

  const [data, adapter] = ["data.txt", "adapter.gguf"].map((name) => join(site, name));
  writeFileSync(data, TRAINING_TEXT);
  const training = start(testFiles.command, [
    "finetune",
    model,
    "-o",
    adapter,
    "--data",
    data,
    ...TRAINING,
    "--save-every",
    0,
  ]);
  await eventually(
    () => existsSync(`${adapter}.checkpoint`) && training.child.kill("SIGKILL"),
    () => "no checkpoint came",
  );
  await training;
  save("adapter.gguf.checkpoint", readFileSync(`${adapter}.checkpoint`));
}

rmSync(target, { recursive: true, force: true });
await recordPackage();
await recordCommand();
await import("./record-pictures.js");
for (const name of filesIn(target)) {
  const seed = SEEDS.find((seed) => tinyGguf({ seed }).equals(readFileSync(join(target, name))));
  if (seed === undefined) continue;
  notes.models[name] = seed;
  rmSync(join(target, name));
}
save("notes.json", `${JSON.stringify(notes, null, 2)}\n`);
