// The types of the OpenAI-compatible methods. The runtime validates a request, so the request types name only
// the fields that decide the response's type.

import type { ModelResponse, ResponseEvent } from "./openai-response-types.js";
import type { AudioInput } from "./types/speech.js";

interface Streamable {
  model?: string;
  stream?: boolean | null;
}

export interface ChatRequest extends Streamable {
  messages: readonly object[];
}

export interface CompletionRequest extends Streamable {
  prompt: string | readonly (string | number | readonly number[])[] | null;
}

export interface ResponseRequest extends Streamable {
  input?: string | readonly object[];
}

export interface EmbeddingsRequest {
  model?: string;
  input: string | readonly string[];
  encoding_format?: "float" | "base64";
  dimensions?: number;
  truncate?: boolean;
}

export interface TranscriptionRequest {
  file: AudioInput;
  model?: string;
  language?: string;
  prompt?: string;
  temperature?: number;
  response_format?: "json" | "verbose_json" | "text" | "srt" | "vtt";
  timestamp_granularities?: readonly "segment"[];
}

/** The response of `audio.transcriptions.create` in the format `verbose_json`. Times are in seconds. */
export interface VerboseTranscription {
  task: "transcribe" | "translate";
  text: string;
  language: string;
  duration: number;
  segments: {
    id: number;
    start: number;
    end: number;
    text: string;
    tokens: number[];
    temperature: number;
    avg_logprob: number;
    compression_ratio: number;
    no_speech_prob: number;
  }[];
}

type Transcription<Body> = Body extends { response_format: "text" | "srt" | "vtt" }
  ? string
  : Body extends { response_format: "verbose_json" }
    ? VerboseTranscription
    : { text: string };

export interface Transcriptions {
  create<const Body extends TranscriptionRequest>(
    body: Body,
    options?: RequestOptions,
  ): Promise<Transcription<Body>>;
}

interface Envelope<Kind extends string, Choice> {
  id: string;
  object: Kind;
  /** Seconds since 1970. */
  created: number;
  model: string;
  choices: ({ index: number } & Choice)[];
  usage?: {
    prompt_tokens: number;
    completion_tokens: number;
    total_tokens: number;
    prompt_tokens_details: { cached_tokens: number };
  };
}

type Finish = "stop" | "length" | "tool_calls";

interface TokenEntry {
  token: string;
  logprob: number;
  bytes: number[];
}

export type TokenWithAlternatives = TokenEntry & { top_logprobs: TokenEntry[] };

type ChatLogprobs = { content: TokenWithAlternatives[]; refusal: null } | null;

interface Call {
  id: string;
  type: "function";
  function: { name: string; arguments: string };
}

/** The response of `chat.completions.create`. */
export type ChatCompletion = Envelope<
  "chat.completion",
  {
    message: {
      role: "assistant";
      content: string | null;
      refusal: null;
      reasoning_content?: string;
      tool_calls?: Call[];
    };
    logprobs: ChatLogprobs;
    finish_reason: Finish;
  }
>;

/** One chunk of `chat.completions.create` with `stream: true`. */
export type ChatCompletionChunk = Envelope<
  "chat.completion.chunk",
  {
    delta: {
      role?: "assistant";
      content?: string;
      reasoning_content?: string;
      tool_calls?: {
        index: number;
        id?: string;
        type?: "function";
        function: { name?: string; arguments: string };
      }[];
    };
    logprobs: ChatLogprobs;
    finish_reason: Finish | null;
  }
>;

/** The response of `completions.create`, or one chunk of it. */
export type Completion = Envelope<
  "text_completion",
  {
    text: string;
    logprobs: {
      tokens: string[];
      token_logprobs: number[];
      top_logprobs: Record<string, number>[];
      text_offset: number[];
    } | null;
    finish_reason: "stop" | "length" | null;
  }
>;

export interface Embeddings<Vector = number[]> {
  object: "list";
  model: string;
  data: { object: "embedding"; index: number; embedding: Vector }[];
  usage: { prompt_tokens: number; total_tokens: number };
}

/** Leaving the loop cancels the request, as `controller.abort()` does. */
export type ChunkStream<Chunk> = AsyncIterable<Chunk> & { readonly controller: AbortController };

export interface RequestOptions {
  signal?: AbortSignal;
}

export interface Completions<Request, Whole, Chunk> {
  create<Body extends Request & { stream: true }>(
    body: Body,
    options?: RequestOptions,
  ): Promise<ChunkStream<Chunk>>;
  create<Body extends Request & { stream?: false | null }>(
    body: Body,
    options?: RequestOptions,
  ): Promise<Whole>;
  create<Body extends Request>(body: Body, options?: RequestOptions): Promise<Whole | ChunkStream<Chunk>>;
}

/** Methods that take and return the same objects as OpenAI's own client. */
export interface OpenAiMethods {
  readonly chat: { readonly completions: Completions<ChatRequest, ChatCompletion, ChatCompletionChunk> };
  readonly completions: Completions<CompletionRequest, Completion, Completion>;
  /** Stateless: each request carries its whole conversation. */
  readonly responses: Completions<ResponseRequest, ModelResponse, ResponseEvent>;
  /**
   * Answers an HTTP request as `minnow serve` would, with no network. Give it to any OpenAI client, as in
   * `new OpenAI({ fetch: model.fetch })`. Only the URL's path matters.
   */
  readonly fetch: (input: string | URL | Request, init?: RequestInit) => Promise<Response>;
  /** For speech models. A translation is into English. */
  readonly audio: { readonly transcriptions: Transcriptions; readonly translations: Transcriptions };
  readonly embeddings: {
    create<Body extends EmbeddingsRequest>(
      body: Body,
      options?: RequestOptions,
    ): Promise<Embeddings<Body extends { encoding_format: "base64" } ? string : number[]>>;
  };
}
