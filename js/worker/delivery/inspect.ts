// `inspect`: estimates a model's download size and memory use from its headers alone.

import type { Inspection } from "../../client/types.js";
import { MinnowError } from "../../rpc/errors.js";
import type { LoadRequest, SourceConfig } from "../../rpc/protocol.js";
import { BLOCK_BYTES, type Entry, measure, readEntry, readNext, shardFile } from "../../storage/layout.js";
import type { Options } from "../../wasm/plain.js";
import { hasCode, toMinnowError } from "../errors.js";
import { findAdapter } from "../gpu.js";
import { type Bindings, loadMediaCode } from "../module.js";
import { inPlace } from "../platform.js";
import { projectorSource } from "../projector.js";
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
  return { size: Number.POSITIVE_INFINITY, read: (into, offset) => withRetries(() => read(into, offset)) };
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
  const remote = stored ? [] : await remotes();
  return {
    shards: stored ?? remote.map(remoteShard),
    cachedBytes: folder ? (await measure(folder)).bytes : 0,
    isComplete: entry !== undefined,
    isStale:
      entry &&
      (await (location?.isHidden ? Promise.resolve(undefined) : remotes())
        .then((found) => found && differs(entry, found, bindings))
        .catch(offline)),
    needsStorage: location !== undefined,
    id: location?.id,
    hasProjector: entry ? entry.shards[0]?.hasProjector : remote[0]?.hasProjector,
  };
}

/** Reads a source's headers, and says how much of it is stored. */
async function survey(source: SourceConfig, digests: string[], bindings: Bindings) {
  const files = inPlace(source.files, bindings);
  const found =
    files.kind === "blobs"
      ? {
          shards: files.blobs.map(blobShard),
          cachedBytes: 0,
          isComplete: true,
          isStale: undefined,
          needsStorage: false,
          id: undefined,
        }
      : await findShards(files, source, digests, bindings);
  /** The bytes that are stored, and those still to be downloaded. */
  const split = (fileBytes: number): [number, number] => {
    if (found.isComplete) return [files.kind === "blobs" ? 0 : fileBytes, 0];
    const cached = Math.min(found.cachedBytes, fileBytes);
    return [cached, fileBytes - cached];
  };
  return { ...found, headers: await readHeaders(found.shards, bindings), split };
}

export async function inspect(
  request: LoadRequest,
  options: Options,
  bindings: Bindings,
): Promise<Inspection> {
  const model = await survey(request.model, options.sha256, bindings);
  // A projector that would wait for the first picture cannot make a load fail.
  const isNeeded = Boolean(request.projector);
  const source = projectorSource(request, model, bindings);
  const vision =
    source &&
    (await loadMediaCode()
      .then(() => survey(source, [], bindings))
      .catch((error: unknown) => (isNeeded || !toMinnowError(error) ? Promise.reject(error) : undefined)));
  const adapter = options.wantsGpu ? await findAdapter(options.needsGpu) : "";
  const hasGpu = typeof adapter !== "string" || options.needsGpu;
  const {
    architecture,
    fileBytes,
    memoryBytes,
    contextLength,
    backend,
    problem,
    projector = {},
  } = JSON.parse(model.headers.describe(options, hasGpu, request.deviceBytes, vision?.headers));
  if (isNeeded && projector.error) throw new MinnowError(projector.error[0], projector.error[1]);
  const [cachedBytes, downloadBytes] = model.split(fileBytes);
  const [moreCached, moreToDownload] = vision?.split(projector.fileBytes ?? 0) ?? [0, 0];
  const reason = [
    options.needsGpu && typeof adapter === "string" && adapter,
    problem,
    isNeeded && projector.problem,
    model.needsStorage && (await quotaShortfall(downloadBytes + (isNeeded ? moreToDownload : 0))),
  ].find(Boolean);
  return {
    architecture,
    downloadBytes: downloadBytes + moreToDownload,
    cachedBytes: cachedBytes + moreCached,
    memoryBytes: memoryBytes + (projector.memoryBytes ?? 0),
    contextLength,
    backend,
    fits: !reason,
    ...(projector.fileBytes && { projectorBytes: projector.fileBytes }),
    ...(reason && { reason }),
    ...(model.isStale !== undefined && { isStale: model.isStale }),
  };
}
