// Measures each runtime in turn, round after round, so that a slow minute hurts them alike, and prints their medians.

import { statSync } from "node:fs";
import { basename } from "node:path";
import { say } from "../lib/shell.js";

/** @typedef {{ file: string, threads: number, prompt: number, tokens: number }} Trial */
/** @typedef {"prefill" | "decode" | "bandwidth" | "jitter" | "startMs" | "peakBytes" | "firstVisitPeakBytes" | "loadedBytes" | "cacheBytes" | "longestTaskMs"} Measure */
/** @typedef {Partial<Record<Measure, number>>} Figures */
/** @typedef {(trial: Trial) => Promise<Figures>} Runtime */

export const BASELINE = "llama.cpp";
/** It ends the name of a runtime that has the package of `--against`. */
export const EARLIER = ", earlier";

/**
 * @param {(number | undefined)[]} samples
 * @returns {number} NaN if there are none.
 */
export function median(samples) {
  const sorted = samples.filter((sample) => sample !== undefined).toSorted((a, b) => a - b);
  return ((sorted[(sorted.length - 1) >> 1] ?? Number.NaN) + (sorted[sorted.length >> 1] ?? Number.NaN)) / 2;
}

/**
 * The median of the ratios within each round.
 * @param {Figures[] | undefined} runs
 * @param {Figures[] | undefined} baseline
 * @param {Measure} measure
 */
export function medianRatio(runs, baseline, measure) {
  return median(
    baseline?.map(
      (base, round) => (runs?.[round]?.[measure] ?? Number.NaN) / (base[measure] ?? Number.NaN),
    ) ?? [],
  );
}

/** @type {(value: number, decimals: number, unit?: string) => string} */
export const show = (value, decimals, unit = "") =>
  Number.isNaN(value) ? "" : value.toFixed(decimals) + unit;

/** @type {(heads: string[], rows: string[][]) => string} */
export const markdownTable = (heads, rows) =>
  [heads, heads.map(() => "---"), ...rows].map((row) => `| ${row.join(" | ")} |\n`).join("");

/**
 * @param {Map<string, () => Promise<Figures>>} measurements
 * @param {number} rounds
 */
export async function inTurns(measurements, rounds) {
  /** @type {Record<string, Figures[]>} */
  const runs = {};
  for (let round = 1; round <= rounds; round++) {
    for (const [name, measurement] of measurements) {
      const figures = await measurement();
      say(
        `round ${round}, ${name}: prefill ${figures.prefill?.toFixed(1)}, decode ${figures.decode?.toFixed(1)}`,
      );
      runs[name] = [...(runs[name] ?? []), figures];
    }
  }
  return runs;
}

/**
 * Gives a Markdown table.
 * @param {Trial} trial
 * @param {Map<string, Runtime>} runtimes
 * @param {number} rounds
 */
export async function compare(trial, runtimes, rounds) {
  const runs = await inTurns(
    new Map([...runtimes].map(([name, runtime]) => [name, () => runtime(trial)])),
    rounds,
  );
  /** @type {(name: string, measure: Measure) => number} */
  const of = (name, measure) => median(runs[name]?.map((figures) => figures[measure]) ?? []);
  const bytes = statSync(trial.file).size;
  const bandwidth = of("native", "bandwidth");

  /** @type {(name: string, measure: Measure) => string} */
  const gain = (name, measure) => show(medianRatio(runs[name], runs[name + EARLIER], measure), 2, "x");
  const hasEarlier = [...runtimes.keys()].some((name) => name.endsWith(EARLIER));

  /** @type {Record<string, (name: string) => string>} */
  const columns = {
    "": (name) => name,
    Prefill: (name) => show(of(name, "prefill"), 1),
    "Prefill ratio": (name) => show(of(name, "prefill") / of(BASELINE, "prefill"), 2, "x"),
    Decode: (name) => show(of(name, "decode"), 1),
    "Decode ratio": (name) => show(of(name, "decode") / of(BASELINE, "decode"), 2, "x"),
    ...(hasEarlier && {
      "Prefill gain": (name) => gain(name, "prefill"),
      "Decode gain": (name) => gain(name, "decode"),
    }),
    Bandwidth: (name) => show((100 * of(name, "decode") * bytes) / bandwidth, 0, "%"),
    "p95 / p50": (name) => show(of(name, "jitter"), 2),
    "Warm start": (name) => show(of(name, "startMs"), 0, " ms"),
    "Peak MB": (name) => show(of(name, "peakBytes") / 1e6, 0),
    "First visit MB": (name) => show(of(name, "firstVisitPeakBytes") / 1e6, 0),
    "Cache MB": (name) => show(of(name, "cacheBytes") / 1e6, 0),
    "Task over 50 ms": (name) =>
      show(Math.max(...(runs[name] ?? []).map((figures) => figures.longestTaskMs ?? Number.NaN)), 0).replace(
        /^0$/,
        "none",
      ),
  };
  const rows = [...runtimes.keys()].map((name) => Object.values(columns).map((cell) => cell(name)));
  const title = `${basename(trial.file)}, ${show(bytes / 1e6, 0)} MB: ${trial.prompt} prompt tokens and then ${trial.tokens}, on ${trial.threads} thread(s)`;
  const measured = Number.isNaN(bandwidth) ? "" : `; memory bandwidth ${show(bandwidth / 1e9, 1)} GB/s`;
  return `${title}${measured}\n\n${markdownTable(Object.keys(columns), rows)}`;
}
