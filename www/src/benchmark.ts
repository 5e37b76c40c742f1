// Measures start-up, prefill and decode speed through the public interface. `npm run bench` uses this too.

import {
  type LoadOptions,
  load,
  MinnowError,
  type Model,
  type ModelInfo,
  type Reply,
  type Source,
} from "minnow-llm";

/**
 * Unless `repeats` is given, each prompt length runs until this much time has passed, or `MAX_RUNS` times.
 */
const BUDGET_MS = 15_000;
const MAX_RUNS = 5;
/** The longest context that `load` gives by default. */
const DEFAULT_CONTEXT = 4096;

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
  /** How the model ran at the end of these runs. A lost GPU can change it from one result to the next. */
  info: ModelInfo;
}

export interface Report {
  version: 2;
  userAgent: string;
  /** The engine settings that were asked for. */
  settings: LoadOptions;
  info: ModelInfo;
  /** From `load` to the first token, with the model already on this device. */
  warmStartMs: number;
  peakMemoryBytes: number;
  cacheBytes: number;
  /** `false` if the benchmark was cancelled, or failed. */
  isComplete: boolean;
  results: Result[];
}

export interface BenchmarkOptions {
  settings: LoadOptions;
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

/** `onRun` gets the result so far after each run. */
export async function timePrompt(
  model: Model,
  promptTokens: number,
  { tokens, repeats, signal }: Omit<BenchmarkOptions, "prompts" | "settings">,
  onRun?: (result: Result) => Promise<void>,
): Promise<Result> {
  // Biases towards one ASCII token. A token that is only part of a character emits no text, and would double
  // the measured gap.
  const logitBias = new Map((await model.tokenize("a")).map((token) => [token, 100]));
  const timings: Reply["timings"][] = [];
  const gaps: number[] = [];
  const result = (): Result => ({
    promptTokens,
    runs: timings.length,
    firstTokenMs: percentiles(timings.map((timing) => timing.firstTokenMs)),
    betweenTokensMs: percentiles(gaps),
    prefillTokensPerSecond: percentiles(timings.map((timing) => timing.prefillTokensPerSecond)).p50,
    decodeTokensPerSecond: percentiles(timings.map((timing) => timing.decodeTokensPerSecond)).p50,
    info: model.info,
  });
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
    await onRun?.(result());
  } while (
    repeats ? timings.length < repeats : timings.length < MAX_RUNS && performance.now() - began < BUDGET_MS
  );
  return result();
}

/** Unless the options give a context, starts the model with the longest, up to `wanted`, that it allows. */
async function startWithin(source: Source, wanted: number, options: LoadOptions): Promise<[Model, number]> {
  for (
    let contextLength = wanted;
    options.contextLength === undefined && contextLength > DEFAULT_CONTEXT;
    contextLength = 2 ** Math.ceil(Math.log2(contextLength) - 1)
  ) {
    try {
      return await timeStart(source, { ...options, contextLength });
    } catch (error) {
      if (!(error instanceof MinnowError && error.code === "invalid-argument")) throw error;
    }
  }
  return timeStart(source, options);
}

/** `show` gets the report whenever it grows, and the prompt length that is being timed. */
export async function benchmark(
  source: Source,
  options: BenchmarkOptions,
  show: (report: Report, timing?: number) => void,
): Promise<void> {
  const { settings, prompts, tokens, signal } = options;
  const wanted = Math.max(...prompts) + tokens + 1;
  const [model, warmStartMs] = await startWithin(source, wanted, { ...settings, draft: false, signal });
  try {
    const { info } = model;
    const longest = info.contextLength - tokens - 1;
    if (longest < 1)
      throw new Error(`The benchmark needs ${tokens + 2} tokens. Raise “Context” in Settings.`);
    const report: Report = {
      version: 2,
      userAgent: navigator.userAgent,
      settings,
      info,
      warmStartMs,
      peakMemoryBytes: 0,
      cacheBytes: 0,
      isComplete: false,
      results: [],
    };
    const update = async (timing: number) => {
      ({ memoryBytes: report.peakMemoryBytes, cacheBytes: report.cacheBytes } = await model.stats());
      show(report, timing);
    };
    // A prompt that would not fit is shortened.
    for (const length of new Set(prompts.map((prompt) => Math.min(prompt, longest)))) {
      const index = report.results.length;
      await update(length);
      await timePrompt(model, length, options, (result) => {
        report.results[index] = result;
        return update(length);
      });
    }
    show({ ...report, isComplete: true });
  } finally {
    await model.dispose();
  }
}
