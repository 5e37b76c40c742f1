// The benchmark view: runs the benchmark, and shows, plots and exports its results.

import type { Source } from "minnow-llm";
import { type Backend, benchmark, type Report, type Result } from "./benchmark.js";
import { create, describe, element, figure, megabytes } from "./page.js";

const DECODED_TOKENS = 64;

function row(result: Result): HTMLElement {
  const { firstTokenMs: first, betweenTokensMs: between } = result;
  const cells = [
    figure(result.promptTokens),
    figure(result.runs),
    `${figure(first.p50)} / ${figure(first.p95)}`,
    `${figure(between.p50, 1)} / ${figure(between.p95, 1)}`,
    figure(result.prefillTokensPerSecond, 1),
    figure(result.decodeTokensPerSecond, 1),
  ];
  return create("tr", ...cells.map((cell) => create("td", cell)));
}

function plot(title: string, results: Result[], measure: (result: Result) => number): HTMLElement {
  const max = Math.max(...results.map(measure));
  const bar = (result: Result) => {
    const meter = Object.assign(create("meter"), { max, value: measure(result), ariaHidden: "true" });
    return create(
      "div",
      create("span", figure(result.promptTokens)),
      meter,
      create("span", figure(measure(result), 1)),
    );
  };
  return create("figure", create("figcaption", title), ...results.map(bar));
}

function show(report: Report, note: string): void {
  const { results } = report;
  element("benchmark-status", HTMLElement).textContent =
    `Back end: ${report.info.backend}. ` +
    `Start to first token: ${figure(report.coldStartMs)} ms cold, ${figure(report.warmStartMs)} ms warm. ` +
    `Peak memory: ${megabytes(report.peakMemoryBytes)} of wasm, with a cache of ${megabytes(report.cacheBytes)}. ${note}`;
  element("results", HTMLTableElement).hidden = results.length === 0;
  element("rows", HTMLElement).replaceChildren(...results.map(row));
  const plots = [
    plot("Prefill, tokens/s, by prompt length", results, (result) => result.prefillTokensPerSecond),
    plot("Decode, tokens/s, by prompt length", results, (result) => result.decodeTokensPerSecond),
  ];
  element("plots", HTMLElement).replaceChildren(...(results.length > 0 ? plots : []));
}

function save(report: Report): void {
  const href = URL.createObjectURL(new Blob([JSON.stringify(report, null, 2)], { type: "application/json" }));
  Object.assign(create("a"), { href, download: "minnow-benchmark.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** `withSource` unloads the page's model, and calls back with its source and back end. */
export function setUpBenchmark(
  withSource: (run: (source: Source, backend: Backend) => Promise<void>) => Promise<void>,
): void {
  const form = element("benchmark-form", HTMLFormElement);
  const status = element("benchmark-status", HTMLElement);
  const start = element("run", HTMLButtonElement);
  const cancel = element("cancel", HTMLButtonElement);
  const exporter = element("export", HTMLButtonElement);

  async function run(
    source: Source,
    backend: Backend,
    prompts: number[],
    signal: AbortSignal,
  ): Promise<void> {
    status.textContent = "Timing start-up…";
    try {
      const report = await benchmark(
        source,
        { backend, prompts, tokens: DECODED_TOKENS, signal },
        (partial, next) => show(partial, `Timing a prompt of ${figure(next)}…`),
      );
      show(report, "Done.");
      exporter.onclick = () => save(report);
      exporter.disabled = false;
    } catch (error) {
      status.textContent = signal.aborted ? "Cancelled." : describe(error);
    }
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    const prompts = new FormData(form).getAll("prompt").map(Number);
    if (start.hidden) return;
    if (prompts.length === 0) {
      status.textContent = "Choose at least one prompt length.";
      return;
    }
    const controller = new AbortController();
    cancel.onclick = () => controller.abort();
    start.hidden = true;
    cancel.hidden = false;
    exporter.disabled = true;
    await withSource((source, backend) => run(source, backend, prompts, controller.signal));
    start.hidden = false;
    cancel.hidden = true;
  };
}
