// `node scripts/score-in-browser.js MODEL CHATS [ADAPTER]`: counts the chats of a JSONL file whose last turn
// the model gives exactly, in Chromium. It needs `npm run build`.

import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { withBlankPage } from "./lib/blank-page.js";
import { fail } from "./lib/shell.js";

const [model, file, adapter] = process.argv.slice(2).map((path) => resolve(path));
if (!model || !file) throw fail("name a model, a file of chats, and an adapter if there is one");

/** @type {(Omit<import("minnow-llm").Message, "content"> & { content: string })[][]} */
const chats = readFileSync(file, "utf8")
  .split("\n")
  .filter((line) => line.trim())
  .map((line) => JSON.parse(line).messages);

const answers = await withBlankPage(adapter ? [model, adapter] : [model], (page, urls) =>
  page.evaluate(
    async ({ library, urls: [url = "", task], prompts }) => {
      /** @type {typeof import("minnow-llm")} */
      const { load } = await import(library);
      const loaded = await load(url, { adapters: task ? { task } : {} });
      const options = { temperature: 0, maxTokens: 256, ...(task && { adapter: "task" }) };
      const texts = [];
      for (const prompt of prompts) texts.push((await loaded.generate(prompt, options)).text);
      return texts;
    },
    { library: "/dist/index.js", urls, prompts: chats.map((chat) => chat.slice(0, -1)) },
  ),
);
const exact = answers.filter((answer, at) => answer.trim() === chats[at]?.at(-1)?.content);
console.log(`${exact.length} of ${chats.length} answers are exact`);
