// Random access to one file of a model, in OPFS or in a blob.

import { MinnowError, messageOf } from "../../rpc/errors.js";
import { BLOCK_BYTES } from "../../storage/layout.js";
import { sendHeartbeats } from "../../storage/locks.js";

export interface Shard {
  readonly size: number;
  /** Fills `into` from `offset`. Returns how many bytes there were. */
  read(into: Uint8Array, offset: number): number | Promise<number>;
}

export type ProgressCallback = (loaded: number, total: number) => void;

export function totalSize(shards: Shard[]): number {
  return shards.reduce((sum, shard) => sum + shard.size, 0);
}

function unreadable(cause: unknown): MinnowError {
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

export function storedShard(file: FileSystemSyncAccessHandle) {
  return {
    size: file.getSize(),
    read(into, offset): number {
      sendHeartbeats();
      let filled = 0;
      try {
        for (let count = -1; count !== 0 && filled < into.length; filled += count)
          count = file.read(into.subarray(filled), { at: offset + filled });
      } catch (cause) {
        throw unreadable(cause);
      }
      return filled;
    },
  } satisfies Shard;
}

/** A copy that outlives the shard's file handle. */
export async function detach(shard: Shard): Promise<Shard> {
  const blobs = [] as Blob[];
  const window = new Uint8Array(BLOCK_BYTES);
  for (let offset = 0; offset < shard.size; offset += window.length)
    blobs.push(new Blob([window.subarray(0, await shard.read(window, offset))]));
  return blobShard(new Blob(blobs));
}
