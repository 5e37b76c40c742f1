// Repairs a stored shard by downloading only its damaged blocks.

import { BLOCK_BYTES } from "../../storage/layout.js";
import type { Bindings } from "../module.js";
import { writeAt } from "./partial-shard.js";
import type { RemoteFile } from "./sources.js";
import { Transfer, withRetries } from "./transfer.js";

/** Resolves to false if the server no longer has those bytes. */
export function repair(
  file: FileSystemSyncAccessHandle,
  blocks: number[],
  checksums: number[],
  { url, headers }: RemoteFile,
  bindings: Bindings,
): Promise<boolean> {
  const left = new Set(blocks);
  const attempt = async () => {
    for (const first of left) {
      const transfer = await Transfer.open(url, headers, first * BLOCK_BYTES);
      let number = transfer.start / BLOCK_BYTES;
      for await (const block of transfer.blocks()) {
        if (left.has(number)) {
          if (bindings.checksum(block) !== checksums[number]) return false;
          writeAt(file, number * BLOCK_BYTES, block);
          left.delete(number);
        }
        number++;
        // Where ranges work, the next run of damage gets a request of its own.
        if (left.size === 0 || (!left.has(number) && transfer.start === first * BLOCK_BYTES)) break;
      }
      if (left.has(first)) return false;
    }
    return true;
  };
  return withRetries(attempt, () => -left.size);
}
