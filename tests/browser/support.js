// Opens pages in Chromium for the browser tests, with the package and some helpers as globals.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after } from "node:test";
import { launchChromium } from "../../scripts/lib/browser.js";
import { serve } from "../../scripts/lib/server.js";
import { dataFolder, modelName, scratchFolder, testFiles } from "../support.js";

export const GPU_FLAGS = [
  "--enable-unsafe-webgpu",
  // The software adapter takes seconds to compile this for each shader. Chromium then clears the memory itself.
  "--disable-dawn-features=use_vulkan_zero_initialize_workgroup_memory_extension",
];

const FAKE_MEDIA_FLAGS = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"];

const browsers = new Map();
after(() => Promise.all([...browsers.values()].map(async (browser) => (await browser).close())));

/**
 * With `withGpu`, Chromium uses a software adapter if the machine has no other. Without it, `auto` always
 * picks the CPU. `microphone` is the path of a WAV file, which it plays once as its microphone.
 */
function browser(withGpu, microphone) {
  const flags = [
    ...(withGpu ? GPU_FLAGS : ["--disable-features=WebGPUService"]),
    ...(microphone ? [...FAKE_MEDIA_FLAGS, `--use-file-for-fake-audio-capture=${microphone}%noloop`] : []),
  ];
  const key = flags.join(" ");
  if (!browsers.has(key)) browsers.set(key, launchChromium(scratchFolder(), flags));
  return browsers.get(key);
}

export const modelUrl = (type) => `/models/${modelName(type)}`;

export const folders = {
  "/models/": testFiles.models,
  "/kernels/": testFiles.kernels,
  "/data/": join(dataFolder, "gguf"),
  ...(process.env.MINNOW_TEST_MODELS && { "/more/": process.env.MINNOW_TEST_MODELS }),
};

/** Runs in the page. */
async function addHelpers() {
  Object.assign(globalThis, await import("/dist/index.js"));
  globalThis.QUESTION = "What is the capital of France?";
  globalThis.GREEDY = { temperature: 0, maxTokens: 12 };
  globalThis.failure = (promise) =>
    promise.then(
      () => "it worked",
      (error) => `${error instanceof globalThis.MinnowError ? error.code : error.name}: ${error.message}`,
    );
  globalThis.ask = async (source, options) => {
    const model = await globalThis.load(source, options);
    const reply = await model.generate(globalThis.QUESTION, globalThis.GREEDY);
    await model.dispose();
    return reply.text;
  };
  globalThis.storedModels = async () => {
    const minnow = await (await navigator.storage.getDirectory()).getDirectoryHandle("minnow");
    return Array.fromAsync((await minnow.getDirectoryHandle("v1")).values());
  };
}

const workerSource = readFileSync(new URL("../../dist/worker/main.js", import.meta.url), "utf8");

/**
 * Opens an empty page on an origin of its own, and so with empty storage. The test fails if the page
 * has an uncaught error. `requests` lists what the server was asked for. `inWorker` is code that each worker runs first.
 */
export async function openPage(
  t,
  { isolated = true, intercept, path = "/empty", setUp, inWorker, withGpu, microphone } = {},
) {
  const requests = [];
  const server = await serve({
    folders,
    isolated,
    intercept(request, response) {
      requests.push(`${request.method} ${request.url}`);
      if (inWorker && request.url === "/dist/worker/main.js")
        return !!response
          .writeHead(200, { "Content-Type": "text/javascript" })
          .end(`{${inWorker}\n}\n${workerSource}`);
      if (request.url !== "/empty") return intercept?.(request, response) ?? false;
      response.writeHead(200, { "Content-Type": "text/html" }).end("<!doctype html><title>Test</title>");
      return true;
    },
  });
  const page = await (await browser(withGpu, microphone)).newPage();
  const errors = [];
  page.on("pageerror", (error) => errors.push(error));
  t.after(async () => {
    await page.close();
    server.close();
    assert.deepEqual(errors, []);
  });
  if (setUp) await page.addInitScript(setUp);
  const open = async (tab = page) => {
    await tab.goto(server.origin + path);
    await tab.evaluate(addHelpers);
    return tab;
  };
  await open();
  return { page, open, requests, origin: server.origin };
}
