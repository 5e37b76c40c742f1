// Random access to one file of a model, in OPFS or in a blob.

import { MinnowError, messageOf } from "../../rpc/errors.js";
import type { HeldFile } from "../../storage/held-files.js";
import { BLOCK_BYTES } from "../../storage/layout.js";
import { sendHeartbeats } from "../../storage/locks.js";

export interface Shard {
  readonly size: number;
  /** Fills `into` from `offset`. Returns how many bytes there were. */
  read(into: Uint8Array, offset: number): number | Promise<number>;
  /** What it reads from, if that is a blob. */
  readonly blob?: Blob;
}

/** A part of a shard that can be read after the load. Its offsets count from its own start. */
export interface KeptRange extends Pick<Shard, "read"> {
  close(): void;
}

/** Keeps the bytes from `start` to `end` of a model's shard. */
export type Keep = (shard: number, start: number, end: number) => Promise<KeptRange>;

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
    blob,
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

/** In a browser it holds only a slice, so the rest of a download that was not stored can be freed. */
export function keepBlob(
  blob: Blob & { open?(): FileSystemSyncAccessHandle },
  start: number,
  end: number,
): KeptRange {
  const file = blob.open?.();
  if (!file) return { read: blobShard(blob.slice(start, end)).read, close() {} };
  const shard = storedShard(file);
  return { read: (into, offset) => shard.read(into, start + offset), close: () => file.close() };
}

/** The file may move once more between being found and being read. */
const READ_TRIES = 3;

/** It reads through a `File`, since a sync handle would lock every other tab out of the model. */
export function keepStored({ find, release }: HeldFile, start: number): KeptRange {
  // With no first value, webpack's minifier takes this for a constant.
  let found: Promise<Shard> | null = null;
  const read = async (into: Uint8Array, offset: number) => {
    for (let tries = 1; ; tries++) {
      found ??= find().then(blobShard, (cause) => Promise.reject(unreadable(cause)));
      const tried = found;
      try {
        return await (await tried).read(into, start + offset);
      } catch (error) {
        if (found === tried) found = null;
        if (tries === READ_TRIES) throw error;
      }
    }
  };
  return { read, close: release };
}

/** A copy that outlives the shard's file handle. */
export async function detach(shard: Shard): Promise<Shard> {
  const blobs = [] as Blob[];
  const window = new Uint8Array(BLOCK_BYTES);
  for (let offset = 0; offset < shard.size; offset += window.length)
    blobs.push(new Blob([window.subarray(0, await shard.read(window, offset))]));
  return blobShard(new Blob(blobs));
}
