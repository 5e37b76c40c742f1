// Sends one generation request to the worker, and passes its streamed output to the app's listeners.

import { invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { Listeners, RpcClient } from "../rpc/client.js";
import type { RpcMethods } from "../rpc/protocol.js";
import { withAnySignal } from "../rpc/signals.js";
import { observed } from "./observer.js";
import { resolveSchemas } from "./schemas.js";
import type { GenerateOptions, Input, Reply } from "./types.js";

/** The producer's side of a `ReplyStream`. `signal` aborts when the reader cancels. */
export interface Stream<Piece = string> {
  onText: (text: Piece) => void;
  signal: AbortSignal;
}

export function ensureListeners(onReasoning: unknown, onToolCall: unknown): void {
  if ([onReasoning, onToolCall].some((listener) => listener != null && typeof listener !== "function"))
    throw invalidArgument("onReasoning and onToolCall must be functions");
}

export async function generate(
  rpc: RpcClient,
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
    sendRequest(rpc, argument, { signal, onText: stream?.onText, onReasoning, onToolCall }),
  );
  return check(reply);
}

/** Makes the call, and reports it to telemetry. */
export function sendRequest(
  rpc: RpcClient,
  argument: RpcMethods["generate"][0],
  listeners: Listeners,
): Promise<Reply> {
  const isChat = argument.endpoint ? argument.endpoint !== "text" : !argument.input.startsWith("{");
  const outcome = rpc.observer?.request(isChat ? "chat" : "text_completion");
  return observed(
    outcome,
    rpc.call("generate", argument, listeners),
    ({ usage, timings, finishReason, speculation }) => ({
      usage,
      timings,
      finishReason,
      ...(speculation && { speculation }),
    }),
  );
}
