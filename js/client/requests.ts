// Sends one generation request to the worker, and passes its streamed output to the app's listeners.

import { invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { Listeners, RpcClient } from "../rpc/client.js";
import type { RpcMethods } from "../rpc/protocol.js";
import { withAnySignal } from "../rpc/signals.js";
import { observed } from "./observer.js";
import { resolveSchemas } from "./schemas.js";
import type { GenerateOptions, Input, Message, Reply } from "./types.js";

/** The producer's side of a `ReplyStream`. `signal` aborts when the reader cancels. */
export interface Stream<Piece = string> {
  onText: (text: Piece) => void;
  signal: AbortSignal;
}

export function ensureListeners(onReasoning: unknown, onToolCall: unknown): void {
  if ([onReasoning, onToolCall].some((listener) => listener != null && typeof listener !== "function"))
    throw invalidArgument("onReasoning and onToolCall must be functions");
}

/** An app's `metadata` may be large, or not plain data, and the runtime has no use for it. */
export function inputJson(input: Input): string {
  const withoutMetadata = (message: Message) =>
    message?.metadata ? { ...message, metadata: null } : message;
  return toJson(Array.isArray(input) ? input.map(withoutMetadata) : input);
}

/** The options of a call that builds a prompt and streams nothing. It may be given those of `generate`. */
export function promptOptionsJson(options: GenerateOptions | undefined): string {
  const [, { onReasoning: _onReasoning, onToolCall: _onToolCall, ...rest }] = splitOptions(options);
  return toJson(resolveSchemas(rest)[0]);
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
  const argument = { input: inputJson(input), options: toJson(resolved), streams };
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
