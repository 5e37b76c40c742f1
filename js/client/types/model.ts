// A loaded model, and the types of its methods other than generation.

/// <reference lib="esnext.disposable" preserve="true" />

import type { OpenAiMethods } from "../openai-types.js";
import type { GenerateOptions, Input, Reply, ReplyStream } from "./generate.js";
import type { ModelInfo } from "./load.js";
import type { OpeningSession, SessionOptions } from "./session.js";
import type {
  AudioInput,
  ListenOptions,
  LiveAudio,
  LiveTranscript,
  TranscribeOptions,
  Transcript,
} from "./speech.js";

export interface TokenizeOptions {
  /** Whether text such as `<|im_end|>` is read as a control token. */
  special?: boolean;
  /** Whether to add the beginning-of-sequence token. */
  bos?: boolean;
}

export interface EmbedOptions {
  /**
   * Whether to truncate a text that is longer than the context. By default it fails with `context-overflow`.
   */
  truncate?: boolean;
  /** For Matryoshka models: keeps only so many of each vector's first values, and normalises those. */
  dimensions?: number;
  signal?: AbortSignal;
}

export interface RerankOptions {
  /** The most documents to return. By default, all. */
  topK?: number;
  /**
   * Whether to truncate a query and document that together are longer than the context. By default they fail
   * with `context-overflow`.
   */
  truncate?: boolean;
  signal?: AbortSignal;
}

export interface RankedDocument {
  /** Its place in the list that was given. */
  index: number;
  /** The log-odds that it is relevant. `1 / (1 + Math.exp(-score))` is the probability. */
  score: number;
}

export type ScoreOptions = Pick<
  GenerateOptions,
  "tools" | "thinking" | "adapter" | "overflow" | "cachePrompt" | "signal"
>;

export interface Classification<Label extends string = string> {
  label: Label;
  probability: number;
}

export interface ContinuationScore {
  /** The natural logarithm of the probability that the input continues with this text. */
  logprob: number;
  /** The token ids that were scored. */
  tokens: number[];
}

export interface Stats {
  /** The size of the engine's wasm memory, which never shrinks. It does not include GPU memory. */
  memoryBytes: number;
  /** The size of the KV cache. */
  cacheBytes: number;
  /** KV cache pages, of 16 tokens each. Pages that only the prefix cache holds do not count as `used`. */
  cachePages: { used: number; total: number };
  /** How many pages have been evicted from the prefix cache since the load. */
  evictedPages: number;
  /** How many requests are running. */
  running: number;
  /** How many requests are queued. */
  waiting: number;
  /** Time to first token, over the last 1,024 requests. */
  firstTokenMs: Percentiles;
  /** Inter-token latency, over the last 1,024 tokens. */
  betweenTokensMs: Percentiles;
}

export interface Percentiles {
  p50: number;
  p95: number;
  p99: number;
}

/** A loaded model. Concurrent requests are batched together. */
export interface Model extends AsyncDisposable, OpenAiMethods {
  /** How the model is running. It can change if the GPU device is lost. */
  readonly info: Readonly<ModelInfo>;
  generate(input: Input, options?: GenerateOptions): Promise<Reply>;
  stream(input: Input, options?: GenerateOptions): ReplyStream;
  session(options?: SessionOptions): OpeningSession;
  /** For embedding models: returns an L2-normalised vector for each text, in order. */
  embed(texts: string | readonly string[], options?: EmbedOptions): Promise<Float32Array[]>;
  /** For rerankers: scores each document's relevance to the query, and returns the best first. */
  rerank(query: string, documents: readonly string[], options?: RerankOptions): Promise<RankedDocument[]>;
  /** For speech models: writes down audio of any length. Samples must not change until it has settled. */
  transcribe(audio: AudioInput, options?: TranscribeOptions): Promise<Transcript>;
  /** For speech models: writes down live audio, such as a microphone's, until its track ends. */
  listen(audio: LiveAudio, options?: ListenOptions): LiveTranscript;
  tokenize(text: string, options?: TokenizeOptions): Promise<number[]>;
  detokenize(tokens: ArrayLike<number>): Promise<string>;
  /** The prompt tokens that `generate` would use for this input. */
  countTokens(input: Input, options?: GenerateOptions): Promise<number>;
  /** The text that the chat template makes of this input. */
  renderPrompt(input: Input, options?: GenerateOptions): Promise<string>;
  /**
   * How likely the reply is to start with each label, most likely first. The probabilities sum to 1. The
   * model does not see the labels, so name them in the input.
   */
  classify<const Label extends string>(
    input: Input,
    labels: readonly Label[],
    options?: ScoreOptions,
  ): Promise<Classification<Label>[]>;
  /** The log-probability of each continuation of the input, in the order given. */
  score(input: Input, continuations: readonly string[], options?: ScoreOptions): Promise<ContinuationScore[]>;
  stats(): Promise<Stats>;
  /** Frees the workers and their memory. Requests in progress reject with `disposed`. */
  dispose(): Promise<void>;
}
