// An empty page in a new Chromium, which can fetch the package and some files.

import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join } from "node:path";
import { launchChromium } from "./browser.js";
import { serve } from "./server.js";

/**
 * @template T
 * @param {string[]} files
 * @param {(page: import("playwright-core").Page, urls: string[]) => Promise<T>} work Gets a URL for each file.
 * @param {Record<string, string>} [more] More folders, by the path that they are served at.
 */
export async function withBlankPage(files, work, more = {}) {
  const server = await serve({
    folders: {
      ...more,
      ...Object.fromEntries(files.map((file, index) => [`/models/${index}/`, dirname(file)])),
    },
    intercept: (request, response) =>
      request.url === "/" && !!response.setHeader("Content-Type", "text/html").end(""),
  });
  const urls = files.map((file, index) => `/models/${index}/${encodeURIComponent(basename(file))}`);
  const profile = mkdtempSync(join(tmpdir(), "minnow-page-"));
  const browser = await launchChromium(profile);
  try {
    const page = browser.pages()[0] ?? (await browser.newPage());
    await page.goto(server.origin);
    return await work(page, urls);
  } finally {
    await browser.close();
    server.close();
    rmSync(profile, { recursive: true, force: true, maxRetries: 5 });
  }
}
