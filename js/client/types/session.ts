// The types of sessions, running and saved.

/// <reference lib="esnext.disposable" preserve="true" />

import type { GenerateOptions, Message, Overflow, Reply, ReplyStream } from "./generate.js";
import type { LoadOptions } from "./load.js";
import type { Tool } from "./schema.js";

export interface SessionOptions {
  /** The system message. It replaces that of a saved history, as `tools` does. */
  system?: string;
  /** The history to start from. If one is saved under `persist`, that is used instead. */
  messages?: readonly Message[];
  tools?: readonly Tool[];
  /** Default: `"drop-oldest"`. */
  overflow?: Overflow;
  /** The default of each turn's `keepPartial`. */
  keepPartial?: boolean;
  /** The default of each turn's `imageTokens`. */
  imageTokens?: number;
  /** Saves the history and the KV cache under this name, so that they outlive the page. */
  persist?: string;
}

/** A user's message, or any messages to add, such as tools' results. `[]` answers the history as it stands. */
export type SessionInput = string | Message | readonly Message[];

/** The options of one turn in a session. */
export interface TurnOptions extends GenerateOptions {
  /**
   * Text for this turn only, such as retrieved passages. The model sees it in front of the last user message,
   * and the history does not keep it.
   */
  context?: string | readonly string[];
  /** If the turn is aborted, the history keeps its input and the reply so far. The turn still rejects. */
  keepPartial?: boolean;
  /**
   * The turn replaces this message and all later ones, in one atomic change. It is a message's `id`, or an
   * index into `messages`, where -1 is the last.
   */
  replaceFrom?: number | string;
  /** The reply extends the last message, which must be the assistant's. `reply.text` is only what is new. */
  continue?: boolean;
  /** The app's own fields for the reply's message. */
  reply?: Pick<Message, "id" | "metadata">;
}

/** An `EventTarget` that fires `change`. */
export interface ChangeTarget extends EventTarget {
  onchange: ((event: Event) => unknown) | null;
}

/**
 * A multi-turn conversation. Turns and edits run one after another, and one that fails leaves the history
 * unchanged. It fires `change` whenever `messages` changes, here or in another tab.
 */
export interface Session extends AsyncDisposable, ChangeTarget {
  /** The whole history, including messages that no longer fit the context. */
  readonly messages: readonly Message[];
  /** The tokens of the last turn's prompt and reply, or of the messages that were set since. */
  readonly tokenCount: number;
  generate(input: SessionInput, options?: TurnOptions): Promise<Reply>;
  stream(input: SessionInput, options?: TurnOptions): ReplyStream;
  /**
   * Replaces the history, atomically. A function is given the latest messages, with any that another tab has
   * just added. A list with no system message keeps the session's `system`.
   */
  setMessages(
    messages: readonly Message[] | ((latest: readonly Message[]) => readonly Message[]),
  ): Promise<void>;
  /**
   * Forks the conversation, or with `messages` branches from a part of it. The clone reuses this session's KV
   * cache, and is saved only if `changes` has `persist`.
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

/** It fires `change` when any tab saves, renames or removes a session. */
export interface SavedSessions extends ChangeTarget {
  /** The most recently saved comes first. */
  list(): Promise<SavedSession[]>;
  /** Resolves to the session's messages, or to `undefined` if none is saved under that name. */
  read(name: string): Promise<readonly Message[] | undefined>;
  /** Resolves to whether the session was saved. It rejects if the new name is taken. */
  rename(from: string, to: string, options?: Pick<LoadOptions, "assetsUrl">): Promise<boolean>;
  /** Resolves to whether the session was saved. */
  remove(name: string): Promise<boolean>;
}
