// Splits a chat history the way the runtime does when it trims one to fit the context.
//
// The runtime decides what to drop, and reports it as `droppedMessages`. These helpers only apply that count.

import type { Message } from "../client/types.js";
import { imageId, mapImages } from "./images.js";

export interface SplitMessages {
  /** The leading system and developer messages, which are never dropped. */
  system: readonly Message[];
  /** All the other messages, oldest first. */
  turns: readonly Message[];
}

/** Tolerates malformed messages, which the runtime rejects later. */
export function splitMessages(messages: readonly Message[]): SplitMessages {
  const first = messages.findIndex((message) => message?.role !== "system" && message?.role !== "developer");
  const count = first < 0 ? messages.length : first;
  return { system: messages.slice(0, count), turns: messages.slice(count) };
}

export function joinMessages({ system, turns }: SplitMessages): Message[] {
  return [...system, ...turns];
}

/** The messages as JSON can hold them: each image is only named, with its media type. */
export function withImageIds(messages: readonly Message[]): Message[] {
  return mapImages(messages, ({ type, image }) => ({
    type,
    image: image instanceof Blob ? { id: imageId(image), type: image.type } : null,
  }));
}

/** How many messages at the start of both lists are equal. */
export function commonPrefixLength(first: readonly Message[], second: readonly Message[]): number {
  const json = (messages: readonly Message[], at: number) =>
    JSON.stringify(withImageIds(messages.slice(at, at + 1)));
  const index = first.findIndex(
    (message, at) => message !== second[at] && json(first, at) !== json(second, at),
  );
  return index < 0 ? first.length : index;
}

/** The messages that remain in the prompt once the oldest `dropped` turns are left out. */
export function dropOldest({ system, turns }: SplitMessages, dropped = 0): Message[] {
  return [...system, ...turns.slice(dropped)];
}
