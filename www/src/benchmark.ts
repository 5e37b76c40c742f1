// Times a model through the public interface. `npm run bench` uses this too.

import { type LoadOptions, load, MinnowError, type Model, type ModelInfo, type Source } from "minnow-llm";

/** Unless the count is given, a length is run until this much time has passed, or this often. */
const BUDGET_MS = 15_000;
const MOST_RUNS = 5;

export interface Spread {
  p50: number;
  p95: number;
}

export interface Result {
  promptTokens: number;
  runs: number;
  firstTokenMs: Spread;
  betweenTokensMs: Spread;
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

export interface Plan {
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

function spread(samples: number[]): Spread {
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
  { tokens, repeats, signal }: Omit<Plan, "prompts">,
): Promise<Result> {
  // A token that is part of a character gives no piece, and would pass for a gap twice as long.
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
    repeats ? timings.length < repeats : timings.length < MOST_RUNS && performance.now() - began < BUDGET_MS
  );
  return {
    promptTokens,
    runs: timings.length,
    firstTokenMs: spread(timings.map((timing) => timing.firstTokenMs)),
    betweenTokensMs: spread(gaps),
    prefillTokensPerSecond: spread(timings.map((timing) => timing.prefillTokensPerSecond)).p50,
    decodeTokensPerSecond: spread(timings.map((timing) => timing.decodeTokensPerSecond)).p50,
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
  plan: Plan,
  show: (report: Report, next: number) => void,
): Promise<Report> {
  const { prompts, tokens, signal, backend = "auto" } = plan;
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
      report.results.push(await timePrompt(model, length, plan));
    }
    await noteMemory();
    return report;
  } finally {
    await model.dispose();
  }
}
