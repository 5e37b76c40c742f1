// The input, options and reply of a generation request.

import type { ContentPart } from "./content.js";
import type { Progress } from "./load.js";
import type { ConstraintOptions, ToolCall, ToolCallPiece } from "./schema.js";

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string | readonly ContentPart[];
  /** The model's reasoning. Like `toolCalls`, it is only for an assistant's message. */
  reasoning?: string;
  toolCalls?: readonly ToolCall[];
  /** In a tool's message, the id of the call that it answers. */
  toolCallId?: string;
  /**
   * Assistant prefill. On the last message, which must be the assistant's, it makes the reply continue
   * `content`. `reply.text` is only what is new.
   */
  prefix?: boolean;
  /** The app's own name for the message. It is kept in a session, and never shown to the model. */
  id?: string;
  /** The app's own data, as JSON can hold it. It is kept in a session, and never shown to the model. */
  metadata?: unknown;
}

/**
 * What to do with an input that does not fit the context: leave out a conversation's oldest turns or a raw
 * prompt's start, or fail with `context-overflow`.
 */
export type Overflow = "drop-oldest" | "error";

/**
 * One user message, a conversation, or a raw prompt or token ids. The last two bypass the chat template. With
 * a `suffix`, the reply is the text between `prompt` and it (fill in the middle).
 */
export type Input =
  string | readonly Message[] | { prompt: string; suffix?: string } | { tokens: ArrayLike<number> };

export interface GenerateOptions extends ConstraintOptions {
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
  /**
   * Lets a raw prompt or a prefilled reply end inside a word. Its last tokens are sampled again, among those
   * that spell the same text. `reply.text` is only what is new.
   */
  tokenHealing?: boolean;
  /** Reports each token's log-probability, with this many alternatives. */
  logprobs?: number;
  /** The LoRA adapter to apply: one of the names in `load`'s `adapters`. */
  adapter?: string;
  /** The most tokens for one picture. More show finer detail, and take longer. The default suits the back end. */
  imageTokens?: number;
  /** Default: `"error"`, or the session's. */
  overflow?: Overflow;
  /** Gets the model's reasoning as it is generated. */
  onReasoning?: (text: string) => void;
  /** Gets tool calls as they are generated. */
  onToolCall?: (piece: ToolCallPiece) => void;
  /** Gets the progress of a projector that is fetched for this request's pictures. */
  onProgress?: (progress: Progress) => void;
  /** Passed to the chat template as `enable_thinking` and as `thinking`. */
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
  /** How many tokens of a raw prompt were dropped to fit the context, if any. */
  droppedTokens?: number;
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
export type ReplyStream<R = Reply, Piece = string> = ReadableStream<Piece> &
  AsyncIterable<Piece> & { readonly reply: Promise<R> };
