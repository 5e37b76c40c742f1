// `inspect`: estimates a model's download size and memory use from its GGUF headers alone.

import type { Inspection } from "../../client/types.js";
import type { SourceConfig } from "../../rpc/protocol.js";
import { BLOCK_BYTES, type Entry, measure, readEntry, readNext, shardFile } from "../../storage/layout.js";
import type { Options } from "../../wasm/plain.js";
import { hasCode } from "../errors.js";
import { findAdapter } from "../gpu.js";
import type { Bindings } from "../module.js";
import { inPlace } from "../platform.js";
import { readHeaders } from "./integrity.js";
import { locate } from "./locate.js";
import { openStore } from "./model-folder.js";
import { quotaShortfall } from "./quota.js";
import { blobShard, type Shard } from "./shard.js";
import { type RemoteFile, type RemoteSource, resolve } from "./sources.js";
import { differs } from "./staleness.js";
import { Transfer, withRetries } from "./transfer.js";

/**
 * Reads a remote file with range requests. Its size is left unbounded, since the server's may be missing or
 * be that of a compressed body.
 */
function remoteShard({ url, headers }: RemoteFile): Shard {
  const read = async (into: Uint8Array, offset: number) => {
    const transfer = await Transfer.open(url, headers, offset);
    let at = transfer.start;
    let filled = 0;
    for await (const block of transfer.blocks()) {
      const wanted = block.subarray(Math.max(0, offset + filled - at)).subarray(0, into.length - filled);
      into.set(wanted, filled);
      at += BLOCK_BYTES;
      filled += wanted.length;
      if (filled === into.length) break;
    }
    return filled;
  };
  return { size: Number.MAX_SAFE_INTEGER, read: (into, offset) => withRetries(() => read(into, offset)) };
}

/**
 * Finds the shards in the store, or else on the server. It takes no lock, so that it works during a download
 * too.
 */
async function findShards(files: RemoteSource, source: SourceConfig, digests: string[], bindings: Bindings) {
  const remotes = () => resolve(files, source.headers, digests, bindings);
  const store = source.cache ? await openStore(true) : undefined;
  const location = store && (await locate(store, files, source, remotes, bindings));
  const folder = location && (await store?.getDirectoryHandle(location.id).catch(() => undefined));
  const current = folder && (await readEntry(folder));
  const next = folder && (await readNext(folder, current));
  // The version that a load would try first.
  const entry = next && !next.isTried ? next : current;
  const openStored = (folder: FileSystemDirectoryHandle, { sizes, generation }: Entry) =>
    Promise.all(
      sizes.map(async (_, index) => {
        const handle = await folder.getFileHandle(shardFile(generation, index));
        return blobShard(await handle.getFile());
      }),
    );
  const stored = folder && entry && (await openStored(folder, entry).catch(() => undefined));
  const offline = (error: unknown) => (hasCode(error, "network", "http") ? undefined : Promise.reject(error));
  return {
    shards: stored ?? (await remotes()).map(remoteShard),
    cachedBytes: folder ? (await measure(folder)).bytes : 0,
    isComplete: entry !== undefined,
    isStale:
      entry &&
      (await (location?.isHidden ? Promise.resolve(undefined) : remotes())
        .then((found) => found && differs(entry, found, bindings))
        .catch(offline)),
    needsStorage: location !== undefined,
  };
}

export async function inspect(
  source: SourceConfig,
  options: Options,
  deviceBytes: number,
  bindings: Bindings,
): Promise<Inspection> {
  const files = inPlace(source.files, bindings);
  const found =
    files.kind === "blobs"
      ? {
          shards: files.blobs.map(blobShard),
          cachedBytes: 0,
          isComplete: true,
          isStale: undefined,
          needsStorage: false,
        }
      : await findShards(files, source, options.sha256, bindings);
  const headers = await readHeaders(found.shards, bindings);
  const adapter = options.wantsGpu ? await findAdapter(options.needsGpu) : "";
  const { architecture, fileBytes, memoryBytes, contextLength, backend, problem } = JSON.parse(
    headers.describe(options, typeof adapter !== "string" || options.needsGpu, deviceBytes),
  );
  const cachedBytes =
    files.kind !== "blobs" && found.isComplete ? fileBytes : Math.min(found.cachedBytes, fileBytes);
  const downloadBytes = found.isComplete ? 0 : fileBytes - cachedBytes;
  const reason = [
    options.needsGpu && typeof adapter === "string" && adapter,
    problem,
    found.needsStorage && (await quotaShortfall(downloadBytes)),
  ].find(Boolean);
  const optional = {
    ...(reason && { reason }),
    ...(found.isStale !== undefined && { isStale: found.isStale }),
  };
  return {
    architecture,
    downloadBytes,
    cachedBytes,
    memoryBytes,
    contextLength,
    backend,
    fits: !reason,
    ...optional,
  };
}
