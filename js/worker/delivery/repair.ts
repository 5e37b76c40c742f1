// Fetches again only the blocks of a stored shard that were damaged.

import { BLOCK_BYTES } from "../../entries.js";
import type { Bindings } from "../module.js";
import { writeAt } from "./part.js";
import type { Remote } from "./sources.js";
import { retrying, Transfer } from "./transfer.js";

/** Gives false if the server no longer has those bytes. */
export function repair(
  file: FileSystemSyncAccessHandle,
  blocks: number[],
  checksums: number[],
  { url, headers }: Remote,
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
  return retrying(attempt, () => -left.size);
}
