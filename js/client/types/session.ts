// The types of sessions, running and saved.

/// <reference lib="esnext.disposable" preserve="true" />

import type { GenerateOptions, Message, Overflow, Reply, ReplyStream } from "./generate.js";
import type { Tool } from "./schema.js";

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
