// minnow-llm/react: hooks for a model, a chat and the list of saved chats.

"use client";

export type { ChatOptions, ChatState, ChatTurnOptions, PendingTurn } from "./react/chat-store.js";
export { type Chat, type ChatActions, useChat } from "./react/use-chat.js";
export { type ModelState, type UseModelOptions, useModel } from "./react/use-model.js";
export { type SessionsState, useSessions } from "./react/use-sessions.js";
