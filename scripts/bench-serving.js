// `npm run bench:serving -- [DRAFT.gguf MEDIUM.gguf LARGE.gguf] [--only NAME,…] [--against COMMIT_OR_TARBALL] [--rounds N]`
//
// Each figure compares two ways of doing one thing, which take turns in one Chromium.

import { resolve } from "node:path";
import { parseArgs } from "node:util";
import { packageOf } from "./bench/against.js";
import { waitUntilQuiet } from "./bench/chromium.js";
import { median } from "./bench/compare.js";
import { measure, TRIALS } from "./bench/serving.js";
import { withBlankPage } from "./lib/blank-page.js";
import { buildCommand, buildPackage, prepare } from "./lib/build.js";
import { convertSmolLM2, quantisedSmolLM2 } from "./lib/models.js";
import { fail } from "./lib/shell.js";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    only: { type: "string", default: TRIALS.join() },
    against: { type: "string" },
    rounds: { type: "string", default: "3" },
  },
});
const names = values.only.split(",");
const rounds = Number(values.rounds);
if (!names.every((name) => TRIALS.includes(name))) fail(`--only takes some of ${TRIALS.join()}`);
if (!(Number.isInteger(rounds) && rounds > 0)) fail("--rounds must be a whole number, 1 or more");
if (![0, 3].includes(positionals.length)) fail("name three files, or none");

prepare();
await buildPackage();
/** @param {string} command */
const usualFiles = (command) => [
  convertSmolLM2(command, "135M", "Q8_0"),
  convertSmolLM2(command, "360M", "Q4_0"),
  quantisedSmolLM2(command, "1.7B"),
];
const files =
  positionals.length > 0
    ? positionals.map((file) => resolve(process.env.INIT_CWD ?? ".", file))
    : usualFiles(buildCommand());

const earlier = values.against ? { "/earlier/": packageOf(values.against) } : undefined;

/**
 * @param {import("playwright-core").Page} page
 * @param {string[]} urls
 */
async function report(page, urls) {
  console.log(
    `Medians of ${rounds} round(s).\n\n| Trial | Without | With | Ratio | Note |\n| --- | --- | --- | --- | --- |`,
  );
  for (const name of names) {
    await page.reload();
    await waitUntilQuiet(page);
    for (const { label, pairs, note } of await page.evaluate(measure, {
      name,
      urls,
      rounds,
      hasEarlier: !!earlier,
    })) {
      const figures = [
        pairs.map(([before]) => before),
        pairs.map(([, after]) => after),
        pairs.map(([before, after]) => after / before),
      ];
      console.log(
        `| ${label} | ${figures.map((samples) => Number(median(samples).toPrecision(3))).join(" | ")} | ${note} |`,
      );
    }
  }
}

await withBlankPage(files, report, earlier);
