// minnow-llm/ai-sdk: a provider for Vercel's AI SDK.

import type {
  EmbeddingModelV3,
  LanguageModelV3,
  LanguageModelV3Content,
  LanguageModelV3GenerateResult,
  LanguageModelV3StreamPart,
  RerankingModelV3,
  TranscriptionModelV3,
} from "@ai-sdk/provider";
import { toRequest } from "./ai-sdk/request.js";
import { LazyModel } from "./client/lazy-model.js";
import { forward } from "./client/stream.js";
import type { GenerateOptions, LoadOptions, Message, Model, ModelSource, Reply } from "./client/types.js";
import { withoutQuery } from "./rpc/errors.js";
import { fromDataUrl } from "./rpc/images.js";
import { withAnySignal } from "./rpc/signals.js";

export interface Unloadable {
  /** Frees the model, unless it was given already loaded. The next call loads it again. */
  unload(): Promise<void>;
}

export interface MinnowProvider {
  /** Creates a language model. A source is loaded at the first call. */
  (model: ModelSource | Model, options?: LoadOptions): LanguageModelV3 & Unloadable;
  embeddingModel(model: ModelSource | Model, options?: LoadOptions): EmbeddingModelV3 & Unloadable;
  rerankingModel(model: ModelSource | Model, options?: LoadOptions): RerankingModelV3 & Unloadable;
  transcriptionModel(model: ModelSource | Model, options?: LoadOptions): TranscriptionModelV3 & Unloadable;
}

function identity(source: ModelSource | Model, lazy: LazyModel) {
  const modelId = typeof source === "string" ? withoutQuery(source) : "local";
  return { specificationVersion: "v3", provider: "minnow", modelId, unload: () => lazy.unload() } as const;
}

function finishOf({
  finishReason: raw,
  usage,
  toolCalls,
}: Reply): Pick<LanguageModelV3GenerateResult, "finishReason" | "usage"> {
  const { promptTokens: total, cachedTokens: cacheRead, completionTokens } = usage;
  return {
    // The SDK executes nothing after "length", but these calls are whole and valid.
    finishReason: { unified: toolCalls || raw === "tool_calls" ? "tool-calls" : raw, raw },
    usage: {
      inputTokens: { total, noCache: total - cacheRead, cacheRead, cacheWrite: undefined },
      outputTokens: { total: completionTokens, text: undefined, reasoning: undefined },
    },
  };
}

function callsOf({ toolCalls = [] }: Reply) {
  return toolCalls.map(
    (call) =>
      ({
        type: "tool-call",
        toolCallId: call.id,
        toolName: call.name,
        input: JSON.stringify(call.arguments),
      }) as const,
  );
}

async function streamParts(
  model: Model,
  messages: Message[],
  options: GenerateOptions,
  emit: (part: LanguageModelV3StreamPart) => void,
): Promise<void> {
  const open = new Map<string, "text" | "reasoning" | "tool-input">();
  const emitDelta = (kind: "text" | "reasoning", delta: string) => {
    if (!open.has(kind)) emit({ type: `${kind}-start`, id: kind });
    open.set(kind, kind);
    emit({ type: `${kind}-delta`, id: kind, delta });
  };
  const stream = model.stream(messages, {
    ...options,
    onReasoning: (delta) => emitDelta("reasoning", delta),
    onToolCall({ id, name, arguments: delta }) {
      if (!open.has(id)) emit({ type: "tool-input-start", id, toolName: name });
      open.set(id, "tool-input");
      emit({ type: "tool-input-delta", id, delta });
    },
  });
  const reply = await forward(stream, (piece) => emitDelta("text", piece));
  for (const [id, kind] of open) emit({ type: `${kind}-end`, id });
  for (const call of callsOf(reply)) emit(call);
  emit({ type: "finish", ...finishOf(reply) });
}

function languageModel(source: ModelSource | Model, loadOptions?: LoadOptions): LanguageModelV3 & Unloadable {
  const lazy = new LazyModel(source, loadOptions);
  return {
    ...identity(source, lazy),
    // The SDK downloads any URL that a provider does not claim, and no URL in a message is to be fetched.
    supportedUrls: { "*/*": [/^/] },
    async doGenerate(call) {
      const { messages, options, warnings } = toRequest(call);
      const reply = await (await lazy.get(options)).generate(messages, options);
      const content: LanguageModelV3Content[] = [
        { type: "reasoning", text: reply.reasoning ?? "" } as const,
        { type: "text", text: reply.text } as const,
      ].filter(({ text }) => text !== "");
      return { content: [...content, ...callsOf(reply)], ...finishOf(reply), warnings };
    },
    async doStream(call) {
      const { messages, options, warnings } = toRequest(call);
      const model = await lazy.get(options);
      const cancellation = new AbortController();
      const stream = new ReadableStream<LanguageModelV3StreamPart>({
        start(queue) {
          const emit = (part: LanguageModelV3StreamPart) =>
            void (cancellation.signal.aborted || queue.enqueue(part));
          emit({ type: "stream-start", warnings });
          void withAnySignal([options.signal, cancellation.signal], (signal) =>
            streamParts(model, messages, { ...options, signal }, emit),
          )
            // The SDK recognises an abort only if the stream fails with its reason.
            .catch((error: unknown) =>
              options.signal?.aborted ? Promise.reject(error) : emit({ type: "error", error }),
            )
            .then(
              () => cancellation.signal.aborted || queue.close(),
              (error: unknown) => queue.error(error),
            );
        },
        cancel: (reason) => cancellation.abort(reason),
      });
      return { stream };
    },
  };
}

function embeddingModel(
  source: ModelSource | Model,
  loadOptions?: LoadOptions,
): EmbeddingModelV3 & Unloadable {
  const lazy = new LazyModel(source, loadOptions);
  return {
    ...identity(source, lazy),
    maxEmbeddingsPerCall: undefined,
    supportsParallelCalls: false,
    async doEmbed({ values, abortSignal: signal, providerOptions }) {
      const model = await lazy.get({ signal });
      const vectors = await model.embed(values, { ...providerOptions?.minnow, ...(signal && { signal }) });
      return { embeddings: vectors.map((vector) => [...vector]), warnings: [] };
    },
  };
}

function rerankingModel(
  source: ModelSource | Model,
  loadOptions?: LoadOptions,
): RerankingModelV3 & Unloadable {
  const lazy = new LazyModel(source, loadOptions);
  return {
    ...identity(source, lazy),
    async doRerank({ query, documents, topN: topK, abortSignal: signal, providerOptions }) {
      const model = await lazy.get({ signal });
      const texts = documents.values.map((value) =>
        typeof value === "string" ? value : JSON.stringify(value),
      );
      const options = {
        ...providerOptions?.minnow,
        ...(topK !== undefined && { topK }),
        ...(signal && { signal }),
      };
      const ranked = await model.rerank(query, texts, options);
      return { ranking: ranked.map(({ index, score }) => ({ index, relevanceScore: score })), warnings: [] };
    },
  };
}

function transcriptionModel(
  source: ModelSource | Model,
  loadOptions?: LoadOptions,
): TranscriptionModelV3 & Unloadable {
  const lazy = new LazyModel(source, loadOptions);
  const named = identity(source, lazy);
  return {
    ...named,
    async doGenerate({ audio, abortSignal: signal, providerOptions }) {
      const timestamp = new Date();
      const model = await lazy.get({ signal });
      const file = typeof audio === "string" ? fromDataUrl(`data:;base64,${audio}`) : audio;
      const options = { ...providerOptions?.minnow, ...(signal && { signal }) };
      const { text, language, duration, segments } = await model.transcribe(file, options);
      return {
        text,
        segments: segments.map(({ start, end, text }) => ({ text, startSecond: start, endSecond: end })),
        language: language ?? undefined,
        durationInSeconds: duration,
        warnings: [],
        response: { timestamp, modelId: named.modelId },
      };
    },
  };
}

export const minnow: MinnowProvider = Object.assign(languageModel, {
  embeddingModel,
  rerankingModel,
  transcriptionModel,
});
