// Sends one generation request to the worker, and passes its streamed output to the app's listeners.

import { invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { Listeners, RpcClient } from "../rpc/client.js";
import type { WithImages } from "../rpc/images.js";
import type { RpcMethods } from "../rpc/protocol.js";
import { withAnySignal } from "../rpc/signals.js";
import { splitImages } from "./content.js";
import { observed } from "./observer.js";
import { resolveSchemas } from "./schemas.js";
import type { GenerateOptions, Input, Message, Reply } from "./types.js";

/** The producer's side of a `ReplyStream`. `signal` aborts when the reader cancels. */
export interface Stream<Piece = string> {
  onText: (text: Piece) => void;
  signal: AbortSignal;
}

export function ensureListeners(options: GenerateOptions): void {
  for (const name of ["onReasoning", "onToolCall", "onProgress"] as const)
    if (options[name] != null && typeof options[name] !== "function")
      throw invalidArgument(`${name} must be a function`);
}

/** Makes a call that has an input. It is made at once unless there are images to read, so calls keep their order. */
export async function withInput<T>(
  input: Input,
  call: (argument: { input: string } & WithImages) => Promise<T>,
): Promise<T> {
  if (!Array.isArray(input)) return call({ input: toJson(input) });
  // An app's `metadata` may be large, or not plain data, and the runtime has no use for it.
  const withoutMetadata = (message: Message) =>
    message?.metadata ? { ...message, metadata: null } : message;
  const [messages, images] = splitImages(input.map(withoutMetadata));
  // The messages may be refused first.
  images?.catch(() => undefined);
  return call({ input: toJson(messages), images: images && (await images) });
}

/** The options of a call that builds a prompt and streams nothing. It may be given those of `generate`. */
export function promptOptionsJson(options: GenerateOptions | undefined): string {
  const [, { onReasoning: _onReasoning, onToolCall: _onToolCall, onProgress: _onProgress, ...rest }] =
    splitOptions(options);
  return toJson(resolveSchemas(rest)[0]);
}

/** `countTokens` or `renderPrompt`. */
export async function askAboutPrompt<M extends "countTokens" | "renderPrompt">(
  rpc: RpcClient,
  method: M,
  input: Input,
  given: GenerateOptions | undefined,
): Promise<RpcMethods[M][1]> {
  const options = promptOptionsJson(given);
  // Only images can make it slow.
  return withInput(input, (sent) =>
    rpc.call(
      method,
      { ...sent, options },
      { signal: sent.images && given?.signal, onProgress: given?.onProgress },
    ),
  );
}

export async function generate(
  rpc: RpcClient,
  input: Input,
  options: GenerateOptions | undefined,
  stream?: Stream,
): Promise<Reply> {
  const [ownSignal, given] = splitOptions(options);
  ensureListeners(given);
  const { onReasoning, onToolCall, onProgress, ...rest } = given;
  const listeners = { onText: stream?.onText, onReasoning, onToolCall, onProgress };
  const streams = Boolean(stream || onReasoning || onToolCall);
  const [resolved, check] = resolveSchemas(rest);
  const argument = { options: toJson(resolved), streams };
  const reply = await withAnySignal([ownSignal, stream?.signal], (signal) =>
    withInput(input, (sent) => sendRequest(rpc, { ...sent, ...argument }, { signal, ...listeners })),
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
