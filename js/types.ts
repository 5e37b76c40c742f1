/// <reference lib="esnext.disposable" preserve="true" />

/**
 * A URL (any shard of a split model finds the rest), `hf:owner/repo[@revision][:QUANT or /file]`,
 * a `Blob` or `File`, or every shard as a list of URLs or of blobs.
 */
export type Source = string | URL | Blob | readonly (string | URL)[] | readonly Blob[];

export interface Progress {
  phase: "download" | "verify" | "load";
  /** Bytes. */
  loaded: number;
  /** Bytes. It grows with `loaded` if the server gives no size. */
  total: number;
}

export interface LoadOptions {
  /** The default, `"auto"`, takes a real GPU if one works, and otherwise the CPU. A named one never does that. */
  backend?: "auto" | "cpu" | "webgpu";
  /** Runs only the last so many layers on the GPU. Default: all that fit. */
  gpuLayers?: number;
  /** Default: the device's cores, up to 8. Without cross-origin isolation there is one thread. */
  threads?: number;
  /** Tokens of prompt and reply together. Default: the model's, up to 4,096. */
  contextLength?: number;
  /** Requests that run at once; others wait. Default: 4. */
  maxConcurrent?: number;
  /** Bytes, for each of the CPU and the GPU. It shortens the default context, and then splits the layers. */
  memoryLimit?: number;
  kvCache?: "f16";
  /** Jinja text that replaces the file's template. */
  chatTemplate?: string;
  /** The file's hex digest, or one for each shard. */
  sha256?: string | readonly string[];
  /** `false` keeps the model out of the origin's storage. */
  cache?: boolean;
  headers?: Record<string, string> | Headers | [string, string][];
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

export interface ModelInfo {
  architecture: string;
  parameters: number;
  contextLength: number;
  backend: "cpu" | "webgpu" | "hybrid";
  gpuLayers: number;
  threads: number;
  simd: "simd128" | "relaxed";
  /** Why the model runs on less than was asked for, or than the device could give. */
  fallbackReason?: string;
}

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string;
}

/** One user message, a conversation, or, with no template applied, a prompt or its tokens. */
export type Input = string | readonly Message[] | { prompt: string } | { tokens: ArrayLike<number> };

export interface GenerateOptions {
  /** Default: the rest of the context. */
  maxTokens?: number;
  /** 0 is greedy. Default: 0.7. */
  temperature?: number;
  /** 0 keeps every token. Default: 40. */
  topK?: number;
  /** Default: 0.95. */
  topP?: number;
  minP?: number;
  repeatPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  /** Added to the logits of these token ids. `-Infinity` bans one. */
  logitBias?: Readonly<Record<number, number>> | ReadonlyMap<number, number>;
  seed?: number;
  /** The reply ends before the first of these. */
  stop?: string | readonly string[];
  ignoreEos?: boolean;
  /** Reports each token's log-probability, with this many alternatives. */
  logprobs?: number;
  /** Passed to the chat template as `enable_thinking`. */
  thinking?: boolean;
  /** Whether to reuse, and keep, the cache of a prompt's start. Default: `true`. */
  cachePrompt?: boolean;
  signal?: AbortSignal;
}

export interface TokenLogprob {
  token: number;
  logprob: number;
}

export interface Reply {
  text: string;
  /** Without the end token. */
  tokens: number[];
  finishReason: "stop" | "length" | "tool_calls";
  logprobs?: (TokenLogprob & { top: TokenLogprob[] })[];
  usage: { promptTokens: number; cachedTokens: number; completionTokens: number };
  timings: { firstTokenMs: number; prefillTokensPerSecond: number; decodeTokensPerSecond: number };
}

/** Pieces of text, each of whole characters. Leaving a `for await` loop cancels the request. */
export type ReplyStream = ReadableStream<string> & AsyncIterable<string> & { readonly reply: Promise<Reply> };

export interface TokenizeOptions {
  /** Whether text such as `<|im_end|>` is read as a control token. */
  special?: boolean;
  bos?: boolean;
}

export interface EmbedOptions {
  /** Whether a text that is longer than the context loses its end. By default it is a `context-overflow`. */
  truncate?: boolean;
  signal?: AbortSignal;
}

export interface Stats {
  /** The size of the engine's wasm memory, which never shrinks. What is on the GPU is not in it. */
  memoryBytes: number;
  cacheBytes: number;
}

export interface Model extends AsyncDisposable {
  /** It can change if the GPU device is lost. */
  readonly info: Readonly<ModelInfo>;
  generate(input: Input, options?: GenerateOptions): Promise<Reply>;
  stream(input: Input, options?: GenerateOptions): ReplyStream;
  /** For embedding models: a vector of length 1 for each text, in order. */
  embed(texts: string | readonly string[], options?: EmbedOptions): Promise<Float32Array[]>;
  tokenize(text: string, options?: TokenizeOptions): Promise<number[]>;
  detokenize(tokens: ArrayLike<number>): Promise<string>;
  /** The prompt tokens that `generate` would use for this input. */
  countTokens(input: Input): Promise<number>;
  stats(): Promise<Stats>;
  /** Frees the workers and their memory. Requests in progress reject with `disposed`. */
  dispose(): Promise<void>;
}
