// `ReplyStream`: a `ReadableStream` of a reply's text, with a promise of the whole reply.

import type { Stream } from "./requests.js";
import type { Reply, ReplyStream } from "./types.js";

export interface StreamWriter<Piece> extends Stream<Piece> {
  /** Whether the reader has taken every piece so far. */
  isDrained(): boolean;
}

/** `run` must start a request that passes its text to `onText`, and that stops when `signal` aborts. */
export function createStream<R, Piece = string>(
  run: (stream: StreamWriter<Piece>) => Promise<R>,
): ReplyStream<R, Piece> {
  const abort = new AbortController();
  let isCancelled = false;
  let queue: ReadableStreamDefaultController<Piece>;
  const stream = new ReadableStream<Piece>({
    start(controller) {
      queue = controller;
    },
    async cancel(reason) {
      isCancelled = true;
      abort.abort(reason);
      // A session with `keepPartial` records the turn first.
      await reply.catch(() => undefined);
    },
  });
  const reply = run({
    onText: (text) => queue.enqueue(text),
    signal: abort.signal,
    isDrained: () => queue.desiredSize === 1,
  });
  // This also marks `reply` as handled, for callers who read only the stream.
  reply.then(
    () => isCancelled || queue.close(),
    (error: unknown) => queue.error(error),
  );
  // Safari's streams are not iterable.
  const iterable = Symbol.asyncIterator in stream ? {} : { [Symbol.asyncIterator]: () => iterate(stream) };
  return Object.assign(stream, iterable, { reply }) as ReplyStream<R, Piece>;
}

async function* iterate<Piece>(stream: ReadableStream<Piece>): AsyncGenerator<Piece> {
  const reader = stream.getReader();
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) yield next.value;
  } finally {
    // It rejects only if the stream has failed, which `read` has reported.
    await reader.cancel().catch(() => undefined);
    reader.releaseLock();
  }
}

/** Passes a stream's text to `onText`, and resolves to its reply. */
export async function forward(stream: ReplyStream, onText: Stream["onText"] | undefined): Promise<Reply> {
  for await (const piece of stream) onText?.(piece);
  return stream.reply;
}
