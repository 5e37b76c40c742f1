// `useChat`: a conversation's messages, and the actions of a chat interface.

import { useEffect, useMemo, useState, useSyncExternalStore } from "react";
import { indexOfMessage } from "../client/turn.js";
import type { Message, Model, Reply, Session, SessionInput } from "../client/types.js";
import { invalidArgument } from "../rpc/arguments.js";
import { imageParts } from "../rpc/images.js";
import { type ChatOptions, type ChatState, ChatStore, type ChatTurnOptions } from "./chat-store.js";

/**
 * The actions keep their identity from render to render, and never reject: a failure goes to `error`. A turn
 * resolves to its reply, or to `undefined` if it failed or was stopped. `message` is an index into `messages`,
 * or an `id`.
 */
export interface ChatActions {
  /** Adds a turn, after any that are in progress. It waits for the model if need be. */
  send(input: SessionInput, options?: ChatTurnOptions): Promise<Reply | undefined>;
  /**
   * Changes a user's message, removes what follows it, and answers it. Its `id` and `metadata` stay, and so
   * do its images if `content` is a string.
   */
  edit(
    message: number | string,
    content: Message["content"],
    options?: ChatTurnOptions,
  ): Promise<Reply | undefined>;
  /** Answers again the question that led to this message, by default the last. What follows is removed. */
  regenerate(message?: number | string, options?: ChatTurnOptions): Promise<Reply | undefined>;
  /** Extends the last reply. */
  continueReply(options?: ChatTurnOptions): Promise<Reply | undefined>;
  /** Runs the turn that failed again. */
  retry(): Promise<Reply | undefined>;
  /** Stops the turns in progress. Their questions and the text so far stay. */
  stop(): void;
  /** Replaces `messages`. A list stops the turns in progress, and a function waits for them. */
  setMessages: Session["setMessages"];
}

export type Chat = ChatState & ChatActions;

function lastQuestionUpTo(messages: readonly Message[], index: number): number {
  return messages.slice(0, index + 1).findLastIndex(({ role }) => role === "user");
}

function actionsOf(store: ChatStore): ChatActions {
  return {
    send: (input, options) => store.run(() => ({ input, options: { ...options } })),
    edit: (message, given, options) =>
      store.run((messages) => {
        const replaceFrom = indexOfMessage(messages, message);
        const old = messages[replaceFrom];
        if (old?.role !== "user")
          throw invalidArgument("edit takes a user's message; change any other with setMessages");
        const images = imageParts([old]);
        const content =
          typeof given === "string" && images.length > 0
            ? [...images, { type: "text", text: given } as const]
            : given;
        return { input: { ...old, content }, options: { ...options, replaceFrom } };
      }),
    regenerate: (message, options) =>
      store.run((messages) => {
        const question = lastQuestionUpTo(messages, indexOfMessage(messages, message ?? messages.length));
        return { input: [], options: { ...options, replaceFrom: question + 1 } };
      }),
    continueReply: (options) => store.run(() => ({ input: [], options: { ...options, continue: true } })),
    retry: () => store.retry(),
    stop: () => store.stop(),
    setMessages: (messages) => store.setMessages(messages),
  };
}

/**
 * Holds a conversation on `model`, which may still be loading. A saved chat is shown without it, and the chat
 * carries on if it changes.
 */
export function useChat(model: Model | null | undefined, options: ChatOptions = {}): Chat {
  // State, because hot reload keeps that and discards what `useMemo` holds.
  let [store, setStore] = useState(() => new ChatStore(options));
  if (store.persist !== options.persist) {
    store = new ChatStore(options);
    setStore(store);
  }
  useEffect(() => store.configure(model ?? undefined, options));
  const state = useSyncExternalStore(store.subscribe, store.getSnapshot, store.getServerSnapshot);
  const actions = useMemo(() => actionsOf(store), [store]);
  return useMemo(() => ({ ...state, ...actions }), [state, actions]);
}
