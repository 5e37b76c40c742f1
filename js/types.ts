/// <reference lib="esnext.disposable" preserve="true" />

import type { OpenAiShapes } from "./openai-types.js";

/**
 * A URL (any shard of a split model finds the rest), `hf:owner/repo[@revision][:QUANT or /file]`,
 * a `Blob` or `File`, or every shard as a list of URLs or of blobs. In Node it may be a path.
 */
export type Source = string | URL | Blob | readonly (string | URL)[] | readonly Blob[];

/** A source, or anything that loads a model, such as a channel of minnow-llm/updates. */
export type ModelSource = Source | { load(options: LoadOptions): Promise<Model> };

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
  /** `"q8_0"` halves the cache's memory for almost no loss. Default: `"f16"`. */
  kvCache?: "f16" | "q8_0" | "q4_0";
  /** A smaller model of the same family that guesses the next tokens, or `"lookup"` to guess from the context. */
  draft?: Source;
  /** LoRA adapters in GGUF, by the names that requests choose them with. */
  adapters?: Readonly<Record<string, Source>>;
  /** Jinja text that replaces the file's template. */
  chatTemplate?: string;
  /** The file's hex digest, or one for each shard. */
  sha256?: string | readonly string[];
  /** `false` keeps the model out of the origin's storage. */
  cache?: boolean;
  /** The name to store the model under, in place of its URL. Use it where the URL has a token that changes. */
  cacheKey?: string;
  /** Replaces a stored model that has changed on the server, once the new one has loaded. If it does not, the stored one is used. */
  refresh?: boolean;
  headers?: Record<string, string> | Headers | [string, string][];
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

export interface Inspection {
  architecture: string;
  /** What is still to be fetched. */
  downloadBytes: number;
  cachedBytes: number;
  /** Weights, a full cache and buffers. */
  memoryBytes: number;
  contextLength: number;
  /** What a load would try first. */
  backend: "cpu" | "webgpu";
  /** Whether it fits `memoryLimit`, WebAssembly and the storage. A browser does not say how much memory is free. */
  fits: boolean;
  /** Why it does not. */
  reason?: string;
  /** For a stored model whose server answers: whether that has another version. */
  isStale?: boolean;
}

export interface StoredModel {
  id: string;
  /**
   * The `hf:` name, the `cacheKey`, `sha256:…` from a manifest, or the first URL with any secrets hidden, which `load` takes
   * too. An unfinished download has neither this nor `storedAt`.
   */
  source?: string;
  bytes: number;
  /** Milliseconds since 1970. */
  storedAt?: number;
  isComplete: boolean;
}

export interface Store {
  list(): Promise<StoredModel[]>;
  /** Downloads a model without loading it, and asks the browser to keep the origin's storage. */
  prefetch(source: Source, options?: LoadOptions): Promise<StoredModel>;
  /** Resolves to whether there was one. A model that is loaded keeps running. */
  remove(id: string): Promise<boolean>;
  usage(): Promise<{ modelBytes: number; originBytes: number; quotaBytes: number; isPersistent: boolean }>;
}

export interface ModelInfo {
  architecture: string;
  parameters: number;
  contextLength: number;
  backend: "cpu" | "webgpu" | "hybrid";
  gpuLayers: number;
  threads: number;
  simd: "simd128" | "relaxed";
  /** For a model from minnow-llm/updates. */
  version?: string;
  /** Why the model runs on less than was asked for, or than the device could give. */
  fallbackReason?: string;
}

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string;
  /** Only an assistant's message has these two. */
  reasoning?: string;
  toolCalls?: readonly ToolCall[];
  /** The call that a tool's message answers. */
  toolCallId?: string;
}

export type JsonSchema = boolean | { readonly [keyword: string]: unknown };

/** A schema of zod 4, ArkType or any library that follows standardschema.dev and can give JSON Schema. */
export interface StandardSchema {
  readonly "~standard": {
    readonly vendor: string;
    readonly jsonSchema: { input(options: { target: "draft-2020-12" }): Record<string, unknown> };
    readonly validate?: (value: unknown) => StandardResult | Promise<StandardResult>;
  };
}

export type StandardResult =
  | { readonly value: unknown; readonly issues?: undefined }
  | {
      readonly issues: readonly {
        readonly message: string;
        readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
      }[];
    };

export interface ToolDefinition {
  name: string;
  description?: string;
  /** The schema of an object. */
  parameters?: Exclude<JsonSchema, boolean> | StandardSchema;
}

/** It may be wrapped as in OpenAI's requests. */
export type Tool = ToolDefinition | { type: "function"; function: ToolDefinition };

export interface ToolCall {
  id: string;
  name: string;
  arguments: unknown;
}

export interface ToolCallPiece {
  /** Which of the reply's calls. */
  index: number;
  id: string;
  name: string;
  /** The next part of the arguments' JSON. */
  arguments: string;
}

/** What a conversation does when the context is full: leave its oldest turns out of the prompt, or fail with `context-overflow`. */
export type Overflow = "drop-oldest" | "error";

/** One user message, a conversation, or, with no template applied, a prompt or its tokens. */
export type Input = string | readonly Message[] | { prompt: string } | { tokens: ArrayLike<number> };

export interface GenerateOptions {
  /** Default: the rest of the context. */
  maxTokens?: number;
  /** 0 is greedy. Default: the model's, or 0.7. */
  temperature?: number;
  /** 0 keeps every token. Default: the model's, or 40. */
  topK?: number;
  /** Default: the model's, or 0.95. */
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
  /** The answer is JSON that fits this schema. */
  schema?: JsonSchema | StandardSchema;
  /** The whole answer matches this regular expression. */
  regex?: string;
  /** The answer fits this grammar, in Lark's syntax. */
  grammar?: string;
  tools?: readonly Tool[];
  /** Default: `"auto"`. */
  toolChoice?:
    | "auto"
    | "none"
    | "required"
    | { name: string }
    | { type: "function"; function: { name: string } };
  /** One of the names that `load` was given. */
  adapter?: string;
  /** Default: `"error"`, or the session's. */
  overflow?: Overflow;
  onReasoning?: (text: string) => void;
  onToolCall?: (piece: ToolCallPiece) => void;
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
  /** With `schema`, if the answer is whole. */
  json?: unknown;
  reasoning?: string;
  /** Those that are whole. */
  toolCalls?: ToolCall[];
  /** How many of the oldest messages after the system's the prompt left out, if any. */
  droppedMessages?: number;
  /** With a `draft`: how many guesses were checked, and how many were right. */
  speculation?: { draftedTokens: number; acceptedTokens: number };
  logprobs?: (TokenLogprob & { top: TokenLogprob[] })[];
  usage: { promptTokens: number; cachedTokens: number; completionTokens: number };
  timings: { firstTokenMs: number; prefillTokensPerSecond: number; decodeTokensPerSecond: number };
}

/** Pieces of text, each of whole characters. Leaving a `for await` loop cancels the request. */
export type ReplyStream<R extends Reply = Reply, Piece = string> = ReadableStream<Piece> &
  AsyncIterable<Piece> & { readonly reply: Promise<R> };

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
  /** Pages of 16 tokens. Those that are only kept for reuse are not `used`. */
  cachePages: { used: number; total: number };
  /** Pages that were kept for reuse and then given to other tokens, since the load. */
  evictedPages: number;
  /** Requests. */
  running: number;
  waiting: number;
  /** Of the last 1,024 of each. */
  firstTokenMs: Percentiles;
  betweenTokensMs: Percentiles;
}

export interface Percentiles {
  p50: number;
  p95: number;
  p99: number;
}

export interface SessionOptions {
  /** It replaces that of a saved history, as `tools` do. */
  system?: string;
  tools?: readonly Tool[];
  /** Default: `"drop-oldest"`. */
  overflow?: Overflow;
  /** A name under which the history and the cache outlive the page. */
  persist?: string;
}

/** A user's message, or any messages to add, such as tools' results. */
export type SessionInput = string | Message | readonly Message[];

/** Turns run one after another. One that fails or is aborted leaves the history as it was. */
export interface Session extends AsyncDisposable {
  /** All of them, whether or not they still fit the context. */
  readonly messages: readonly Message[];
  /** The tokens of the last turn's prompt and reply. */
  readonly tokenCount: number;
  generate(input: SessionInput, options?: GenerateOptions): Promise<Reply>;
  stream(input: SessionInput, options?: GenerateOptions): ReplyStream;
  /** A session that goes on from this history by itself, and shares its cache. It is not saved, unless told to be. */
  clone(changes?: SessionOptions): OpeningSession;
  /** Aborts its turns. What is saved stays. */
  dispose(): Promise<void>;
}

/** It can be used at once. Await it to see a saved history and the first token count. */
export type OpeningSession = Session & PromiseLike<Session>;

export interface SavedSession {
  name: string;
  /** Milliseconds since 1970. */
  savedAt: number;
  messageCount: number;
  tokenCount: number;
  bytes: number;
}

export interface SavedSessions {
  /** The latest first. */
  list(): Promise<SavedSession[]>;
  /** Resolves to whether there was one. */
  remove(name: string): Promise<boolean>;
}

export interface Model extends AsyncDisposable, OpenAiShapes {
  /** It can change if the GPU device is lost. */
  readonly info: Readonly<ModelInfo>;
  generate(input: Input, options?: GenerateOptions): Promise<Reply>;
  stream(input: Input, options?: GenerateOptions): ReplyStream;
  session(options?: SessionOptions): OpeningSession;
  /** For embedding models: a vector of length 1 for each text, in order. */
  embed(texts: string | readonly string[], options?: EmbedOptions): Promise<Float32Array[]>;
  tokenize(text: string, options?: TokenizeOptions): Promise<number[]>;
  detokenize(tokens: ArrayLike<number>): Promise<string>;
  /** The prompt tokens that `generate` would use for this input. */
  countTokens(input: Input, options?: Pick<GenerateOptions, "tools" | "thinking">): Promise<number>;
  stats(): Promise<Stats>;
  /** Frees the workers and their memory. Requests in progress reject with `disposed`. */
  dispose(): Promise<void>;
}
