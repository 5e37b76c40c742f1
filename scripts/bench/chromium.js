// The contestants that run in Chromium. Each run gets a new browser, with the model already in its storage.

import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import { hideRelaxedSimd, launchChromium } from "../lib/browser.js";
import { serve } from "../lib/server.js";
import { cacheFolder, npm } from "../lib/shell.js";

/** @import { Page } from "playwright-core" */
/** @import { Contestant, Figures, Trial } from "./contest.js" */
/** @typedef {Omit<Trial, "file"> & { url: string, fillOnly: boolean }} PageTrial */

const WLLAMA = "3.13.0";
const wllamaFolder = join(cacheFolder, `wllama-${WLLAMA}`);

/** @param {Page} page */
async function processes(page) {
  const session = await page.context().browser()?.newBrowserCDPSession();
  return (await session?.send("SystemInfo.getProcessInfo"))?.processInfo ?? [];
}

/**
 * A new browser works on its own interface for a while, which would count against the contestant.
 * @param {Page} page
 */
async function waitUntilQuiet(page) {
  let before = 0;
  for (let tries = 0; tries < 40; tries++) {
    await page.waitForTimeout(500);
    const seconds = (await processes(page)).reduce((sum, { cpuTime }) => sum + cpuTime, 0);
    if (Math.abs(seconds - before) < 0.03) return;
    before = seconds;
  }
}

/**
 * Sums a line of /proc/PID/status over the browser's renderers, which hold the page and its workers.
 * @param {Page} page
 * @param {string} line
 */
async function rendererBytes(page, line) {
  if (process.platform !== "linux") return Number.NaN;
  return (await processes(page))
    .filter(({ type }) => type === "renderer")
    .map(({ id }) => readFileSync(`/proc/${id}/status`, "utf8"))
    .reduce((sum, status) => sum + 1024 * Number(new RegExp(`${line}:\\s*(\\d+)`).exec(status)?.[1]), 0);
}

/** @param {string[]} files */
export async function chromiumContestants(files) {
  const profile = mkdtempSync(join(tmpdir(), "minnow-bench-"));
  const folders = Object.fromEntries(files.map((file, index) => [`/models/${index}/`, dirname(file)]));
  const server = await serve({
    folders: { ...folders, "/wllama/": join(wllamaFolder, "node_modules", "@wllama", "wllama", "esm") },
    intercept(request, response) {
      if (request.url !== "/") return false;
      response
        .setHeader("Content-Type", "text/html")
        .end('<script type="importmap">{"imports":{"minnow-llm":"/dist/index.js"}}</script>');
      return true;
    },
  });
  const stored = new Set();

  /**
   * @param {(trial: PageTrial) => Promise<Figures>} inPage
   * @param {Trial} trial
   * @param {(() => void) | undefined} setUp
   * @returns {Promise<Figures>}
   */
  async function visit(inPage, { file, ...trial }, setUp) {
    const url = `${server.origin}/models/${files.indexOf(file)}/${basename(file)}`;
    const fillOnly = !stored.has(inPage.name + url);
    stored.add(inPage.name + url);
    const browser = await launchChromium(profile);
    let figures;
    try {
      const page = browser.pages()[0] ?? (await browser.newPage());
      if (setUp) await page.addInitScript(setUp);
      await page.goto(server.origin);
      await waitUntilQuiet(page);
      const idle = await rendererBytes(page, "VmRSS");
      figures = await page.evaluate(inPage, { ...trial, url, fillOnly });
      figures.peakBytes = (await rendererBytes(page, "VmHWM")) - idle;
    } finally {
      await browser.close();
    }
    if (!fillOnly) return figures;
    const warm = await visit(inPage, { file, ...trial }, setUp);
    return {
      ...warm,
      firstVisitPeakBytes: figures.peakBytes,
      longestTaskMs: Math.max(warm.longestTaskMs ?? 0, figures.longestTaskMs ?? 0),
    };
  }

  /** @type {Record<string, Contestant>} */
  const contestants = {
    chromium: (trial) => visit(minnow, trial, undefined),
    simd128: (trial) => visit(minnow, trial, hideRelaxedSimd),
    "one-thread": (trial) => visit(minnow, { ...trial, threads: 1 }, undefined),
    wllama: (trial) => {
      if (!existsSync(wllamaFolder))
        npm(["install", "--ignore-scripts", "--prefix", wllamaFolder, `@wllama/wllama@${WLLAMA}`]);
      return visit(wllama, trial, undefined);
    },
  };
  const close = () => {
    server.close();
    rmSync(profile, { recursive: true, force: true });
  };
  return { contestants, close };
}

/**
 * Runs in the page.
 * @param {PageTrial} trial
 * @returns {Promise<Figures>}
 */
async function minnow({ url, threads, prompt, tokens, fillOnly }) {
  // The browser reports only tasks of over 50 ms.
  let longestTaskMs = 0;
  new PerformanceObserver((list) => {
    longestTaskMs = Math.max(longestTaskMs, ...list.getEntries().map((task) => task.duration));
  }).observe({ type: "longtask" });
  /** @type {typeof import("../../www/build/benchmark.js")} */
  const { timePrompt, timeStart } = await import(`${location.origin}/build/benchmark.js`);
  const needed = prompt + tokens + 1;
  const [model, startMs] = await timeStart(url, { threads, ...(needed > 4096 && { contextLength: needed }) });
  if (fillOnly) return { longestTaskMs };
  const result = await timePrompt(model, prompt, {
    tokens,
    repeats: 1,
    signal: new AbortController().signal,
  });
  return {
    prefill: result.prefillTokensPerSecond,
    decode: result.decodeTokensPerSecond,
    jitter: result.betweenTokensMs.p95 / result.betweenTokensMs.p50,
    cacheBytes: (await model.stats()).cacheBytes,
    startMs,
    longestTaskMs,
  };
}

/**
 * Runs in the page.
 * @param {PageTrial} trial
 * @returns {Promise<Figures>}
 */
async function wllama({ url, threads, prompt, tokens, fillOnly }) {
  const { Wllama } = await import(`${location.origin}/wllama/index.js`);
  const began = performance.now();
  const engine = new Wllama(
    { default: `${location.origin}/wllama/wasm/wllama.wasm` },
    { suppressNativeLog: true },
  );
  // Otherwise it may fetch another build from a CDN.
  engine.setCompat(null);
  await engine.loadModelFromUrl(url, {
    n_threads: threads,
    n_ctx: Math.max(4096, prompt + tokens + 1),
    n_gpu_layers: 0,
  });
  await engine.createCompletion({ prompt: "a", max_tokens: 1 });
  const startMs = performance.now() - began;
  if (fillOnly) return {};
  const { timings } = await engine.createCompletion({
    prompt: " the".repeat(prompt),
    max_tokens: tokens + 1,
    ignore_eos: true,
  });
  return { prefill: timings.prompt_per_second, decode: timings.predicted_per_second, startMs };
}
