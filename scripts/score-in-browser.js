// `node scripts/score-in-browser.js MODEL CHATS [ADAPTER]`: counts the chats of a JSONL file whose last turn
// the model gives exactly, in Chromium. It needs `npm run build`.

import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, dirname, join, resolve } from "node:path";
import { launchChromium } from "./lib/browser.js";
import { serve } from "./lib/server.js";
import { fail } from "./lib/shell.js";

const [model, file, adapter] = process.argv.slice(2).map((path) => resolve(path));
if (!model || !file) throw fail("name a model, a file of chats, and an adapter if there is one");

/** @type {import("minnow-llm").Message[][]} */
const chats = readFileSync(file, "utf8")
  .split("\n")
  .filter((line) => line.trim())
  .map((line) => JSON.parse(line).messages);

const server = await serve({
  folders: { "/model/": dirname(model), "/adapter/": dirname(adapter ?? model) },
  intercept: (request, response) =>
    request.url === "/" && Boolean(response.setHeader("Content-Type", "text/html").end("<!doctype html>")),
});
const profile = mkdtempSync(join(tmpdir(), "minnow-score-"));
const browser = await launchChromium(profile);
try {
  const page = await browser.newPage();
  await page.goto(server.origin);
  const answers = await page.evaluate(
    async ({ library, url, adapters, prompts }) => {
      /** @type {typeof import("minnow-llm")} */
      const { load } = await import(library);
      const loaded = await load(url, { adapters });
      const options = { temperature: 0, maxTokens: 256, ...("task" in adapters && { adapter: "task" }) };
      const texts = [];
      for (const prompt of prompts) texts.push((await loaded.generate(prompt, options)).text);
      return texts;
    },
    {
      library: "/dist/index.js",
      url: `/model/${encodeURIComponent(basename(model))}`,
      adapters: Object.fromEntries(
        adapter ? [["task", `/adapter/${encodeURIComponent(basename(adapter))}`]] : [],
      ),
      prompts: chats.map((chat) => chat.slice(0, -1)),
    },
  );
  const exact = answers.filter((answer, at) => answer.trim() === chats[at]?.at(-1)?.content);
  console.log(`${exact.length} of ${chats.length} answers are exact`);
} finally {
  await browser.close();
  server.close();
  rmSync(profile, { recursive: true, force: true, maxRetries: 5 });
}
