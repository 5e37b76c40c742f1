// Sends one request to the worker, and hands its pieces to the caller as they come.

import { invalid, splitOptions, toJson } from "./arguments.js";
import type { Caller, Listeners } from "./caller.js";
import { observed } from "./observer.js";
import type { Methods } from "./protocol.js";
import { resolveSchemas } from "./schemas.js";
import { withAnySignal } from "./signals.js";
import type { GenerateOptions, Input, Reply } from "./types.js";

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
  const [resolved, check] = resolveSchemas(rest);
  const argument = { input: toJson(input), options: toJson(resolved), streams };
  const reply = await withAnySignal([ownSignal, stream?.signal], (signal) =>
    sendRequest(caller, argument, { signal, onText: stream?.onText, onReasoning, onToolCall }),
  );
  return check(reply);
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
