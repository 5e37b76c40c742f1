// Says what a model will cost, from its headers alone.

import { BLOCK_BYTES, measure, readEntry, readNext, shardFile } from "../../entries.js";
import { type Delivery, WASM_BYTES } from "../../protocol.js";
import type { Inspection } from "../../types.js";
import type { Options } from "../../wasm/plain.js";
import { hasCode } from "../failure.js";
import { findAdapter } from "../gpu.js";
import type { Bindings } from "../module.js";
import { inPlace } from "../scope.js";
import { readHeaders } from "./checks.js";
import { differs } from "./compare.js";
import { locate } from "./locate.js";
import { lackOfRoom } from "./room.js";
import { blobShard, type Shard } from "./shard.js";
import { openStore } from "./slot.js";
import { type Remote, type RemoteFiles, resolve } from "./sources.js";
import { retrying, Transfer } from "./transfer.js";

/** The size that it gives is the largest there is, since a server's may be missing or that of a compressed body. */
function remoteShard({ url, headers }: Remote): Shard {
  const read = async (into: Uint8Array, offset: number) => {
    const transfer = await Transfer.open(url, headers, offset);
    let [at, filled] = [transfer.start, 0];
    for await (const block of transfer.blocks()) {
      const wanted = block.subarray(Math.max(0, offset + filled - at)).subarray(0, into.length - filled);
      into.set(wanted, filled);
      [at, filled] = [at + BLOCK_BYTES, filled + wanted.length];
      if (filled === into.length) break;
    }
    return filled;
  };
  return { size: Number.MAX_SAFE_INTEGER, read: (into, offset) => retrying(() => read(into, offset)) };
}

/** It takes no lock, so that it answers during a download too. */
async function findShards(files: RemoteFiles, delivery: Delivery, digests: string[], bindings: Bindings) {
  const remotes = () => resolve(files, delivery.headers, digests, bindings);
  const store = delivery.cache ? await openStore(true) : undefined;
  const location = store && (await locate(store, files, delivery, remotes, bindings));
  const folder = location && (await store?.getDirectoryHandle(location.id).catch(() => undefined));
  const current = folder && (await readEntry(folder));
  const next = folder && (await readNext(folder, current));
  // The version that a load would try first.
  const entry = next && !next.isTried ? next : current;
  const open = async (index: number) =>
    blobShard(
      await (
        await (folder as FileSystemDirectoryHandle).getFileHandle(shardFile(entry?.generation ?? 0, index))
      ).getFile(),
    );
  const stored = entry && (await Promise.all([...entry.sizes.keys()].map(open)).catch(() => undefined));
  const offline = (error: unknown) => (hasCode(error, "network", "http") ? undefined : Promise.reject(error));
  return {
    shards: stored ?? (await remotes()).map(remoteShard),
    cachedBytes: folder ? (await measure(folder)).bytes : 0,
    isWhole: entry !== undefined,
    isStale:
      entry &&
      (await (location?.isHidden ? Promise.resolve(undefined) : remotes())
        .then((found) => found && differs(entry, found, bindings))
        .catch(offline)),
    needsStorage: location !== undefined,
  };
}

export async function inspect(delivery: Delivery, options: Options, bindings: Bindings): Promise<Inspection> {
  const files = inPlace(delivery.files, bindings);
  const found =
    files.kind === "blobs"
      ? {
          shards: files.blobs.map(blobShard),
          cachedBytes: 0,
          isWhole: true,
          isStale: undefined,
          needsStorage: false,
        }
      : await findShards(files, delivery, options.sha256, bindings);
  const headers = await readHeaders(found.shards, bindings);
  const { architecture, fileBytes, memoryBytes, contextLength, problem } = JSON.parse(
    headers.describe(options),
  );
  const adapter = options.wantsGpu ? await findAdapter(options.needsGpu) : "";
  const backend = typeof adapter === "string" && !options.needsGpu ? "cpu" : "webgpu";
  const cachedBytes =
    files.kind !== "blobs" && found.isWhole ? fileBytes : Math.min(found.cachedBytes, fileBytes);
  const downloadBytes = found.isWhole ? 0 : fileBytes - cachedBytes;
  const reason = [
    problem,
    options.needsGpu && typeof adapter === "string" && adapter,
    backend === "cpu" &&
      memoryBytes > WASM_BYTES &&
      "the model needs more than the 4 GiB that WebAssembly can address",
    found.needsStorage && (await lackOfRoom(downloadBytes)),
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
