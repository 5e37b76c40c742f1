// Measures start-up, prefill and decode speed through the public interface. `npm run bench` uses this too.

import { type LoadOptions, load, MinnowError, type Model, type ModelInfo, type Source } from "minnow-llm";

/**
 * Unless `repeats` is given, each prompt length runs until this much time has passed, or `MAX_RUNS` times.
 */
const BUDGET_MS = 15_000;
const MAX_RUNS = 5;

export interface Percentiles {
  p50: number;
  p95: number;
}

export interface Result {
  promptTokens: number;
  runs: number;
  firstTokenMs: Percentiles;
  betweenTokensMs: Percentiles;
  prefillTokensPerSecond: number;
  decodeTokensPerSecond: number;
}

export interface Report {
  version: 1;
  userAgent: string;
  info: ModelInfo;
  /** From `load` to the first token, with the download. */
  coldStartMs: number;
  /** The same, from the origin's storage. */
  warmStartMs: number;
  peakMemoryBytes: number;
  cacheBytes: number;
  results: Result[];
}

export type Backend = NonNullable<LoadOptions["backend"]>;

export interface BenchmarkOptions {
  backend?: Backend;
  prompts: number[];
  /** Tokens decoded after the first. */
  tokens: number;
  repeats?: number;
  signal: AbortSignal;
}

/** By nearest rank. */
function percentile(samples: number[], share: number): number {
  return samples.toSorted((a, b) => a - b)[Math.max(Math.ceil(share * samples.length), 1) - 1] ?? Number.NaN;
}

function percentiles(samples: number[]): Percentiles {
  return { p50: percentile(samples, 0.5), p95: percentile(samples, 0.95) };
}

/** The content does not affect speed, and every vocabulary has these ids. */
function promptOf(length: number): { tokens: number[] } {
  return { tokens: Array.from({ length }, (_, index) => 100 + ((index * 7919) % 151)) };
}

export async function timeStart(source: Source, options: LoadOptions): Promise<[Model, number]> {
  const began = performance.now();
  const model = await load(source, options);
  try {
    await model.generate(promptOf(1), { maxTokens: 1 });
  } catch (error) {
    await model.dispose();
    throw error;
  }
  return [model, performance.now() - began];
}

export async function timePrompt(
  model: Model,
  promptTokens: number,
  { tokens, repeats, signal }: Omit<BenchmarkOptions, "prompts">,
): Promise<Result> {
  // Biases towards one ASCII token. A token that is only part of a character emits no text, and would double
  // the measured gap.
  const logitBias = new Map((await model.tokenize("a")).map((token) => [token, 100]));
  const timings = [];
  const gaps: number[] = [];
  const began = performance.now();
  do {
    const stream = model.stream(promptOf(promptTokens), {
      maxTokens: tokens + 1,
      ignoreEos: true,
      cachePrompt: false,
      seed: 0,
      logitBias,
      signal,
    });
    let last: number | undefined;
    for await (const _ of stream) {
      const now = performance.now();
      if (last !== undefined) gaps.push(now - last);
      last = now;
    }
    timings.push((await stream.reply).timings);
  } while (
    repeats ? timings.length < repeats : timings.length < MAX_RUNS && performance.now() - began < BUDGET_MS
  );
  return {
    promptTokens,
    runs: timings.length,
    firstTokenMs: percentiles(timings.map((timing) => timing.firstTokenMs)),
    betweenTokensMs: percentiles(gaps),
    prefillTokensPerSecond: percentiles(timings.map((timing) => timing.prefillTokensPerSecond)).p50,
    decodeTokensPerSecond: percentiles(timings.map((timing) => timing.decodeTokensPerSecond)).p50,
  };
}

/** Starts the model with the longest context, up to `wanted`, that it allows. */
async function startWithin(
  source: Source,
  wanted: number,
  usual: number,
  options: LoadOptions,
): Promise<[Model, number]> {
  for (
    let contextLength = wanted;
    contextLength > usual;
    contextLength = 2 ** Math.ceil(Math.log2(contextLength) - 1)
  ) {
    try {
      return await timeStart(source, { contextLength, ...options });
    } catch (error) {
      if (!(error instanceof MinnowError && error.code === "invalid-argument")) throw error;
    }
  }
  return timeStart(source, options);
}

/** `show` gets the report so far, and the prompt length that comes next. */
export async function benchmark(
  source: Source,
  settings: BenchmarkOptions,
  show: (report: Report, next: number) => void,
): Promise<Report> {
  const { prompts, tokens, signal, backend = "auto" } = settings;
  const options = { backend, signal };
  const [cold, coldStartMs] = await timeStart(source, { cache: false, ...options });
  await cold.dispose();
  // This one fills the storage, if it is empty.
  await (await load(source, options)).dispose();
  const [model, warmStartMs] = await startWithin(
    source,
    Math.max(...prompts) + tokens + 1,
    cold.info.contextLength,
    options,
  );
  try {
    const { info } = model;
    const report: Report = {
      version: 1,
      userAgent: navigator.userAgent,
      info,
      coldStartMs,
      warmStartMs,
      peakMemoryBytes: 0,
      cacheBytes: 0,
      results: [],
    };
    const noteMemory = async () => {
      ({ memoryBytes: report.peakMemoryBytes, cacheBytes: report.cacheBytes } = await model.stats());
    };
    // A prompt that would not fit is shortened.
    for (const length of new Set(
      prompts.map((prompt) => Math.min(prompt, info.contextLength - tokens - 1)),
    )) {
      await noteMemory();
      show(report, length);
      report.results.push(await timePrompt(model, length, settings));
    }
    await noteMemory();
    return report;
  } finally {
    await model.dispose();
  }
}
