// Streams a completion from an OpenAI-compatible server, and assembles the same `Reply` that the device would
// give.

import type { GenerateOptions, Input, Reply, ToolCall, ToolCallPiece } from "../client/types.js";
import { toJson } from "../rpc/arguments.js";
import { MinnowError } from "../rpc/errors.js";
import { type Post, postForEvents, serverError } from "./events.js";
import { toRequest, withImageUrls, wrap } from "./request.js";
import { ensureCheckable, findMismatch } from "./validate.js";

export interface Server {
  url: string;
  model: string;
  headers: [string, string][];
  timeoutMs: number;
}

interface Delta {
  content?: string | null;
  reasoning_content?: string | null;
  reasoning?: string | null;
  tool_calls?: { index?: number; id?: string; function?: { name?: string; arguments?: string } }[] | null;
}

interface Chunk {
  choices?: { delta?: Delta | null; text?: string; finish_reason?: string | null }[];
  usage?: {
    prompt_tokens?: number;
    completion_tokens?: number;
    prompt_tokens_details?: { cached_tokens?: number } | null;
  } | null;
  error?: unknown;
}

function parse(text: string, what: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    throw new MinnowError("http", `${what} from the server is not JSON`);
  }
}

/**
 * Parses the calls' arguments. If the reply hit its token limit, the last call may be incomplete, and is then
 * dropped.
 */
function completeCalls(calls: ToolCallPiece[], isTruncated: boolean): ToolCall[] {
  return calls.flatMap(({ id, name, arguments: json }, index) => {
    const mayBeTruncated = isTruncated && index === calls.length - 1;
    try {
      return [{ id, name, arguments: parse(json || (mayBeTruncated ? "" : "{}"), "a tool call") }];
    } catch (error) {
      if (mayBeTruncated) return [];
      throw error;
    }
  });
}

/**
 * OpenAI's strict mode refuses a schema that has optional properties, or that allows others. The answer is checked in any
 * case, so such a schema is sent again without it.
 */
async function* eventsFor(post: Omit<Post, "body">, body: Record<string, unknown>): AsyncGenerator<string> {
  try {
    yield* postForEvents({ ...post, body: toJson(body) });
  } catch (error) {
    const format = body.response_format as { json_schema: object } | undefined;
    if (!format || !(error instanceof MinnowError && /answered 400: .*(schema|strict)/is.test(error.message)))
      throw error;
    const response_format = { ...format, json_schema: { ...format.json_schema, strict: false } };
    yield* postForEvents({ ...post, body: toJson({ ...body, response_format }) });
  }
}

/** A server may ignore a schema without saying so. */
function ensureFits(schema: unknown, value: unknown, what: string): void {
  const mismatch = findMismatch(schema, value);
  if (mismatch)
    throw new MinnowError("schema", `${what} from the server does not fit its schema: ${mismatch}`);
}

/** Any schemas in `options` must already be plain JSON Schema. */
export async function askServer(
  { url, model, headers, timeoutMs }: Server,
  input: Input,
  options: GenerateOptions,
  onText?: (text: string) => void,
): Promise<Reply> {
  const { path, body } = toRequest(await withImageUrls(input), options);
  const address = new URL(url);
  const began = performance.now();
  address.pathname = `${address.pathname.replace(/\/+$/, "")}/${path}`;
  const post = { url: address.href, headers, timeoutMs, signal: options.signal };
  const tools = options.tools?.map((tool) => wrap(tool).function) ?? [];
  for (const schema of [options.schema, ...tools.map((tool) => tool.parameters)]) ensureCheckable(schema);

  const calls = new Map<number, ToolCallPiece>();
  let text = "";
  let reasoning = "";
  let serverFinishReason = "";
  let firstAt: number | undefined;
  let lastAt: number | undefined;
  let counts: Chunk["usage"];
  for await (const event of eventsFor(post, { model, ...body })) {
    if (event === "[DONE]") break;
    const chunk = (parse(event, "an event") ?? {}) as Chunk;
    if (chunk.error) throw serverError("the server failed", chunk);
    const { delta, text: raw, finish_reason } = chunk.choices?.[0] ?? {};
    counts = chunk.usage ?? counts;
    serverFinishReason = finish_reason ?? serverFinishReason;
    const reasoningPiece = delta?.reasoning_content ?? delta?.reasoning ?? "";
    const piece = delta?.content ?? raw ?? "";
    if (reasoningPiece || piece || delta?.tool_calls?.length) lastAt = performance.now();
    firstAt ??= lastAt;
    reasoning += reasoningPiece;
    text += piece;
    if (reasoningPiece) options.onReasoning?.(reasoningPiece);
    if (piece) onText?.(piece);
    for (const { index = 0, id, function: part } of delta?.tool_calls ?? []) {
      // No common field asks a server for at most so many.
      if (!calls.has(index) && calls.size === options.maxToolCalls) continue;
      const call = calls.get(index) ?? {
        index,
        id: id ?? `call_${index}`,
        name: part?.name ?? "",
        arguments: "",
      };
      const more = part?.arguments ?? "";
      calls.set(index, { ...call, arguments: call.arguments + more });
      options.onToolCall?.({ ...call, arguments: more });
    }
  }
  if (serverFinishReason === "") throw new MinnowError("network", "the server's reply broke off");
  if (!["stop", "length", "tool_calls"].includes(serverFinishReason))
    throw new MinnowError("http", `the server ended the reply with "${serverFinishReason}"`);

  const toolCalls = completeCalls([...calls.values()], serverFinishReason === "length");
  const finishReason =
    serverFinishReason === "length" ? serverFinishReason : toolCalls.length > 0 ? "tool_calls" : "stop";
  for (const call of toolCalls) {
    const tool = tools.find(({ name }) => name === call.name);
    if (!tool)
      throw new MinnowError("schema", `the server called "${call.name}", which is not among the tools`);
    ensureFits(tool.parameters, call.arguments, `the call of ${call.name}`);
  }
  const answer = options.schema != null && finishReason === "stop" && { json: parse(text, "the answer") };
  if (answer) ensureFits(options.schema, answer.json, "the answer");
  const usage = {
    promptTokens: counts?.prompt_tokens ?? 0,
    cachedTokens: counts?.prompt_tokens_details?.cached_tokens ?? 0,
    completionTokens: counts?.completion_tokens ?? 0,
  };
  const rate = (tokens: number, ms: number) => (tokens > 0 && ms > 0 ? (1000 * tokens) / ms : 0);
  const firstTokenMs = (firstAt ?? performance.now()) - began;
  return {
    text,
    tokens: [],
    finishReason,
    ...answer,
    ...(reasoning && { reasoning }),
    ...(toolCalls.length > 0 && { toolCalls }),
    usage,
    timings: {
      firstTokenMs,
      prefillTokensPerSecond: rate(usage.promptTokens - usage.cachedTokens, firstTokenMs),
      decodeTokensPerSecond: rate(usage.completionTokens - 1, (lastAt ?? 0) - (firstAt ?? 0)),
    },
  };
}
