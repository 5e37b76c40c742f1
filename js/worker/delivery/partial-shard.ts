// A partly downloaded shard: in OPFS with a journal for resuming, or in memory where there is no storage.

import { MinnowError, messageOf } from "../../rpc/errors.js";
import { BLOCK_BYTES } from "../../storage/layout.js";
import { writeAll } from "../records.js";
import { blobShard, type Shard, storedShard } from "./shard.js";
import type { Block } from "./transfer.js";

export interface PartialShard {
  /** The version of the remote file that the blocks came from. */
  readonly version: string | undefined;
  /** One for each block downloaded so far. */
  readonly checksums: readonly number[];
  /** Keeps only the first `blocks`. */
  rewind(blocks: number, version: string | undefined): void;
  /** The caller reuses the block's buffer afterwards. */
  append(block: Block, checksum: number): void;
  finish(): Shard;
}

/** Blobs are outside the worker's memory, and the browser may keep them on disk. */
export class MemoryPartialShard implements PartialShard {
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

export function quotaError(cause: unknown): MinnowError {
  return new MinnowError(
    "quota",
    `the browser cannot store the model (${messageOf(cause)}); free some space, or load it with cache: false`,
  );
}

/** Rethrows any storage failure as a `quota` error. */
export function withQuotaErrors<T>(action: () => T): T {
  try {
    return action();
  } catch (cause) {
    throw quotaError(cause);
  }
}

export function writeAt(file: FileSystemSyncAccessHandle, at: number, bytes: Uint8Array): void {
  withQuotaErrors(() => writeAll(file, at, bytes));
}

/**
 * A download into OPFS. Its journal has a line with the version as JSON, and then a line with each block's
 * checksum. Nothing is flushed during the download, so on resuming a block is kept only if it matches its
 * checksum.
 */
export class StoredPartialShard implements PartialShard {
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
    const shard = storedShard(file);
    const block = new Uint8Array(BLOCK_BYTES);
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
    withQuotaErrors(() => {
      this.#file.truncate(blocks * BLOCK_BYTES);
      // Truncated and not rewritten, so that a crash here loses nothing.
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
    withQuotaErrors(() => this.#file.flush());
    return storedShard(this.#file);
  }
}
