// Checks whether a stored model is stale, by the server's ETag, date or size, without downloading it.

import { BLOCK_BYTES, type Entry } from "../../storage/layout.js";
import type { Bindings } from "../module.js";
import { probe, type RemoteFile } from "./sources.js";
import { Transfer } from "./transfer.js";

/** Fine-tunes of one model have the same size, and may have the same header, so the last block is compared too. */
async function hasSameEnds(
  { url, headers }: RemoteFile,
  checksums: number[],
  bindings: Bindings,
): Promise<boolean> {
  for (const number of new Set([0, checksums.length - 1])) {
    const transfer = await Transfer.open(url, headers, number * BLOCK_BYTES);
    // A server that ignores ranges would send the whole file.
    if (transfer.start !== number * BLOCK_BYTES) {
      transfer.close();
      break;
    }
    for await (const block of transfer.blocks()) {
      if (bindings.checksum(block) !== checksums[number]) return false;
      break;
    }
  }
  return true;
}

/** A date tells two versions of one file apart, but not two files. */
function isDate(version: string): boolean {
  return version.endsWith(" GMT");
}

/**
 * Whether the server's files differ from the stored ones. With `mayBeAnotherFile`, the entry may have come
 * from other URLs altogether.
 */
export async function differs(
  { sizes, shards }: Entry,
  remotes: RemoteFile[],
  bindings: Bindings,
  { mayBeAnotherFile = false } = {},
): Promise<boolean> {
  const shardDiffers = async (remote: RemoteFile, index: number) => {
    const { version, size } = await probe(remote);
    const stored = shards[index];
    if (version && stored?.version) {
      if (version !== stored.version) return true;
      if (!(mayBeAnotherFile && isDate(version))) return false;
    } else if (size > 0 && size !== sizes[index]) return true;
    return !(await hasSameEnds(remote, stored?.checksums ?? [], bindings));
  };
  return remotes.length !== sizes.length || (await Promise.all(remotes.map(shardDiffers))).includes(true);
}
