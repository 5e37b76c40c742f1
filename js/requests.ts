// Sends one request to the worker, and hands its pieces to the caller as they come.

import { invalid, splitOptions, toJson } from "./arguments.js";
import type { Caller, Listeners } from "./caller.js";
import { observed } from "./observer.js";
import type { Methods } from "./protocol.js";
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

export function whenAborted(signal: AbortSignal): Promise<never> {
  return new Promise((_, reject) => {
    if (signal.aborted) reject(signal.reason);
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}

export interface Stream<Piece = string> {
  onText: (text: Piece) => void;
  signal: AbortSignal;
}

export function ensureListeners(onReasoning: unknown, onToolCall: unknown): void {
  if ([onReasoning, onToolCall].some((listener) => listener != null && typeof listener !== "function"))
    throw invalid("onReasoning and onToolCall must be functions");
}

export async function generate(
  caller: Caller,
  input: Input,
  options: GenerateOptions | undefined,
  stream?: Stream,
): Promise<Reply> {
  const [ownSignal, { onReasoning, onToolCall, ...rest }] = splitOptions(options);
  ensureListeners(onReasoning, onToolCall);
  const streams = Boolean(stream || onReasoning || onToolCall);
  const argument = { input: toJson(input), options: toJson(rest), streams };
  return withAnySignal([ownSignal, stream?.signal], (signal) =>
    sendRequest(caller, argument, { signal, onText: stream?.onText, onReasoning, onToolCall }),
  );
}

export function sendRequest(
  caller: Caller,
  argument: Methods["generate"][0],
  listeners: Listeners,
): Promise<Reply> {
  const isChat = argument.endpoint ? argument.endpoint === "chat" : !argument.input.startsWith("{");
  const outcome = caller.watch?.request(isChat ? "chat" : "text_completion");
  return observed(
    outcome,
    caller.call("generate", argument, listeners),
    ({ usage, timings, finishReason, speculation }) => ({
      usage,
      timings,
      finishReason,
      ...(speculation && { speculation }),
    }),
  );
}
