// Integrity checks on shards: their GGUF headers, their SHA-256, and the per-block checksums from their
// download.

import { MinnowError } from "../../rpc/errors.js";
import { BLOCK_BYTES } from "../../storage/layout.js";
import type { Headers } from "../../wasm/plain.js";
import { type Bindings, loadCodeFor } from "../module.js";
import { type ProgressCallback, type Shard, totalSize } from "./shard.js";

/**
 * Parses each shard's GGUF header, and fails if a shard is shorter than its header says. The caller frees the
 * result.
 */
export async function readHeaders(shards: Shard[], bindings: Bindings): Promise<Headers> {
  const headers = new bindings.Headers();
  for (const shard of shards) {
    headers.begin(shard.size);
    for (let isWhole = false; !isWhole; ) {
      const [offset = 0, length = 0] = headers.wanted();
      const bytes = new Uint8Array(length);
      await shard.read(bytes, offset);
      if (offset === 0) await loadCodeFor(bytes);
      isWhole = headers.feed(bytes);
    }
  }
  return headers;
}

/** Calls `visit` on each block of the shards that `isWanted`. */
async function scan(
  shards: Shard[],
  isWanted: (index: number) => boolean,
  report: ProgressCallback | undefined,
  visit: (index: number, block: Uint8Array) => void,
): Promise<void> {
  const window = new Uint8Array(BLOCK_BYTES);
  const total = totalSize(shards.filter((_, index) => isWanted(index)));
  let loaded = 0;
  for (const [index, shard] of shards.entries()) {
    for (let offset = 0; isWanted(index) && offset < shard.size; offset += BLOCK_BYTES) {
      const block = window.subarray(0, await shard.read(window, offset));
      visit(index, block);
      loaded += block.length;
      report?.(loaded, total);
    }
  }
}

export async function verify(
  shards: Shard[],
  expected: (string | undefined)[],
  bindings: Bindings,
  report: ProgressCallback,
): Promise<void> {
  const digests = shards.map(() => new bindings.Digest());
  await scan(
    shards,
    (index) => expected[index] !== undefined,
    report,
    (index, block) => digests[index]?.update(block),
  );
  for (const [index, found] of digests.map((digest) => digest.finish()).entries()) {
    if (found !== (expected[index] ?? found)) {
      throw new MinnowError(
        "integrity",
        `file ${index + 1} has the SHA-256 ${found}, not ${expected[index]}; it is damaged, or another version`,
      );
    }
  }
}

/** The indices of the blocks that are missing or fail their checksum. */
export async function damagedBlocks(
  shard: Shard,
  checksums: number[],
  bindings: Bindings,
): Promise<number[]> {
  const found: number[] = [];
  await scan(
    [shard],
    () => true,
    undefined,
    (_, block) => found.push(bindings.checksum(block)),
  );
  return [...checksums.keys()].filter((block) => found[block] !== checksums[block]);
}
