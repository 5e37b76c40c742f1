// Keeps oversized input out of wasm memory, which never shrinks.
//
// The runtime enforces the exact limit and trims histories, but only after the input has been copied in
// several times. So this coarser guard has to run in JavaScript first. tests/node/memory.test.js checks that
// the two agree.

import { MinnowError } from "../rpc/errors.js";
import { dropOldest, splitMessages } from "../rpc/history.js";
import type { Engine } from "../wasm/plain.js";

/**
 * Input up to this size goes to the engine unchecked. It is also the default request limit of `minnow serve`.
 */
const UNCHECKED_BYTES = 4 << 20;
/** The most UTF-8 bytes for one UTF-16 code unit. */
const MAX_BYTES_PER_UNIT = 3;
/** The same in JSON, which escapes a control character. */
const MAX_JSON_BYTES_PER_UNIT = 6;
/** What is left of a character that a cut went through. */
const LONE_SURROGATE = /\p{Surrogate}/u;

function limitOf(engine: Engine): number {
  return Math.max(UNCHECKED_BYTES, engine.textLimit());
}

function isOver(text: string, limit: number): boolean {
  return text.length > limit || (MAX_BYTES_PER_UNIT * text.length > limit && new Blob([text]).size > limit);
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

/**
 * Cuts a text to embed just past the limit, so that the engine rejects or truncates it as it would the whole
 * text.
 */
export function truncateText(engine: Engine, text: string): string {
  return text.slice(0, engine.textLimit() + 2);
}

/** Keeps the end of a raw prompt and the start of its suffix. Far less than that fits a context. */
function trimRawInput(engine: Engine, input: string): string {
  const raw = JSON.parse(input);
  const kept = Math.floor(limitOf(engine) / (3 * MAX_JSON_BYTES_PER_UNIT));
  if (typeof raw?.prompt === "string") raw.prompt = raw.prompt.slice(-kept).replace(LONE_SURROGATE, "");
  if (typeof raw?.suffix === "string") raw.suffix = raw.suffix.slice(0, kept).replace(LONE_SURROGATE, "");
  // The first may be BOS, which stays.
  if (Array.isArray(raw?.tokens)) raw.tokens = [raw.tokens[0], ...raw.tokens.slice(1).slice(-kept)];
  const trimmed = JSON.stringify(raw);
  ensureWithinLimit(engine, trimmed);
  return trimmed;
}

/**
 * Removes what `drop-oldest` is sure to drop from an oversized input. Returns the rest, and how many messages
 * were removed.
 */
export function trimOversizedInput(
  engine: Engine,
  input: string,
  options: string,
): [input: string, dropped: number] {
  const mayDrop = () => JSON.parse(options)?.overflow === "drop-oldest";
  if (!isOver(input, limitOf(engine)) || !mayDrop()) {
    ensureWithinLimit(engine, input);
    return [input, 0];
  }
  if (!input.startsWith("[")) return [trimRawInput(engine, input), 0];
  const { system, turns } = splitMessages(JSON.parse(input));
  let room = limitOf(engine) / MAX_BYTES_PER_UNIT - JSON.stringify(system).length;
  // Walks back from the newest turn, to the oldest user message that fits. The last one is kept even if it does not.
  let start: number | undefined;
  for (let index = turns.length - 1; index > 0 && (room > 0 || start === undefined); index--) {
    room -= JSON.stringify(turns[index]).length + 1;
    if (turns[index]?.role === "user" && (room > 0 || start === undefined)) start = index;
  }
  const dropped = start ?? 0;
  const recent = JSON.stringify(dropOldest({ system, turns }, dropped));
  ensureWithinLimit(engine, recent);
  return [recent, dropped];
}
