// The runtimes that run in a browser. Each run gets a new one, with the model already in its storage.

import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import { json } from "node:stream/consumers";
import { hideRelaxedSimd } from "../lib/browser.js";
import { serve } from "../lib/server.js";
import { cacheFolder, npm } from "../lib/shell.js";
import { inChromium } from "./chromium.js";
import { inFirefox } from "./firefox.js";
import { minnow, wllama } from "./in-page.js";

/** @import { Runtime, Figures, Trial } from "./compare.js" */
/** @import { InPage, PageTrial } from "./in-page.js" */

/**
 * @typedef {object} Site
 * @property {string} origin
 * @property {string} profile A folder for the browser's storage.
 * @property {(promise: string) => Promise<Figures>} runScript Settles as that source text does, once /run is opened.
 */
/** @typedef {(site: Site, inPage: InPage, trial: PageTrial) => Promise<Figures>} Visit */

const WLLAMA = "3.13.0";
const wllamaFolder = join(cacheFolder, `wllama-${WLLAMA}`);
const PAGE = '<!doctype html><script type="importmap">{"imports":{"minnow-llm":"/dist/index.js"}}</script>';

/**
 * @param {string[]} files
 * @param {string | undefined} dist
 */
async function openSite(files, dist) {
  let script = "";
  /** @type {(outcome: any) => void} */
  let settle = () => {};
  const folders = Object.fromEntries(files.map((file, index) => [`/models/${index}/`, dirname(file)]));
  const server = await serve({
    folders: {
      ...folders,
      ...(dist && { "/dist/": dist }),
      "/wllama/": join(wllamaFolder, "node_modules", "@wllama", "wllama", "esm"),
    },
    intercept(request, response) {
      if (request.url === "/outcome")
        void json(request)
          .then(settle)
          .finally(() => response.end());
      else if (request.url === "/" || request.url === "/run")
        response.setHeader("Content-Type", "text/html").end(request.url === "/" ? PAGE : PAGE + script);
      else return false;
      return true;
    },
  });
  /** @type {Site["runScript"]} */
  const runScript = (promise) => {
    script = `<script type="module">
      const outcome = await ${promise}.then((figures) => ({ figures }), (error) => ({ error: String(error) }));
      await fetch("/outcome", { method: "POST", body: JSON.stringify(outcome) });
    </script>`;
    return new Promise((resolve, reject) => {
      settle = ({ figures, error }) => (error ? reject(new Error(error)) : resolve(figures));
    });
  };
  return { ...server, runScript, profile: mkdtempSync(join(tmpdir(), "minnow-bench-")) };
}

/**
 * @param {string[]} files
 * @param {string} [dist] Another version of the package.
 */
export async function browserRuntimes(files, dist) {
  const site = await openSite(files, dist);
  const stored = new Set();

  /**
   * @param {string} store Runtimes that name one store share a download.
   * @param {Visit} visit
   * @param {InPage} inPage
   * @param {Trial} trial
   * @returns {Promise<Figures>}
   */
  async function run(store, visit, inPage, { file, ...sizes }) {
    const url = `${site.origin}/models/${files.indexOf(file)}/${basename(file)}`;
    const first = stored.has(store + url)
      ? undefined
      : await visit(site, inPage, { ...sizes, url, fillOnly: true });
    stored.add(store + url);
    const figures = await visit(site, inPage, { ...sizes, url, fillOnly: false });
    if (first?.peakBytes) figures.firstVisitPeakBytes = first.peakBytes;
    if (first?.longestTaskMs)
      figures.longestTaskMs = Math.max(figures.longestTaskMs ?? 0, first.longestTaskMs);
    return figures;
  }

  /** @type {Record<string, Runtime>} */
  const runtimes = {
    chromium: (trial) => run("chromium", inChromium(), minnow, trial),
    simd128: (trial) => run("chromium", inChromium(hideRelaxedSimd), minnow, trial),
    "one-thread": (trial) => run("chromium", inChromium(), minnow, { ...trial, threads: 1 }),
    firefox: (trial) => run("firefox", inFirefox, minnow, trial),
    wllama: (trial) => {
      if (!existsSync(wllamaFolder))
        npm(["install", "--ignore-scripts", "--prefix", wllamaFolder, `@wllama/wllama@${WLLAMA}`]);
      return run("wllama", inChromium(), wllama, trial);
    },
  };
  const close = () => {
    site.close();
    rmSync(site.profile, { recursive: true, force: true, maxRetries: 5 });
  };
  return { runtimes, close };
}
