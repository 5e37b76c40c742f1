// `--turns N`: two versions of the package take short turns in one page. A machine's speed drifts over seconds, so
// this resolves a smaller difference than whole runs do.

import { basename } from "node:path";
import { withBlankPage } from "../lib/blank-page.js";
import { markdownTable, median, medianRatio, show } from "./compare.js";

/** @import { Figures, Trial } from "./compare.js" */

/**
 * Runs in the page. Gives each package's figures, turn by turn.
 * @param {Omit<Trial, "file"> & { url: string, packages: string[], turns: number }} trial
 */
async function inPage({ url, packages, turns, threads, prompt, tokens }) {
  /** @type {{ model: import("../../dist/index.js").Model, figures: Figures[] }[]} */
  const players = [];
  for (const folder of packages) {
    /** @type {typeof import("../../dist/index.js")} */
    const { load } = await import(`${folder}index.js`);
    const options = /** @type {const} */ ({ backend: "cpu", threads, cache: false });
    // A version that refuses `draft: false` does not speculate by default.
    const model = await load(url, { ...options, draft: false }).catch(() => load(url, options));
    players.push({ model, figures: [] });
  }
  // The first two turns let the browser finish optimising.
  for (let turn = -2; turn < turns; turn++) {
    // Each prompt starts differently, so that the prefix cache has none of it.
    const input = { tokens: Array.from({ length: prompt }, (_, at) => 1000 + turn + at) };
    for (const { model, figures } of turn % 2 ? players : players.toReversed()) {
      // The other's threads spin for a moment before they sleep.
      await new Promise((resolve) => setTimeout(resolve, 30));
      const began = performance.now();
      let firstAt = Number.NaN;
      for await (const _ of model.stream(input, { maxTokens: tokens + 1, ignoreEos: true, seed: 1 }))
        firstAt ||= performance.now();
      const decode = (1000 * tokens) / (performance.now() - firstAt);
      if (turn >= 0) figures.push({ prefill: (1000 * prompt) / (firstAt - began), decode });
    }
  }
  return players.map(({ figures }) => figures);
}

/**
 * Gives a Markdown table. Each round has a new browser, since where a model lies in memory can change its speed.
 * @param {Trial} trial
 * @param {string} earlierPackage
 * @param {{ rounds: number, turns: number }} counts
 */
export async function compareInTurns({ file, ...sizes }, earlierPackage, { rounds, turns }) {
  /** @type {number[][]} */
  const rows = [];
  for (let round = 1; round <= rounds; round++) {
    /** @type {<T>(pair: T[]) => T[]} */
    const inOrder = (pair) => (round % 2 ? pair : pair.toReversed());
    const packages = inOrder(["/dist/", "/earlier/"]);
    const [now = [], earlier = []] = inOrder(
      await withBlankPage(
        [file],
        (page, [url = ""]) => page.evaluate(inPage, { ...sizes, url, packages, turns }),
        {
          "/earlier/": earlierPackage,
        },
      ),
    );
    rows.push(
      /** @type {const} */ (["prefill", "decode"]).flatMap((measure) => [
        median(now.map((figures) => figures[measure])),
        medianRatio(now, earlier, measure),
      ]),
    );
  }
  const medians = [0, 1, 2, 3].map((column) => median(rows.map((row) => row[column])));
  const cells = [...rows, medians].map((row, index) => [
    index < rounds ? `Round ${index + 1}` : "Median",
    ...row.map((value, column) => (column % 2 ? show(value, 3, "x") : show(value, 1))),
  ]);
  const title = `${basename(file)}: ${turns} turns of ${sizes.prompt} prompt tokens and then ${sizes.tokens}, on ${sizes.threads} thread(s)`;
  return `${title}\n\n${markdownTable(["", "Prefill", "Prefill gain", "Decode", "Decode gain"], cells)}`;
}
