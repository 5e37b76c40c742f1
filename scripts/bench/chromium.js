// Runs a trial in a new Chromium, and measures its memory.

import { readFileSync } from "node:fs";
import { launchChromium } from "../lib/browser.js";

/** @import { Page } from "playwright-core" */
/** @import { Visit } from "./browsers.js" */

/** @param {Page} page */
async function processes(page) {
  const session = await page.context().browser()?.newBrowserCDPSession();
  return (await session?.send("SystemInfo.getProcessInfo"))?.processInfo ?? [];
}

/**
 * A new browser works on its own interface for a while, which would count against the runtime.
 * @param {Page} page
 */
export async function waitUntilQuiet(page) {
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
export async function rendererBytes(page, line) {
  if (process.platform !== "linux") return Number.NaN;
  return (await processes(page))
    .filter(({ type }) => type === "renderer")
    .map(({ id }) => readFileSync(`/proc/${id}/status`, "utf8"))
    .reduce((sum, status) => sum + 1024 * Number(new RegExp(`${line}:\\s*(\\d+)`).exec(status)?.[1]), 0);
}

/**
 * @param {() => void} [setUp] Runs in the page first.
 * @returns {Visit}
 */
export function inChromium(setUp) {
  return async ({ origin, profile }, inPage, trial) => {
    const browser = await launchChromium(profile);
    try {
      const page = browser.pages()[0] ?? (await browser.newPage());
      if (setUp) await page.addInitScript(setUp);
      await page.goto(origin);
      await waitUntilQuiet(page);
      const idle = await rendererBytes(page, "VmRSS");
      const figures = await page.evaluate(inPage, trial);
      return { ...figures, peakBytes: (await rendererBytes(page, "VmHWM")) - idle };
    } finally {
      await browser.close();
    }
  };
}
