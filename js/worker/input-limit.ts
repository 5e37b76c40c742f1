// Keeps input that cannot fit any context out of wasm memory, which never shrinks. The engine has the exact limit, but
// by the time it checks that, it holds several copies.

import { MinnowError } from "../errors.js";
import type { Message } from "../types.js";
import type { Engine } from "../wasm/plain.js";

/** Input this small goes to the engine unexamined. It is the most that `minnow serve` takes by default, too. */
const HARMLESS_BYTES = 4 << 20;
/** In UTF-8, for each unit of a string's length. */
const MOST_BYTES_PER_UNIT = 3;

function limitOf(engine: Engine): number {
  return Math.max(HARMLESS_BYTES, engine.textLimit());
}

function isOver(text: string, limit: number): boolean {
  return text.length > limit || (MOST_BYTES_PER_UNIT * text.length > limit && new Blob([text]).size > limit);
}

export function ensureWithinLimit(engine: Engine, input: string): void {
  if (isOver(input, limitOf(engine)))
    throw new MinnowError(
      "context-overflow",
      `the input has over ${limitOf(engine)} bytes, which cannot fit the context; shorten it`,
    );
}

/** For a request for embeddings, which may have any number of texts. */
export function ensureEachWithinLimit(engine: Engine, body: string): void {
  if (isOver(body, limitOf(engine)))
    for (const text of [JSON.parse(body)?.input].flat()) ensureWithinLimit(engine, `${text}`);
}

/** The engine refuses or truncates what is left just as it would the whole. */
export function startOfText(engine: Engine, text: string): string {
  return text.slice(0, engine.textLimit() + 2);
}

/** Gives a request's input, less any turns that `drop-oldest` is sure to drop, and how many messages those are. */
export function recentInput(
  engine: Engine,
  input: string,
  options: string,
): [input: string, dropped: number] {
  const mayDrop = () => input.startsWith("[") && JSON.parse(options)?.overflow === "drop-oldest";
  if (!isOver(input, limitOf(engine)) || !mayDrop()) {
    ensureWithinLimit(engine, input);
    return [input, 0];
  }
  const messages: (Message | null)[] = JSON.parse(input);
  const firstTurn = Math.max(
    0,
    messages.findIndex((message) => message?.role !== "system" && message?.role !== "developer"),
  );
  let room = limitOf(engine) / MOST_BYTES_PER_UNIT - JSON.stringify(messages.slice(0, firstTurn)).length;
  let start: number | undefined;
  for (let index = messages.length - 1; index > firstTurn && (room > 0 || start === undefined); index--) {
    room -= JSON.stringify(messages[index]).length + 1;
    if (messages[index]?.role === "user" && (room > 0 || start === undefined)) start = index;
  }
  const dropped = messages.splice(firstTurn, (start ?? firstTurn) - firstTurn).length;
  const recent = JSON.stringify(messages);
  ensureWithinLimit(engine, recent);
  return [recent, dropped];
}
