// What a turn does to a list of messages. These functions are pure, so that minnow-llm/react can show a turn
// in progress just as the session will record it.

import { ensureKnownOptions, invalidArgument, toJson } from "../rpc/arguments.js";
import { imageParts, mapImages } from "../rpc/images.js";
import { snapshot, textOf } from "./content.js";
import type { ImagePart, Message, Reply, SessionInput, TurnOptions } from "./types.js";

/** A deep copy, so that neither the caller nor a reader of `messages` can change the history. */
export function frozenCopy<T>(value: T): T {
  return JSON.parse(toJson(value), (_key, item) => Object.freeze(item)) as T;
}

/** Checks only what the runtime is never sent. It checks the rest. */
export function copyMessages(messages: readonly Message[]): readonly Message[] {
  if (!Array.isArray(messages)) throw invalidArgument("messages must be a list");
  const images = imageParts(messages);
  const plain = frozenCopy(mapImages(messages, ({ type }) => ({ type })));
  const copy = Object.freeze(mapImages(plain, () => snapshot(images.shift() as ImagePart)));
  for (const [index, message] of copy.entries()) {
    if (typeof message !== "object" || message === null)
      throw invalidArgument(`message ${index}: it must be an object`);
    if (message.id != null && typeof message.id !== "string")
      throw invalidArgument(`message ${index}: id must be a string`);
  }
  return copy;
}

export function inputMessages(input: SessionInput): readonly Message[] {
  return copyMessages(
    [typeof input === "string" ? ({ role: "user", content: input } as const) : input].flat(),
  );
}

export function toMessage({ text: content, reasoning, toolCalls }: PartialReply): Message {
  return frozenCopy({ role: "assistant", content, reasoning, toolCalls } as Message);
}

/** The options that a session reads itself, and does not pass on to the runtime. */
export interface Turn {
  added: readonly Message[];
  replaceFrom: TurnOptions["replaceFrom"];
  continues: boolean;
  /** The passages, joined. Empty if there are none. */
  context: string;
  keepPartial: boolean | undefined;
  replyFields: TurnOptions["reply"];
}

export function ensureBoolean(value: unknown, name: string): void {
  if (value != null && typeof value !== "boolean") throw invalidArgument(`${name} must be true or false`);
}

/** Separates the session's own options from the runtime's. */
export function toTurn<T extends TurnOptions>(input: SessionInput, options: T) {
  const { replaceFrom, continue: continues, context, keepPartial, reply, ...rest } = options;
  ensureBoolean(continues, "continue");
  ensureBoolean(keepPartial, "keepPartial");
  const passages = [context ?? []].flat();
  if (passages.some((passage) => typeof passage !== "string"))
    throw invalidArgument("context must be a string or a list of strings");
  if (reply != null && (typeof reply !== "object" || typeof (reply.id ?? "") !== "string"))
    throw invalidArgument("reply must be an object, and its id a string");
  ensureKnownOptions(reply ?? {}, ["id", "metadata"]);
  const turn: Turn = {
    added: inputMessages(input),
    replaceFrom,
    continues: continues ?? false,
    context: passages.filter((passage) => passage !== "").join("\n\n"),
    keepPartial,
    replyFields: frozenCopy(reply),
  };
  return [turn, rest] as const;
}

/** The index of the message with this id, or this index counted from the start. */
export function indexOfMessage(messages: readonly Message[], place: number | string): number {
  if (typeof place === "string") {
    const index = messages.findLastIndex(({ id }) => id === place);
    if (index < 0) throw invalidArgument(`no message has the id "${place}"`);
    return index;
  }
  if (!Number.isInteger(place) || Math.abs(place) > messages.length)
    throw invalidArgument(`${toJson(place)} is not an id, or an index into ${messages.length} messages`);
  return place < 0 ? messages.length + place : place;
}

/** The messages, with the last no longer waiting to be continued. */
export function withoutPrefix(messages: readonly Message[]): readonly Message[] {
  const last = messages.at(-1);
  if (last?.prefix === undefined) return messages;
  const { prefix: _, ...closed } = last;
  return [...messages.slice(0, -1), Object.freeze(closed)];
}

/** The messages that the turn answers. */
export function beginTurn(history: readonly Message[], turn: Turn): readonly Message[] {
  const kept =
    turn.replaceFrom == null ? history : history.slice(0, indexOfMessage(history, turn.replaceFrom));
  const messages = turn.added.length > 0 ? [...withoutPrefix(kept), ...turn.added] : kept;
  const last = messages.at(-1);
  if (!last) throw invalidArgument("there is nothing to answer: the history and the input are both empty");
  if (!turn.continues) return messages;
  if (last.role !== "assistant")
    throw invalidArgument(`only an assistant's message can be continued, and the last is a ${last.role}'s`);
  return [...messages.slice(0, -1), Object.freeze({ ...last, prefix: true })];
}

/** A whole reply, or as much as has been streamed. */
export type PartialReply = Pick<Reply, "text" | "reasoning" | "toolCalls">;

export function isEmpty({ text, reasoning }: PartialReply): boolean {
  return !text && !reasoning;
}

/** Adds the reply to `messages`, or to the last of them if the reply continues it. */
export function endTurn(
  messages: readonly Message[],
  turn: Partial<Turn>,
  reply: PartialReply,
): readonly Message[] {
  const prefix = messages.at(-1)?.prefix ? withoutPrefix(messages).at(-1) : undefined;
  if (!prefix) return [...messages, Object.freeze({ ...toMessage(reply), ...turn.replyFields })];
  const reasoning = (prefix.reasoning ?? "") + (reply.reasoning ?? "");
  const joined = toMessage({
    ...reply,
    text: textOf(prefix.content) + reply.text,
    ...(reasoning && { reasoning }),
  });
  return [...messages.slice(0, -1), Object.freeze({ ...prefix, ...joined, ...turn.replyFields })];
}

/**
 * The messages as the model sees them: without the app's own fields, and with the turn's context in front of
 * the last user message. There it leaves every earlier turn in the prefix cache.
 */
export function toPrompt(messages: readonly Message[], context = ""): Message[] {
  const prompt: Message[] = messages.map(({ id: _id, metadata: _metadata, ...message }) => message);
  if (context === "") return prompt;
  const question = prompt.findLast(({ role }) => role === "user");
  if (!question || !(typeof question.content === "string" || Array.isArray(question.content)))
    throw invalidArgument("context goes with a user's message, and the conversation has none");
  const { content } = question;
  // The runtime puts a line break between two text parts.
  const text = context + (Array.isArray(content) && content[0]?.type === "text" ? "\n" : "\n\n");
  question.content = typeof content === "string" ? text + content : [{ type: "text", text }, ...content];
  return prompt;
}
