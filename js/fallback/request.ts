// Converts Minnow's input and options into the body of an OpenAI-compatible request.
//
// This is the inverse of the runtime's OpenAI parser (crates/runtime/src/openai). It cannot call the runtime,
// since the fallback must work where wasm does not load. tests/node/consistency.test.js sends these bodies
// through that parser.

import { withBlobs } from "../client/content.js";
import { onDemand } from "../client/on-demand.js";
import type { GenerateOptions, Input, Message, Tool } from "../client/types.js";
import { invalidArgument } from "../rpc/arguments.js";
import { imageParts, mapImages } from "../rpc/images.js";
import { withClosedObjects } from "./closed.js";

type Body = Record<string, unknown>;
type AllOptions = Required<GenerateOptions>;

const NO_FIELDS = () => ({});

/**
 * The request fields for each option. `undefined` marks an option that no common field expresses, or that
 * depends on the vocabulary.
 */
const FIELDS: { [Name in keyof AllOptions]: ((value: AllOptions[Name]) => Body) | undefined } = {
  maxTokens: (max_tokens) => ({ max_tokens }),
  temperature: (temperature) => ({ temperature }),
  topK: (top_k) => ({ top_k }),
  topP: (top_p) => ({ top_p }),
  minP: (min_p) => ({ min_p }),
  // llama-server knows the first name, and vLLM the second.
  repeatPenalty: (penalty) => ({ repeat_penalty: penalty, repetition_penalty: penalty }),
  presencePenalty: (presence_penalty) => ({ presence_penalty }),
  frequencyPenalty: (frequency_penalty) => ({ frequency_penalty }),
  seed: (seed) => ({ seed }),
  stop: (stop) => ({ stop }),
  ignoreEos: (ignore_eos) => ({ ignore_eos }),
  thinking: (enable_thinking) => ({ chat_template_kwargs: { enable_thinking } }),
  schema: (schema) => ({
    response_format: {
      type: "json_schema",
      json_schema: { name: "answer", strict: true, schema: schema === true ? {} : withClosedObjects(schema) },
    },
  }),
  tools: (tools) => (tools.length > 0 ? { tools: tools.map(toServerTool) } : {}),
  toolChoice: (choice) => ({
    tool_choice:
      typeof choice === "object" && "name" in choice ? { type: "function", function: choice } : choice,
  }),
  maxToolCalls: (most) => (most === 1 ? { parallel_tool_calls: false } : {}),
  showSchema: NO_FIELDS,
  cachePrompt: NO_FIELDS,
  overflow: NO_FIELDS,
  imageTokens: NO_FIELDS,
  onReasoning: NO_FIELDS,
  onToolCall: NO_FIELDS,
  onProgress: NO_FIELDS,
  signal: NO_FIELDS,
  adapter: undefined,
  grammar: undefined,
  logitBias: undefined,
  logprobs: undefined,
  regex: undefined,
  tokenHealing: undefined,
};

export function wrap(tool: Tool): Extract<Tool, { type: "function" }> {
  return "function" in tool ? tool : { type: "function", function: tool };
}

function toServerTool(tool: Tool) {
  const definition = wrap(tool).function;
  return {
    type: "function",
    function: { ...definition, parameters: withClosedObjects(definition.parameters) },
  };
}

function toMessage(message: Message): Body {
  if (typeof message?.role !== "string") throw invalidArgument("each message must have a role");
  const { role, content, reasoning, toolCalls = [], toolCallId } = message;
  const calls = toolCalls.map(({ id, name, arguments: values }) => ({
    id,
    type: "function",
    function: { name, arguments: typeof values === "string" ? values : JSON.stringify(values) },
  }));
  return {
    role,
    content,
    reasoning_content: reasoning,
    tool_calls: calls.length > 0 ? calls : undefined,
    tool_call_id: toolCallId,
  };
}

/** The input with its image parts in OpenAI's shape, as data URLs. */
export async function withImageUrls(input: Input): Promise<Input> {
  if (!Array.isArray(input) || imageParts(input).length === 0) return input;
  const { toDataUrl } = await onDemand.imageFiles();
  const files = imageParts(await withBlobs(input));
  const urls = await Promise.all(files.map(({ image }) => toDataUrl(image as Blob)));
  return mapImages(input, () => ({ type: "image_url", image_url: { url: urls.shift() } }));
}

function setOptions(options: GenerateOptions): [keyof AllOptions, never][] {
  const entries = Object.entries(options).filter(([, value]) => value != null);
  const unknown = entries.find(([name]) => !Object.hasOwn(FIELDS, name));
  if (unknown) throw invalidArgument(`unknown option "${unknown[0]}"`);
  return entries as [keyof AllOptions, never][];
}

/** Names the input or option that cannot be sent to a server, if there is one. */
export function deviceOnly(input: Input, options: GenerateOptions): string | undefined {
  const { tokens, suffix } = Object(input) as { tokens?: unknown; suffix?: unknown };
  if (tokens != null) return "tokens";
  // A server that lacks either of these may ignore it, and answer something else.
  if (suffix != null) return "suffix";
  if (Array.isArray(input) && input.at(-1)?.prefix) return "prefix";
  return setOptions(options).find(([name]) => !FIELDS[name])?.[0];
}

export function toRequest(input: Input, options: GenerateOptions): { path: string; body: Body } {
  const { maxToolCalls } = options;
  if (maxToolCalls != null && !(Number.isInteger(maxToolCalls) && maxToolCalls > 0))
    throw invalidArgument("maxToolCalls must be a whole number, 1 or more");
  // No sampling defaults are added: hosted reasoning models reject a request that has any sampling option.
  const body: Body = { stream: true, stream_options: { include_usage: true } };
  for (const [name, value] of setOptions(options)) Object.assign(body, FIELDS[name]?.(value));
  if (!body.tools) {
    delete body.tool_choice;
    delete body.parallel_tool_calls;
  } else if (typeof body.tool_choice === "object") {
    // Not every server takes a named tool choice. Offering only that tool and requiring a call is equivalent.
    const { name } = (body.tool_choice as { function: { name: string } }).function;
    body.tools = options.tools?.map(toServerTool).filter((tool) => tool.function.name === name);
    if ((body.tools as Tool[]).length === 0)
      throw invalidArgument(`toolChoice names "${name}", which is not among the tools`);
    body.tool_choice = "required";
  }
  const messages = typeof input === "string" ? [{ role: "user", content: input } as const] : input;
  if (Array.isArray(messages))
    return { path: "chat/completions", body: { ...body, messages: messages.map(toMessage) } };
  const prompt = (input as { prompt?: unknown } | null)?.prompt;
  if (typeof prompt !== "string")
    throw invalidArgument("the input must be a string, a list of messages, or { prompt }");
  return { path: "completions", body: { ...body, prompt } };
}
