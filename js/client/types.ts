// The package's public types. Their doc comments are what users see in an editor.

/// <reference lib="esnext.disposable" preserve="true" />

import type { OpenAiMethods } from "./openai-types.js";

/**
 * Where a model comes from: a URL (for a split model, that of any shard),
 * `hf:owner/repo[@revision][:QUANT or /file]`, a `Blob` or `File`, or a list of every shard's URL or blob. In
 * Node it may also be a path.
 */
export type Source = string | URL | Blob | readonly (string | URL)[] | readonly Blob[];

/** A source, or anything that loads a model, such as a channel of minnow-llm/updates. */
export type ModelSource = Source | { load(options: LoadOptions): Promise<Model> };

export interface Progress {
  phase: "download" | "verify" | "load";
  /** Bytes. */
  loaded: number;
  /** Bytes. It grows with `loaded` if the server sends no size. */
  total: number;
}

export interface LoadOptions {
  /**
   * The default, `"auto"`, uses a hardware GPU if one works, and otherwise the CPU. A named back end never
   * falls back.
   */
  backend?: "auto" | "cpu" | "webgpu";
  /** How many layers to offload to the GPU, counted from the last. Default: all that fit. */
  gpuLayers?: number;
  /** Default: the device's cores, up to 8. Without cross-origin isolation there is one thread. */
  threads?: number;
  /** The most tokens in a prompt and its reply together. Default: the model's, up to 4,096. */
  contextLength?: number;
  /** How many requests are batched together; the others wait. Default: 4. */
  maxConcurrent?: number;
  /**
   * A limit in bytes, applied to the CPU and to the GPU separately. To meet it, Minnow first shortens the
   * default context, and then splits the layers between them.
   */
  memoryLimit?: number;
  /** The KV cache's type. `"q8_0"` halves its memory for almost no loss of quality. Default: `"f16"`. */
  kvCache?: "f16" | "q8_0" | "q4_0";
  /**
   * Turns on speculative decoding. Draft tokens come from this smaller model of the same family, or with
   * `"lookup"` from the context.
   */
  draft?: Source;
  /** LoRA adapters in GGUF, by name. A request selects one with `adapter`. */
  adapters?: Readonly<Record<string, Source>>;
  /** A Jinja chat template that replaces the one in the file. */
  chatTemplate?: string;
  /** The file's expected SHA-256 in hex, or one for each shard. */
  sha256?: string | readonly string[];
  /** `false` keeps the model out of the origin's storage. */
  cache?: boolean;
  /** The name to store the model under, in place of its URL. Use it where the URL has a token that changes. */
  cacheKey?: string;
  /**
   * Checks the server for a newer file, which replaces the stored one once it has loaded. If it fails to
   * load, the stored one is used.
   */
  refresh?: boolean;
  /** HTTP headers for the download, such as `Authorization`. */
  headers?: Record<string, string> | Headers | [string, string][];
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

export interface Inspection {
  architecture: string;
  /** The bytes that are still to be downloaded. */
  downloadBytes: number;
  /** The bytes that are already stored. */
  cachedBytes: number;
  /** The memory for the weights, a full KV cache and compute buffers. */
  memoryBytes: number;
  contextLength: number;
  /** The back end that `load` would try first. */
  backend: "cpu" | "webgpu";
  /**
   * Whether the model fits `memoryLimit`, WebAssembly's address space and the storage quota. Browsers do not
   * report free memory, so that is not checked.
   */
  fits: boolean;
  /** Why the model does not fit. */
  reason?: string;
  /** Whether the server has another version of a stored model. Absent if the server does not answer. */
  isStale?: boolean;
}

export interface StoredModel {
  id: string;
  /**
   * The `hf:` name, the `cacheKey`, `sha256:…` for a file from a manifest, or the first URL with any secrets
   * hidden, which `load` also accepts. An unfinished download has no `source` or `storedAt`.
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
  /** Resolves to whether the model was stored. A model that is loaded keeps running. */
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
  /** The release's version, for a model from minnow-llm/updates. */
  version?: string;
  /** Why a fallback is in use, such as the CPU in place of the GPU, fewer threads, or an older version. */
  fallbackReason?: string;
}

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string;
  /** The model's reasoning. Like `toolCalls`, it is only for an assistant's message. */
  reasoning?: string;
  toolCalls?: readonly ToolCall[];
  /** In a tool's message, the id of the call that it answers. */
  toolCallId?: string;
}

export type JsonSchema = boolean | { readonly [keyword: string]: unknown };

/**
 * A schema from zod 4, ArkType, or any library that implements standardschema.dev with JSON Schema output.
 */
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
  /** The schema of the arguments, which must describe an object. */
  parameters?: Exclude<JsonSchema, boolean> | StandardSchema;
}

/** A tool's definition, bare or wrapped as in OpenAI's requests. */
export type Tool = ToolDefinition | { type: "function"; function: ToolDefinition };

export interface ToolCall {
  id: string;
  name: string;
  arguments: unknown;
}

/** A streamed fragment of a tool call. */
export interface ToolCallPiece {
  /** The call's position among the reply's tool calls. */
  index: number;
  id: string;
  name: string;
  /** The next part of the arguments' JSON. */
  arguments: string;
}

/** What a conversation does when the context is full: leave its oldest turns out of the prompt, or fail with `context-overflow`. */
export type Overflow = "drop-oldest" | "error";

/** One user message, a conversation, or a raw prompt or token ids. The last two bypass the chat template. */
export type Input = string | readonly Message[] | { prompt: string } | { tokens: ArrayLike<number> };

export interface GenerateOptions {
  /** The most tokens to generate. Default: the rest of the context. */
  maxTokens?: number;
  /** 0 is greedy decoding. Default: the model's, or 0.7. */
  temperature?: number;
  /** Top-k sampling. 0 keeps every token. Default: the model's, or 40. */
  topK?: number;
  /** Top-p (nucleus) sampling. 1 keeps every token. Default: the model's, or 0.95. */
  topP?: number;
  /**
   * Min-p sampling: drops tokens whose probability is below this share of the top token's. Default: the
   * model's, or 0.
   */
  minP?: number;
  /** Repetition penalty for recent tokens. 1 is none. Default: the model's, or 1. */
  repeatPenalty?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  /** Added to the logits of these token ids. `-Infinity` bans one. */
  logitBias?: Readonly<Record<number, number>> | ReadonlyMap<number, number>;
  /** Makes sampling repeatable. */
  seed?: number;
  /** Stop strings. The reply ends before the first that appears. */
  stop?: string | readonly string[];
  /** Whether to keep generating past the end-of-sequence token. */
  ignoreEos?: boolean;
  /** Reports each token's log-probability, with this many alternatives. */
  logprobs?: number;
  /** Constrains the answer to JSON that matches this schema. */
  schema?: JsonSchema | StandardSchema;
  /** Constrains the whole answer to match this regular expression. */
  regex?: string;
  /** Constrains the answer to this grammar, in Lark's syntax. */
  grammar?: string;
  tools?: readonly Tool[];
  /** Default: `"auto"`. */
  toolChoice?:
    | "auto"
    | "none"
    | "required"
    | { name: string }
    | { type: "function"; function: { name: string } };
  /** The LoRA adapter to apply: one of the names in `load`'s `adapters`. */
  adapter?: string;
  /** Default: `"error"`, or the session's. */
  overflow?: Overflow;
  /** Gets the model's reasoning as it is generated. */
  onReasoning?: (text: string) => void;
  /** Gets tool calls as they are generated. */
  onToolCall?: (piece: ToolCallPiece) => void;
  /** Passed to the chat template as `enable_thinking`. */
  thinking?: boolean;
  /**
   * Whether to use the prefix cache, which reuses the KV cache of earlier prompts that start the same way.
   * Default: `true`.
   */
  cachePrompt?: boolean;
  signal?: AbortSignal;
}

export interface TokenLogprob {
  token: number;
  logprob: number;
}

export interface Reply {
  text: string;
  /** The generated token ids, without the end-of-sequence token. */
  tokens: number[];
  finishReason: "stop" | "length" | "tool_calls";
  /** The parsed answer, if the request had a `schema` and the answer is complete. */
  json?: unknown;
  reasoning?: string;
  /** The complete tool calls. One that was cut short is left out. */
  toolCalls?: ToolCall[];
  /**
   * How many of the oldest messages were dropped to fit the context, if any. Leading system messages are
   * never dropped.
   */
  droppedMessages?: number;
  /** With speculative decoding: how many draft tokens were verified, and how many were accepted. */
  speculation?: { draftedTokens: number; acceptedTokens: number };
  logprobs?: (TokenLogprob & { top: TokenLogprob[] })[];
  usage: { promptTokens: number; cachedTokens: number; completionTokens: number };
  timings: { firstTokenMs: number; prefillTokensPerSecond: number; decodeTokensPerSecond: number };
}

/**
 * A stream of text that never splits a character. `reply` resolves to the whole reply. Leaving a `for await`
 * loop cancels the request.
 */
export type ReplyStream<R extends Reply = Reply, Piece = string> = ReadableStream<Piece> &
  AsyncIterable<Piece> & { readonly reply: Promise<R> };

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
  signal?: AbortSignal;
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

export interface SessionOptions {
  /** The system message. It replaces that of a saved history, as `tools` does. */
  system?: string;
  tools?: readonly Tool[];
  /** Default: `"drop-oldest"`. */
  overflow?: Overflow;
  /** Saves the history and the KV cache under this name, so that they outlive the page. */
  persist?: string;
}

/** A user's message, or any messages to add, such as tools' results. */
export type SessionInput = string | Message | readonly Message[];

/**
 * A multi-turn conversation. Turns run one after another, and one that fails or is aborted leaves the history
 * unchanged.
 */
export interface Session extends AsyncDisposable {
  /** The whole history, including messages that no longer fit the context. */
  readonly messages: readonly Message[];
  /** The tokens of the last turn's prompt and reply. */
  readonly tokenCount: number;
  generate(input: SessionInput, options?: GenerateOptions): Promise<Reply>;
  stream(input: SessionInput, options?: GenerateOptions): ReplyStream;
  /**
   * Forks the conversation. The clone reuses this session's KV cache, and is saved only if `changes` has
   * `persist`.
   */
  clone(changes?: SessionOptions): OpeningSession;
  /** Aborts any running or queued turns. A saved history stays. */
  dispose(): Promise<void>;
}

/** A session that can be used at once. Await it to see a saved history and the first token count. */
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
  /** The most recently saved comes first. */
  list(): Promise<SavedSession[]>;
  /** Resolves to whether the session was saved. */
  remove(name: string): Promise<boolean>;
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
  tokenize(text: string, options?: TokenizeOptions): Promise<number[]>;
  detokenize(tokens: ArrayLike<number>): Promise<string>;
  /** The prompt tokens that `generate` would use for this input. */
  countTokens(input: Input, options?: Pick<GenerateOptions, "tools" | "thinking">): Promise<number>;
  stats(): Promise<Stats>;
  /** Frees the workers and their memory. Requests in progress reject with `disposed`. */
  dispose(): Promise<void>;
}
