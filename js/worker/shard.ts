// One file of a model, wherever it is kept.

import { MinnowError, messageOf } from "../errors.js";

export interface Shard {
  readonly size: number;
  /** Fills `into` from `offset`. Returns how many bytes there were. */
  read(into: Uint8Array, offset: number): number | Promise<number>;
}

/** Where a download goes. */
export interface Sink {
  /** The chunk's buffer is used again afterwards. */
  write(chunk: Uint8Array<ArrayBuffer>): void;
  finish(): Shard;
}

export function unreadable(cause: unknown): MinnowError {
  return new MinnowError(
    "corrupt-model",
    `the model's file cannot be read (${messageOf(cause)}); it may have changed or gone`,
  );
}

export function blobShard(blob: Blob): Shard {
  return {
    size: blob.size,
    async read(into, offset) {
      try {
        const bytes = new Uint8Array(await blob.slice(offset, offset + into.length).arrayBuffer());
        into.set(bytes);
        return bytes.length;
      } catch (cause) {
        throw unreadable(cause);
      }
    },
  };
}

const BLOB_BYTES = 8 << 20;

/** Gathers a download in blobs, which the browser may keep on disk, outside the worker's memory. */
export function blobSink(): Sink {
  const blobs: Blob[] = [];
  let chunks: Uint8Array<ArrayBuffer>[] = [];
  let gathered = 0;
  return {
    write(chunk) {
      chunks.push(chunk.slice());
      gathered += chunk.length;
      if (gathered < BLOB_BYTES) return;
      blobs.push(new Blob(chunks));
      chunks = [];
      gathered = 0;
    },
    finish: () => blobShard(new Blob([...blobs, ...chunks])),
  };
}

/** A copy that outlives the shard's file handle. */
export async function detach(shard: Shard): Promise<Shard> {
  const [sink, window] = [blobSink(), new Uint8Array(Math.min(BLOB_BYTES, shard.size))];
  for (let offset = 0; offset < shard.size; offset += window.length)
    sink.write(window.subarray(0, await shard.read(window, offset)));
  return sink.finish();
}
