// The unbundled package, however it is served, and in other browsers.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { serve } from "../../scripts/lib/server.js";
import { attempt, root } from "../../scripts/lib/shell.js";
import { tinyGguf } from "../gguf.js";
import { needs, scratchFolder } from "../support.js";
import { folders, modelUrl, openPage } from "./support.js";

const ANSWER = "The capital of France is Paris.";

/** Runs in the page, and posts what happened. */
async function chat(entry, source) {
  const attempt = async () => {
    const { load, store } = await import(entry);
    const model = await load(source, { threads: 2 });
    const pieces = [];
    for await (const piece of model.stream("What is the capital of France?", {
      temperature: 0,
      maxTokens: 7,
    }))
      pieces.push(piece);
    const { json } = await model.generate("Is Paris in France?", { schema: { const: true }, maxTokens: 9 });
    await model.dispose();
    return {
      text: pieces.join(""),
      json,
      threads: model.info.threads,
      simd: model.info.simd,
      stored: (await store.list()).length,
    };
  };
  await fetch("/result", {
    method: "POST",
    body: JSON.stringify(await attempt().catch((error) => `${error}`)),
  });
}

/** A site whose /chat page runs the function above from a plain script tag. */
async function chatSite(t, { entry = "/some/base/index.js", policy } = {}) {
  let report;
  const result = new Promise((resolve) => {
    report = resolve;
  });
  const server = await serve({
    folders: { ...folders, "/some/base/": join(root, "dist") },
    intercept(request, response) {
      if (policy) response.setHeader("Content-Security-Policy", policy);
      const answer = (type, body) => response.setHeader("Content-Type", type).end(body);
      if (request.url === "/chat") answer("text/html", '<!doctype html><script src="/chat.js"></script>');
      if (request.url === "/chat.js")
        answer("text/javascript", `(${chat})("${entry}", "${modelUrl("Q8_0")}")`);
      if (request.url === "/result")
        json(request)
          .then(report)
          .then(() => response.end());
      return /^\/(chat|result)/.test(request.url);
    },
  });
  t.after(server.close);
  return { url: `${server.origin}/chat`, result };
}

const FULL = { text: ANSWER, json: true, threads: 2, simd: "relaxed", stored: 1 };

async function inChromium(t, options) {
  const { url, result } = await chatSite(t, options);
  const { page } = await openPage(t);
  await page.goto(url);
  return result;
}

test("it runs under a base path, a strict policy and Trusted Types", async (t) => {
  const policy =
    "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; connect-src 'self'; require-trusted-types-for 'script'; trusted-types minnow";
  assert.deepEqual(await inChromium(t, { policy }), FULL);
});

test("it runs from another origin, with threads", async (t) => {
  const cdn = await serve({
    isolated: false,
    intercept: (_, response) => !response.setHeader("Access-Control-Allow-Origin", "*"),
  });
  t.after(cdn.close);
  assert.deepEqual(await inChromium(t, { entry: `${cdn.origin}/dist/index.js` }), FULL);
});

const TINY = tinyGguf();

test("assetsUrl may be on another origin, and every worker then comes from there", async (t) => {
  const cdn = await serve({
    isolated: false,
    intercept: (_, response) => !response.setHeader("Access-Control-Allow-Origin", "*"),
  });
  t.after(cdn.close);
  const { page, requests } = await openPage(t, {
    intercept: (request, response) => request.url === "/tiny.gguf" && !!response.end(TINY),
  });
  const found = await page.evaluate(async (assetsUrl) => {
    const { fits } = await inspect("/tiny.gguf", { assetsUrl });
    const model = await load("/tiny.gguf", { assetsUrl: new URL(assetsUrl), threads: 2 });
    const { text } = await model.generate("Hi", { regex: "yes" });
    const { openChannel } = await import("/dist/updates.js");
    const channel = openChannel({ url: "/none.json", name: "a", publicKey: "0".repeat(64), assetsUrl });
    return [fits, model.info.threads, text, (await failure(channel.check())).split(":")[0]];
  }, `${cdn.origin}/dist`);
  assert.deepEqual(found, [true, 2, "yes", "http"]);
  assert.deepEqual(
    requests.filter((request) => /\/(worker|wasm)\//.test(request)),
    [],
  );
});

test("a worker that cannot start names the cause", async (t) => {
  const closed = await serve({ isolated: false });
  t.after(closed.close);
  const script = (response, text) => response.setHeader("Content-Type", "text/javascript").end(text);
  const html = (response) => response.setHeader("Content-Type", "text/html").end("<!doctype html>");
  const missing = (response) => response.writeHead(404).end();
  const policy = (text) => (response) => void response.setHeader("Content-Security-Policy", text);
  let fault = [];
  const { page, open } = await openPage(t, {
    path: "/page",
    intercept({ url }, response) {
      const [path, answer] = fault;
      if (path?.test(url) && answer(response)) return true;
      if (url === "/page") return !!html(response);
      if (url === "/tiny.gguf") return !!response.end(TINY);
      const report =
        "({ code, message }) => new BroadcastChannel('error').postMessage(code + ': ' + message)";
      const code = `import { load } from "/dist/index.js"; load("/tiny.gguf").catch(${report});`;
      return url === "/in-worker.js" && !!script(response, code);
    },
  });
  const cases = [
    [/answered 404 for .*\/worker\/main\.js; .*assetsUrl/, [/worker\/main/, missing]],
    [/main\.js as text\/html/, [/worker\/main/, html]],
    [/a module that .*main\.js imports did not load/, [/wasm\/plain\.js/, missing]],
    [
      /lacks the page's Cross-Origin-Embedder-Policy/,
      [/worker\/main/, (response) => response.removeHeader("Cross-Origin-Embedder-Policy")],
    ],
    [/\.wasm: the server answered 404/, [/\.wasm/, missing]],
    [/\.wasm: the server answered with a web page/, [/\.wasm/, html]],
    [/Policy blocks .*main\.js in worker-src/, [/page/, policy("worker-src 'none'")]],
    [
      /Policy must allow "minnow" in trusted-types/,
      [/page/, policy("require-trusted-types-for 'script'; trusted-types app")],
    ],
    [/Policy must allow 'wasm-unsafe-eval'/, [/worker\/main/, policy("script-src 'self'")]],
    [/Policy blocks blob: in worker-src/, [/page/, policy("script-src 'self'")], `${closed.origin}/dist`],
    [/cannot be fetched; .*Access-Control-Allow-Origin/, [], `${closed.origin}/dist`],
    [
      /another version of minnow-llm/,
      [/build\.js/, (response) => script(response, "export const BUILD = String(Math.random());")],
      "/dist",
    ],
  ];
  for (const [expected, given, assetsUrl] of cases) {
    fault = given;
    await open();
    const outcome = await page.evaluate((assetsUrl) => failure(load("/tiny.gguf", { assetsUrl })), assetsUrl);
    assert.match(outcome, /^backend-unavailable: /);
    assert.match(outcome, expected);
  }

  fault = [];
  const inWorkers = await page.evaluate(async () => {
    const errors = new BroadcastChannel("error");
    const errorOf = (start) =>
      new Promise((resolve) => {
        errors.onmessage = ({ data }) => resolve(data);
        start();
      });
    return [
      await errorOf(() => new SharedWorker("/in-worker.js", { type: "module" })),
      await errorOf(() => navigator.serviceWorker.register("/in-worker.js", { type: "module" })),
      await failure(load("/tiny.gguf", { assetsUrl: 1 })),
    ];
  });
  assert.match(inWorkers[0], /^backend-unavailable: .*a SharedWorker cannot start; .*shared: true/);
  assert.match(inWorkers[1], /^backend-unavailable: .*a service worker cannot start/);
  assert.match(inWorkers[2], /^invalid-argument: assetsUrl/);
});

test("a page fetches at most 800 kB gzipped to chat, with the GPU's module", async (t) => {
  const { page, requests } = await openPage(t);
  assert.match(await page.evaluate((url) => ask(url), modelUrl("Q8_0")), /Paris/);
  const paths = new Set([
    ...requests.flatMap((request) => /\/dist\/.*/.exec(request) ?? []),
    "/dist/wasm/gpu.wasm",
  ]);
  const bytes = [...paths].reduce((sum, path) => sum + gzipSync(readFileSync(join(root, path))).length, 0);
  t.diagnostic(`${Math.round(bytes / 1000)} kB in ${paths.size} files`);
  assert.ok(bytes <= 800_000 && paths.has("/dist/wasm/relaxed-threads.wasm"));
});

/** Playwright cannot drive these builds of Firefox and WebKit, so the page posts its own result. */
async function inOtherBrowser(t, program, argsFor, env) {
  const { url, result } = await chatSite(t);
  // In a process group of its own, so that its children are killed with it.
  const browser = spawn(program, argsFor(url), {
    stdio: "ignore",
    detached: true,
    env: { ...process.env, ...env },
  });
  const exited = once(browser, "exit");
  t.after(() => browser.exitCode === null && process.kill(-browser.pid) && exited);
  return Promise.race([result, exited.then(() => "the browser ended early")]);
}

const has = (program) => attempt(program, ["--help"]) !== undefined;
const firefox = ["firefox", "firefox-esr"].find(has);

test("it chats in Firefox", { ...needs(firefox, "Firefox"), timeout: 300_000 }, async (t) => {
  const profile = scratchFolder();
  // With no names to look up, it reaches nothing but loopback.
  const preferences = { "network.dns.disabled": true };
  writeFileSync(
    join(profile, "user.js"),
    Object.entries(preferences)
      .map(([name, value]) => `user_pref("${name}", ${value});\n`)
      .join(""),
  );
  assert.deepEqual(
    await inOtherBrowser(t, firefox, (url) => ["--headless", "--no-remote", "--profile", profile, url]),
    FULL,
  );
});

const webkit = (existsSync("/usr/lib") ? readdirSync("/usr/lib") : [])
  .flatMap((system) =>
    ["4.1", "4.0"].map((version) => `/usr/lib/${system}/webkit2gtk-${version}/MiniBrowser`),
  )
  .find(existsSync);
const needsWebKit = {
  ...needs(webkit && has("xvfb-run"), "WebKitGTK's MiniBrowser and xvfb-run"),
  timeout: 300_000,
};

test("it chats in WebKitGTK, with no relaxed SIMD and no storage", needsWebKit, async (t) => {
  const { threads, ...found } = await inOtherBrowser(
    t,
    "xvfb-run",
    (url) => ["--auto-servernum", webkit, url],
    { HOME: scratchFolder() },
  );
  t.diagnostic(`${threads} thread(s)`);
  assert.deepEqual(found, { text: ANSWER, json: true, simd: "simd128", stored: 0 });
});
