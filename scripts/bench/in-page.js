// What each browser runtime does. These functions are sent to the page as text.

/** @import { Figures, Trial } from "./compare.js" */
/** @typedef {Omit<Trial, "file"> & { url: string, fillOnly: boolean }} PageTrial */
/** @typedef {(trial: PageTrial) => Promise<Figures>} InPage */

/** @type {InPage} */
export async function minnow({ url, threads, prompt, tokens, fillOnly }) {
  // The browser reports only tasks of over 50 ms.
  let longestTaskMs = PerformanceObserver.supportedEntryTypes.includes("longtask") ? 0 : Number.NaN;
  new PerformanceObserver((list) => {
    longestTaskMs = Math.max(longestTaskMs, ...list.getEntries().map((task) => task.duration));
  }).observe({ type: "longtask" });
  /** @type {typeof import("../../www/build/benchmark.js")} */
  const { timePrompt, timeStart } = await import(`${location.origin}/build/benchmark.js`);
  const needed = prompt + tokens + 1;
  /** @type {import("../../dist/index.js").LoadOptions} */
  const options = { backend: "cpu", threads, ...(needed > 4096 && { contextLength: needed }) };
  // A version that refuses `draft: false` does not speculate by default.
  const [model, startMs] = await timeStart(url, { ...options, draft: false }).catch(() =>
    timeStart(url, options),
  );
  if (fillOnly) return { longestTaskMs };
  const loadedBytes = (await model.stats()).memoryBytes;
  const result = await timePrompt(model, prompt, {
    tokens,
    repeats: 1,
    signal: new AbortController().signal,
  });
  return {
    prefill: result.prefillTokensPerSecond,
    decode: result.decodeTokensPerSecond,
    jitter: result.betweenTokensMs.p95 / result.betweenTokensMs.p50,
    loadedBytes,
    cacheBytes: (await model.stats()).cacheBytes,
    startMs,
    longestTaskMs,
  };
}

/** @type {InPage} */
export async function wllama({ url, threads, prompt, tokens, fillOnly }) {
  const { Wllama } = await import(`${location.origin}/wllama/index.js`);
  const began = performance.now();
  const engine = new Wllama(
    { default: `${location.origin}/wllama/wasm/wllama.wasm` },
    { suppressNativeLog: true },
  );
  // Otherwise it may fetch another build from a CDN.
  engine.setCompat(null);
  await engine.loadModelFromUrl(url, {
    n_threads: threads,
    n_ctx: Math.max(4096, prompt + tokens + 1),
    n_gpu_layers: 0,
  });
  await engine.createCompletion({ prompt: "a", max_tokens: 1 });
  const startMs = performance.now() - began;
  if (fillOnly) return {};
  const { timings } = await engine.createCompletion({
    prompt: " the".repeat(prompt),
    max_tokens: tokens + 1,
    ignore_eos: true,
  });
  return { prefill: timings.prompt_per_second, decode: timings.predicted_per_second, startMs };
}
