// Converts an AI SDK call into Minnow's messages and options.

import type {
  LanguageModelV3CallOptions,
  LanguageModelV3FilePart,
  LanguageModelV3Message,
  LanguageModelV3ToolResultOutput,
  SharedV3Warning,
} from "@ai-sdk/provider";
import type { ContentPart, GenerateOptions, ImagePart, Message, ToolCall } from "../client/types.js";
import { invalidArgument } from "../rpc/arguments.js";

function rejectPart(type: string): never {
  throw invalidArgument(`Minnow reads only text and a message's images, and a part has the type "${type}"`);
}

/** A string is base64. Version 7 of the SDK wraps the data in an object. */
function toImagePart({ data, mediaType }: LanguageModelV3FilePart): ImagePart {
  if (!/^image(\/|$)/.test(mediaType)) rejectPart(mediaType);
  const wrapped = data as { data?: typeof data; url?: URL };
  const image = wrapped.data ?? wrapped.url ?? data;
  return { type: "image", image: typeof image === "string" ? `data:${mediaType};base64,${image}` : image };
}

function resultText(output: LanguageModelV3ToolResultOutput): string {
  switch (output.type) {
    case "text":
    case "error-text":
      return output.value;
    case "json":
    case "error-json":
      return JSON.stringify(output.value);
    case "execution-denied":
      return output.reason ?? "The call was not allowed.";
    case "content":
      return output.value
        .map((part) => (part.type === "text" ? part.text : rejectPart(part.type)))
        .join("\n");
  }
}

function toMessages({ role, content }: LanguageModelV3Message): Message[] {
  if (role === "system") return [{ role, content }];
  const parts: ContentPart[] = [];
  const reasoningParts: string[] = [];
  const toolCalls: ToolCall[] = [];
  const results: Message[] = [];
  for (const part of content) {
    if (part.type === "text") parts.push({ type: "text", text: part.text });
    else if (part.type === "file") parts.push(toImagePart(part));
    else if (part.type === "reasoning") reasoningParts.push(part.text);
    else if (part.type === "tool-call")
      toolCalls.push({ id: part.toolCallId, name: part.toolName, arguments: part.input });
    else if (part.type === "tool-result")
      results.push({ role: "tool", content: resultText(part.output), toolCallId: part.toolCallId });
    else if (part.type !== "tool-approval-response") rejectPart((part as { type: string }).type);
  }
  const message: Message = {
    role,
    content: parts.every((part) => part.type === "text")
      ? parts.map(({ text }) => text).join(role === "user" ? "\n" : "")
      : parts,
    ...(reasoningParts.length > 0 && { reasoning: reasoningParts.join("") }),
    ...(toolCalls.length > 0 && { toolCalls }),
  };
  return role === "tool" ? results : [message, ...results];
}

/** The SDK's providers continue an assistant's message that comes last. */
function withPrefill(messages: Message[]): Message[] {
  const last = messages.at(-1);
  if (last?.role !== "assistant" || last.toolCalls) return messages;
  return [...messages.slice(0, -1), { ...last, prefix: true }];
}

function schemaOf(format: LanguageModelV3CallOptions["responseFormat"]): object | undefined {
  if (format?.type !== "json") return undefined;
  return { description: format.description, ...format.schema };
}

/** Version 7 of the SDK adds `reasoning`, and passes it to every provider. */
export function toRequest(call: LanguageModelV3CallOptions & { reasoning?: string }) {
  const { temperature, topP, topK, presencePenalty, frequencyPenalty, seed, responseFormat, toolChoice } =
    call;
  const warnings: SharedV3Warning[] = [];
  const tools = (call.tools ?? []).flatMap((tool) => {
    if (tool.type === "function")
      return { name: tool.name, description: tool.description, parameters: tool.inputSchema };
    warnings.push({ type: "unsupported", feature: `the provider's tool ${tool.id}` });
    return [];
  });
  const { reasoning = "provider-default" } = call;
  const thinking = reasoning === "provider-default" ? undefined : reasoning !== "none";
  if (thinking) {
    const details = `Reasoning is only on or off, so "${reasoning}" turns it on, if the model has it.`;
    warnings.push({ type: "compatibility", feature: "reasoning", details });
  }
  const options = {
    ...{ temperature, topP, topK, presencePenalty, frequencyPenalty, seed, tools, thinking },
    maxTokens: call.maxOutputTokens,
    stop: call.stopSequences,
    signal: call.abortSignal,
    schema: schemaOf(responseFormat),
    toolChoice: toolChoice?.type === "tool" ? { name: toolChoice.toolName } : toolChoice?.type,
    ...call.providerOptions?.minnow,
  } as GenerateOptions;
  return { messages: withPrefill(call.prompt.flatMap(toMessages)), options, warnings };
}
