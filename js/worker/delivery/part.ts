// A shard while it is being downloaded: in the origin's storage, or where there is none, in memory.

import { BLOCK_BYTES } from "../../entries.js";
import { MinnowError, messageOf } from "../../errors.js";
import { blobShard, type Shard, storedShard } from "./shard.js";
import type { Block } from "./transfer.js";

export interface Part {
  /** Of the file that the blocks came from. */
  readonly version: string | undefined;
  /** One for each block that it has. */
  readonly checksums: readonly number[];
  /** Keeps only the first `blocks`. */
  rewind(blocks: number, version: string | undefined): void;
  /** The block's buffer is used again afterwards. */
  append(block: Block, checksum: number): void;
  finish(): Shard;
}

/** Blobs are outside the worker's memory, and the browser may keep them on disk. */
export class MemoryPart implements Part {
  version: string | undefined;
  readonly checksums: number[] = [];
  readonly #blobs: Blob[] = [];

  rewind(blocks: number, version: string | undefined): void {
    this.version = version;
    this.checksums.length = blocks;
    this.#blobs.length = blocks;
  }

  append(block: Block, checksum: number): void {
    this.#blobs.push(new Blob([block]));
    this.checksums.push(checksum);
  }

  finish(): Shard {
    return blobShard(new Blob(this.#blobs));
  }
}

export function cannotStore(cause: unknown): MinnowError {
  return new MinnowError(
    "quota",
    `the browser cannot store the model (${messageOf(cause)}); free some space, or load it with cache: false`,
  );
}

export function storing<T>(action: () => T): T {
  try {
    return action();
  } catch (cause) {
    throw cannotStore(cause);
  }
}

export function writeAt(file: FileSystemSyncAccessHandle, at: number, bytes: Uint8Array): void {
  for (let done = 0; done < bytes.length; ) {
    const count = storing(() => file.write(bytes.subarray(done), { at: at + done }));
    if (!(count > 0 && count <= bytes.length - done)) throw cannotStore("the disk took no more");
    done += count;
  }
}

/**
 * Its journal has a line with the version as JSON, and then a line with each block's checksum. Nothing is flushed on
 * the way, so a block counts only if it still matches its line.
 */
export class StoredPart implements Part {
  version: string | undefined;
  readonly checksums: number[] = [];
  readonly #file: FileSystemSyncAccessHandle;
  readonly #journal: FileSystemSyncAccessHandle;

  constructor(
    file: FileSystemSyncAccessHandle,
    journal: FileSystemSyncAccessHandle,
    checksum: (block: Uint8Array) => number,
  ) {
    this.#file = file;
    this.#journal = journal;
    const text = new Uint8Array(journal.getSize());
    journal.read(text, { at: 0 });
    const [first = "", ...lines] = new TextDecoder().decode(text).split("\n");
    const [shard, block] = [storedShard(file), new Uint8Array(BLOCK_BYTES)];
    try {
      this.version = JSON.parse(first) ?? undefined;
      for (const line of lines) {
        const found = checksum(block.subarray(0, shard.read(block, this.checksums.length * BLOCK_BYTES)));
        if (`${found}` !== line) break;
        this.checksums.push(found);
      }
    } catch {
      // What cannot be read is fetched again.
    }
  }

  #log(lines: readonly unknown[]): void {
    writeAt(
      this.#journal,
      this.#journal.getSize(),
      new TextEncoder().encode(lines.map((line) => `${line}\n`).join("")),
    );
  }

  rewind(blocks: number, version: string | undefined): void {
    this.version = version;
    this.checksums.length = blocks;
    const head = JSON.stringify(version ?? null);
    storing(() => {
      this.#file.truncate(blocks * BLOCK_BYTES);
      // Cut and not written again, so that a kill here loses nothing.
      this.#journal.truncate(
        blocks === 0 ? 0 : new TextEncoder().encode([head, ...this.checksums, ""].join("\n")).length,
      );
    });
    if (blocks === 0) this.#log([head]);
  }

  append(block: Block, checksum: number): void {
    writeAt(this.#file, this.checksums.length * BLOCK_BYTES, block);
    this.#log([checksum]);
    this.checksums.push(checksum);
  }

  finish(): Shard {
    storing(() => this.#file.flush());
    return storedShard(this.#file);
  }
}
