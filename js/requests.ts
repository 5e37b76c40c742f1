// Sends one request to the worker, and hands its pieces to the caller as they come.

import { invalid, splitOptions, toJson } from "./arguments.js";
import type { Connection } from "./connection.js";
import { observed } from "./observer.js";
import type { GenerateOptions, Input, Reply } from "./types.js";

/** Runs `work` with a signal that aborts when any of `signals` does. */
export async function withAnySignal<T>(
  signals: (AbortSignal | undefined)[],
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const controller = new AbortController();
  const check = () => {
    const aborted = signals.find((signal) => signal?.aborted);
    if (aborted) controller.abort(aborted.reason);
  };
  check();
  for (const signal of signals) signal?.addEventListener("abort", check);
  try {
    return await work(controller.signal);
  } finally {
    for (const signal of signals) signal?.removeEventListener("abort", check);
  }
}

export interface Stream {
  onText: (text: string) => void;
  signal: AbortSignal;
}

export async function generate(
  connection: Connection,
  input: Input,
  options: GenerateOptions | undefined,
  stream?: Stream,
): Promise<Reply> {
  const [ownSignal, { onReasoning, onToolCall, ...rest }] = splitOptions(options);
  if ([onReasoning, onToolCall].some((listener) => listener != null && typeof listener !== "function"))
    throw invalid("onReasoning and onToolCall must be functions");
  const streams = Boolean(stream || onReasoning || onToolCall);
  const argument = { input: toJson(input), options: toJson(rest), streams };
  const outcome = connection.watch?.request(
    typeof input === "string" || Array.isArray(input) ? "chat" : "text_completion",
  );
  const replying = withAnySignal([ownSignal, stream?.signal], (signal) =>
    connection.call("generate", argument, { signal, onText: stream?.onText, onReasoning, onToolCall }),
  );
  return observed(outcome, replying, ({ usage, timings, finishReason, speculation }) => ({
    usage,
    timings,
    finishReason,
    ...(speculation && { speculation }),
  }));
}
