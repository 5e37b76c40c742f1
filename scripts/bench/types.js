// Compares tensor types on one model, for `npm run bench -- --types`.

import { statSync } from "node:fs";
import { quantiseWithLlamaCpp } from "../lib/models.js";
import { fail } from "../lib/shell.js";
import { inTurns, markdownTable, median, medianRatio, show } from "./compare.js";

/** @import { Measure, Runtime, Trial } from "./compare.js" */

export const BASE_TYPE = "Q4_0";

/**
 * Gives the file of each type, and of the type that they are compared with.
 * @param {string} source A file whose name ends in F16.gguf.
 * @param {string[]} types
 */
export function filesOfTypes(source, types) {
  if (!source.endsWith("F16.gguf")) fail("--types needs a file whose name ends in F16.gguf");
  return new Map(
    [BASE_TYPE, ...types].map((type) => [
      type,
      quantiseWithLlamaCpp(source, type) ?? fail("install micromamba, which gets llama-quantize"),
    ]),
  );
}

/**
 * Gives a Markdown table.
 * @param {Map<string, string>} files
 * @param {Omit<Trial, "file">} sizes
 * @param {Runtime} runtime
 * @param {number} rounds
 */
export async function compareTypes(files, sizes, runtime, rounds) {
  const runs = await inTurns(
    new Map([...files].map(([type, file]) => [type, () => runtime({ file, ...sizes })])),
    rounds,
  );
  const rows = [...files].map(([type, file]) => {
    const of = (/** @type {Measure} */ measure) =>
      median(runs[type]?.map((figures) => figures[measure]) ?? []);
    const ratio = (/** @type {Measure} */ measure) =>
      show(medianRatio(runs[type], runs[BASE_TYPE], measure), 2, "x");
    const bytes = statSync(file).size;
    return [
      type,
      ...[show(of("prefill"), 1), ratio("prefill"), show(of("decode"), 1), ratio("decode")],
      ...[show(bytes / 1e6, 0), show(of("loadedBytes") / 1e6, 0), show(of("loadedBytes") / bytes, 2, "x")],
      ...[show(of("cacheBytes") / 1e6, 0), show(of("peakBytes") / 1e6, 0), show(of("startMs"), 0, " ms")],
    ];
  });
  return markdownTable(
    [
      ...["", "Prefill", "Prefill ratio", "Decode", "Decode ratio", "File MB", "Loaded MB", "Loaded / file"],
      ...["Cache MB", "Peak MB", "Warm start"],
    ],
    rows,
  );
}
