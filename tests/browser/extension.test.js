// The example extension, unpacked in Chromium, with a content script and a test model added.

import assert from "node:assert/strict";
import { appendFileSync, cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { launchChromium } from "../../scripts/lib/browser.js";
import { serve } from "../../scripts/lib/server.js";
import { root } from "../../scripts/lib/shell.js";
import { assertHeard, needsSpeech, QUESTION, samplesOf } from "../clips.js";
import { tinyGguf } from "../gguf.js";
import { needsData, scratchFolder } from "../support.js";
import { look, TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { folders, GPU_FLAGS, modelUrl } from "./support.js";

const ARTICLE = `<!doctype html><title>Minnows <b></title><nav>Menu</nav>
  <article>Minnows are small fish. They live in rivers, and swim in shoals to stay safe.</article>`;

/** The content script. It answers the page's messages with the model's reply. */
function contentScript() {
  addEventListener("ask", async () => {
    const { connectModel } = await import(chrome.runtime.getURL("minnow/extension.js"));
    const model = await connectModel();
    const { text, usage } = await model
      .session()
      .generate("What is the capital of France?", { temperature: 0, maxTokens: 7 });
    const statuses = [];
    for (const max_output_tokens of [1, 0]) {
      const body = JSON.stringify({ input: "Hi", stream: true, max_output_tokens });
      const response = await model.fetch("/v1/responses", { method: "POST", body });
      statuses.push([response.status, (await response.text()).includes("event: response.incomplete")]);
    }
    let refusal;
    try {
      model.session({ persist: "a" });
    } catch (error) {
      refusal = error.code;
    }
    document.title = JSON.stringify({ text, cached: usage.cachedTokens, statuses, refusal });
  });
}

async function openExtension(t, path, options, flags = []) {
  const requests = [];
  const server = await serve({
    folders,
    isolated: false,
    intercept({ method, url }, response) {
      requests.push(`${method} ${url}`);
      if (url === "/tiny.gguf") return Boolean(response.end(tinyGguf()));
      if (url === "/vision.gguf") return Boolean(response.end(TEXT_MODEL));
      if (url === "/mmproj.gguf") return Boolean(response.end(tinyProjector()));
      return url === "/article" && Boolean(response.setHeader("Content-Type", "text/html").end(ARTICLE));
    },
  });
  const projector = options.projector && server.origin + options.projector;
  const folder = scratchFolder();
  cpSync(join(root, "examples", "extension"), folder, { recursive: true });
  const edit = (name, change) =>
    writeFileSync(join(folder, name), change(readFileSync(join(folder, name), "utf8")));
  const matches = ["http://127.0.0.1/*"];
  // A test cannot click the toolbar, which is what grants activeTab.
  edit("manifest.json", (text) =>
    JSON.stringify({
      ...JSON.parse(text),
      host_permissions: matches,
      content_scripts: [{ matches, js: ["content.js"] }],
      web_accessible_resources: [{ matches, resources: ["minnow/*"] }],
    }),
  );
  edit("offscreen.js", (text) =>
    text.replace(
      /hostModel\(.*\);/s,
      `hostModel("${server.origin}${path}", ${JSON.stringify({ ...options, projector })});`,
    ),
  );
  writeFileSync(join(folder, "content.js"), `(${contentScript})()`);
  appendFileSync(
    join(folder, "service-worker.js"),
    'import * as minnow from "./minnow/extension.js"; import { sessions } from "./minnow/index.js"; Object.assign(globalThis, minnow, { sessions });',
  );

  const browser = await launchChromium(scratchFolder(), [
    ...flags,
    `--load-extension=${folder}`,
    `--disable-extensions-except=${folder}`,
  ]);
  t.after(() => browser.close().then(server.close));
  const worker = browser.serviceWorkers()[0] ?? (await browser.waitForEvent("serviceworker"));
  browser.setDefaultTimeout(120_000);
  return {
    browser,
    worker,
    requests,
    origin: server.origin,
    panelUrl: worker.url().replace("service-worker.js", "panel.html"),
  };
}

test("the service worker, a content script and the panel share one model, which outlives the service worker", async (t) => {
  const { browser, worker, requests, origin, panelUrl } = await openExtension(t, modelUrl("Q8_0"), {
    threads: 2,
  });
  const first = await worker.evaluate(async () => {
    const phases = new Set();
    const [model] = await Promise.all([
      connectModel({ onProgress: ({ phase }) => phases.add(phase) }),
      connectModel(),
    ]);
    let text = "";
    const options = { temperature: 0, maxTokens: 7 };
    for await (const piece of model.stream("What is the capital of France?", options)) text += piece;
    await model.session({ persist: "kept" }).generate("Hi", { maxTokens: 2 });
    const error = await model.generate("Hi", { topK: -1 }).catch(({ code }) => code);
    // The first piece of text shows that the request is running.
    await model.stream({ prompt: "1, 2," }, { ignoreEos: true }).getReader().read();
    return {
      text,
      error,
      phases: [...phases],
      threads: model.info.threads,
      running: (await model.stats()).running,
    };
  });
  const text = "The capital of France is Paris.";
  assert.deepEqual(first, {
    text,
    error: "invalid-argument",
    phases: ["download", "load"],
    threads: 2,
    running: 1,
  });

  const article = await browser.newPage();
  const panel = await browser.newPage();
  await Promise.all([article.goto(`${origin}/article`), panel.goto(panelUrl)]);
  const inspector = await browser.newCDPSession(panel);
  const stopped = new Promise((resolve) =>
    inspector.on(
      "ServiceWorker.workerVersionUpdated",
      ({ versions }) => versions.some((it) => it.runningStatus === "stopped") && resolve(),
    ),
  );
  await inspector.send("ServiceWorker.enable");
  await Promise.all([inspector.send("ServiceWorker.stopAllWorkers"), stopped]);

  await article.evaluate(() => dispatchEvent(new Event("ask")));
  await article.waitForFunction(() => document.title.startsWith("{"), null, { polling: 100 });
  assert.deepEqual(JSON.parse(await article.title()), {
    text,
    cached: 32,
    statuses: [
      [200, true],
      [400, false],
    ],
    refusal: "invalid-argument",
  });

  await article.reload();
  await panel.evaluate(async () => {
    const [{ id }] = await chrome.tabs.query({ url: "http://127.0.0.1/*" });
    const { id: windowId } = await chrome.windows.getCurrent();
    await chrome.storage.session.set({ [`tab in ${windowId}`]: { id } });
  });
  await panel.getByText("Written on this device").waitFor();
  assert.equal(await panel.locator("h1").textContent(), "Minnows <b>");
  assert.match(await panel.locator("#summary").textContent(), /fish|minnow/i);

  const last = await panel.evaluate(async () => {
    const model = await (await import("./minnow/extension.js")).connectModel();
    const { messages } = await model.session({ persist: "kept" });
    // The host learns only later that the service worker has gone. If it were not cancelled, that request
    // would run far longer.
    let { running } = await model.stats();
    for (let tries = 0; running > 0 && tries < 20; tries++) ({ running } = await model.stats());
    const endless = model.stream({ prompt: "1, 2," }, { ignoreEos: true });
    const cut = endless.reply.catch(({ code }) => code);
    await endless.getReader().read();
    await chrome.offscreen.closeDocument();
    return [
      running,
      messages.length,
      await cut,
      (await model.generate("Hi", { maxTokens: 1 })).tokens.length,
    ];
  });
  assert.deepEqual(last, [0, 2, "backend-unavailable", 1]);
  assert.equal(requests.filter((request) => /^GET.*gguf/.test(request)).length, 1);
});

test("the offscreen document runs WebGPU", needsData, async (t) => {
  const { worker } = await openExtension(t, "/data/stories260K.gguf", { backend: "webgpu" }, GPU_FLAGS);
  const found = await worker.evaluate(async () => {
    const model = await connectModel();
    const { text } = await model.generate({ prompt: "Once upon a time" }, { temperature: 0, maxTokens: 4 });
    return [model.info.backend, text];
  });
  assert.deepEqual(found, ["webgpu", ", there was a"]);
});

test("the service worker edits and renames a saved session, and the panel follows it", async (t) => {
  const { browser, worker, panelUrl } = await openExtension(t, "/tiny.gguf", { threads: 1 });
  const panel = await browser.newPage();
  await panel.goto(panelUrl);
  await panel.evaluate(async () => {
    const model = await (await import("./minnow/extension.js")).connectModel();
    const messages = [{ role: "user", content: "old" }];
    globalThis.session = await model.session({ persist: "chat", messages });
    session.onchange = () => Object.assign(globalThis, { seen: session.messages });
  });
  const messages = await worker.evaluate(async () => {
    const session = (await connectModel()).session({ persist: "chat", keepPartial: true });
    await session.setMessages([{ role: "user", content: "new", metadata: { page: 1 } }]);
    for await (const _ of session.stream([], { ignoreEos: true, context: "A passage" })) break;
    await session.generate([], { continue: true, maxTokens: 2, reply: { id: "done" } });
    return session.messages;
  });
  assert.deepEqual([messages.length, messages[0].metadata], [2, { page: 1 }]);
  await panel.waitForFunction(() => globalThis.seen?.[1]?.id === "done", null, { polling: 50 });
  const renamed = await worker.evaluate(() =>
    sessions.rename("chat", "kept").then(() => sessions.read("kept")),
  );
  assert.deepEqual(renamed, messages);
});

test("a service worker sends images through its port, and saves them", async (t) => {
  const { worker } = await openExtension(t, "/vision.gguf", { projector: "/mmproj.gguf", threads: 1 });
  const lookAt = (shade) => worker.evaluate(`connectModel().then((model) => (${look})(model, ${shade}))`);
  assert.notDeepEqual(await lookAt(200), await lookAt(90));
  const saved = await worker.evaluate(async () => {
    const content = [{ type: "image", image: new ImageData(5, 3) }];
    await (await connectModel())
      .session({ persist: "a" })
      .generate({ role: "user", content }, { maxTokens: 1 });
    const { width, height } = await createImageBitmap((await sessions.read("a"))[0].content[0].image);
    return [width, height];
  });
  assert.deepEqual(saved, [5, 3]);
});

test(
  "a service worker sends samples through its port, and a page resamples its own",
  needsSpeech,
  async (t) => {
    const { browser, worker, panelUrl } = await openExtension(t, "/models/whisper-tiny-Q8_0.gguf", {
      threads: 2,
    });
    const [text, refusal] = await worker.evaluate(
      async (values) => {
        const [model, samples] = [await connectModel(), Float32Array.from(values)];
        const { text } = await model.transcribe(samples, { language: "en" });
        return [text, await model.transcribe({ samples, sampleRate: 8000 }).catch(({ code }) => code)];
      },
      [...samplesOf([QUESTION])],
    );
    assertHeard(text, QUESTION);
    assert.equal(refusal, "backend-unavailable");
    const page = await browser.newPage();
    await page.goto(panelUrl.replace("panel.html", "manifest.json"));
    const duration = await page.evaluate(async () => {
      const model = await (await import("/minnow/extension.js")).connectModel();
      const file = { samples: new Float32Array(96_000), sampleRate: 48_000 };
      return (await model.audio.transcriptions.create({ file, response_format: "verbose_json" })).duration;
    });
    assert.equal(duration, 2);
  },
);
