// The Benchmark view: runs the benchmark, and shows, plots and exports its results.

import { benchmark, type Report, type Result } from "./benchmark.js";
import { explain } from "./errors.js";
import type { CurrentModel } from "./models/current.js";
import { nameOf, processorOf, sourceOf } from "./models/describe.js";
import { create, element, figure, megabytes, onSubmit, styled } from "./page.js";
import { loadOptions } from "./settings.js";

const DECODED_TOKENS = 64;

function row({ promptTokens, runs, firstTokenMs: first, betweenTokensMs: between }: Result): HTMLElement {
  const cells = [
    figure(promptTokens),
    figure(runs),
    `${figure(first.p50)} / ${figure(first.p95)}`,
    `${figure(between.p50, 1)} / ${figure(between.p95, 1)}`,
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
      create("strong", figure(measure(result), max < 1000 ? 1 : 0)),
    );
  };
  return styled("figure", "card", create("figcaption", title), ...results.map(bar));
}

function showReport({ info, warmStartMs, peakMemoryBytes, cacheBytes, results }: Report): void {
  const facts = Object.entries({
    "Runs on": processorOf(info),
    "Start to first token": `${figure(warmStartMs)} ms`,
    "Peak wasm memory": megabytes(peakMemoryBytes),
    "KV cache": megabytes(cacheBytes),
  });
  element("summary", HTMLElement).replaceChildren(
    ...facts.map(([name, value]) => create("div", create("dt", name), create("dd", value))),
  );
  element("results", HTMLTableElement).hidden = results.length === 0;
  element("rows", HTMLElement).replaceChildren(...results.map(row));
  const plots = [
    plot("Prefill in tokens/s, by prompt length", results, (result) => result.prefillTokensPerSecond),
    plot("Decode in tokens/s, by prompt length", results, (result) => result.decodeTokensPerSecond),
  ];
  element("plots", HTMLElement).replaceChildren(...(results.length > 0 ? plots : []));
}

function save(report: object): void {
  const href = URL.createObjectURL(new Blob([JSON.stringify(report, null, 2)], { type: "application/json" }));
  Object.assign(create("a"), { href, download: "minnow-benchmark.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function setUpBenchmark(current: CurrentModel): void {
  const form = element("benchmark-form", HTMLFormElement);
  const status = element("benchmark-status", HTMLElement);
  const start = element("run", HTMLButtonElement);
  const cancel = element("cancel", HTMLButtonElement);
  const exporter = element("export", HTMLButtonElement);

  function say(text: string, className = ""): void {
    Object.assign(status, { textContent: text, className });
  }

  function setRunning(isRunning: boolean): void {
    const [shown, hidden] = isRunning ? [cancel, start] : [start, cancel];
    shown.hidden = false;
    if (document.activeElement === hidden) shown.focus();
    hidden.hidden = true;
  }

  onSubmit(form, async () => {
    const prompts = new FormData(form).getAll("prompt").map(Number);
    if (start.hidden) return;
    if (prompts.length === 0) return say("Choose at least one prompt length.", "error");
    if (!current.choice) return say("Choose a model in Models first.", "error");
    setRunning(true);
    say("Starting the model…");
    cancel.onclick = () => current.cancel();
    await current.lend(async (choice, signal) => {
      try {
        const options = { settings: loadOptions(), prompts, tokens: DECODED_TOKENS, signal };
        await benchmark(sourceOf(choice).source, options, (report, timing) => {
          showReport(report);
          say(timing === undefined ? "Done." : `Timing a prompt of ${figure(timing)} tokens…`);
          exporter.onclick = () => save({ model: nameOf(choice), ...report });
          exporter.disabled = false;
        });
      } catch (error) {
        if (signal.aborted) say("Cancelled.");
        else say(explain(error), "error");
      }
    });
    setRunning(false);
  });
}
