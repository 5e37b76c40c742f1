// Opens a model's shards from the store or the network: the cache policy of model delivery. It verifies and
// repairs stored files, downloads missing ones, and discards those that prove bad.

import type { Progress } from "../../client/types.js";
import { MinnowError, messageOf } from "../../rpc/errors.js";
import type { SourceConfig } from "../../rpc/protocol.js";
import type { Entry } from "../../storage/layout.js";
import { hasCode } from "../errors.js";
import type { Bindings } from "../module.js";
import { inPlace } from "../platform.js";
import { type Download, download } from "./download.js";
import { damagedBlocks, readHeaders, verify } from "./integrity.js";
import { locate } from "./locate.js";
import { ModelFolder, openStore } from "./model-folder.js";
import { MemoryPartialShard, type PartialShard, withQuotaErrors } from "./partial-shard.js";
import { repair } from "./repair.js";
import type { Replacements } from "./replacements.js";
import { blobShard, type Keep, keepBlob, type ProgressCallback, type Shard, storedShard } from "./shard.js";
import { ensureOneEach, type RemoteFile, resolve } from "./sources.js";
import { differs } from "./staleness.js";

export interface DownloadContext {
  bindings: Bindings;
  reporter(phase: Progress["phase"]): ProgressCallback;
  /** Without it, a newer version is only stored, for a later load to try. */
  replacements?: Replacements;
  /** Takes each shard's header as soon as it has been downloaded. */
  onHeader?: Download["onHeader"];
}

interface DownloadRequest extends DownloadContext {
  /** The SHA-256 digests that the app gave, if any. */
  digests: string[];
  refresh: boolean;
  remotes(): Promise<RemoteFile[]>;
}

export interface Provenance {
  /** The model's id in the store, if the shards are there. */
  id?: string;
  /** The stored version's shards, if these are a newer version that is about to replace it. */
  replaced?: Shard[];
  /** Whether its repository on the hub has a projector. */
  hasProjector?: boolean | undefined;
  keep: Keep;
}

type Use<T> = (shards: Shard[], provenance: Provenance) => Promise<T>;

/** The provenance of shards that are blobs. */
function unstored(shards: Shard[]): Provenance {
  return { keep: async (index, start, end) => keepBlob(shards[index]?.blob as Blob, start, end) };
}

const CORRUPTION_ERRORS = ["not-gguf", "corrupt-model", "integrity"];
/** Errors that the file causes, and not the options or the device. */
const BAD_FILE_ERRORS = ["unsupported-model", "template", ...CORRUPTION_ERRORS];

async function fetchShards(request: DownloadRequest, folder?: ModelFolder): Promise<Shard[]> {
  const { bindings, reporter } = request;
  const remotes = await request.remotes();
  const parts = [] as PartialShard[];
  try {
    for (const index of remotes.keys())
      parts.push((await folder?.openPart(index, bindings.checksum)) ?? new MemoryPartialShard());
    await download({
      remotes,
      parts,
      bindings,
      report: reporter("download"),
      onHeader: request.onHeader,
      ensureQuota: async (bytes) => folder?.ensureQuota(bytes),
    });
    const shards = parts.map((part) => part.finish());
    const digests = remotes.map(({ sha256 }) => sha256);
    (await readHeaders(shards, bindings)).free();
    await verify(shards, digests, bindings, reporter("verify"));
    const records = parts.map(({ version, checksums }, index) => ({
      version,
      sha256: digests[index],
      checksums: [...checksums],
      hasProjector: remotes[index]?.hasProjector,
    }));
    await folder?.commit(
      shards.map((shard) => shard.size),
      records,
    );
    return shards;
  } catch (error) {
    // After a network or server error, the partial files stay so that the next load can resume.
    if (!hasCode(error, "network", "http") || parts.every((part) => part.checksums.length === 0))
      await folder?.removeUnusedFiles();
    throw error;
  }
}

function matches(
  shards: Shard[],
  digests: (string | undefined)[],
  request: DownloadRequest,
): Promise<boolean> {
  return verify(shards, digests, request.bindings, request.reporter("verify")).then(
    () => true,
    (error: unknown) => (hasCode(error, "integrity") ? false : Promise.reject(error)),
  );
}

/**
 * Opens the shards of the folder's `entry` or `next`, and repairs damaged blocks. Returns `undefined` if they
 * must be downloaded again.
 */
async function openStored(
  request: DownloadRequest,
  folder: ModelFolder,
  entry: Entry,
): Promise<Shard[] | undefined> {
  const { bindings, digests } = request;
  const shards = [] as Shard[];
  ensureOneEach(digests, entry.sizes.length);
  if (digests.some((digest, index) => digest !== (entry.shards[index]?.sha256 ?? digest))) return undefined;
  for (const [index, size] of entry.sizes.entries()) {
    const file = await folder.openShard(entry, index);
    const checksums = entry.shards[index]?.checksums ?? [];
    if (file.getSize() > size) withQuotaErrors(() => file.truncate(size));
    const blocks = await damagedBlocks(storedShard(file), checksums, bindings);
    const remote = blocks.length > 0 ? (await request.remotes())[index] : undefined;
    const isIntact =
      blocks.length === 0 ||
      (remote &&
        (await repair(file, blocks, checksums, remote, bindings)) &&
        // A checksum catches accidents, but a server could forge one.
        (await matches([storedShard(file)], [entry.shards[index]?.sha256], request)));
    if (!isIntact || file.getSize() !== size) {
      await (entry === folder.next ? folder.discardNext() : folder.remove());
      return undefined;
    }
    shards.push(storedShard(file));
  }
  const unchecked = digests.map((digest, index) => (entry.shards[index]?.sha256 ? undefined : digest));
  return (await matches(shards, unchecked, request)) ? shards : undefined;
}

/**
 * Downloads the server's version as the folder's `next`, if it differs. If the server is unreachable, or its
 * file is bad, nothing changes.
 */
async function refresh(request: DownloadRequest, folder: ModelFolder, entry: Entry): Promise<void> {
  const isStale = async (stored: Entry) => differs(stored, await request.remotes(), request.bindings);
  try {
    if (folder.next && !(await isStale(folder.next)))
      await folder.setNext({ ...folder.next, isTried: false });
    else if (await isStale(entry)) await fetchShards(request, folder);
    else await folder.discardNext();
  } catch (error) {
    if (!hasCode(error, "network", "http", "quota", ...BAD_FILE_ERRORS)) throw error;
    request.replacements?.reasons.push(
      `The stored file is used, since refresh failed (${messageOf(error)}).`,
    );
  }
}

/** Runs `use` on a new download, and deletes the download only if the file itself was at fault. */
async function useNew<T>(request: DownloadRequest, folder: ModelFolder, use: () => Promise<T>): Promise<T> {
  if (folder.next) await request.replacements?.add(folder, folder.next);
  try {
    return await use();
  } catch (error) {
    if (hasCode(error, ...BAD_FILE_ERRORS)) await (folder.next ? folder.discardNext() : folder.remove());
    throw error;
  }
}

async function useStore<T>(request: DownloadRequest, folder: ModelFolder, use: Use<T>): Promise<T> {
  const storedAs = (entry: Entry | undefined): Provenance => ({
    id: folder.id,
    hasProjector: entry?.shards[0]?.hasProjector,
    keep: (...range) => folder.keepShard(entry as Entry, ...range),
  });
  const { replacements } = request;
  // A digest says exactly which version is wanted.
  const isPinned = request.digests.length > 0;
  if (folder.entry && request.refresh && !isPinned) await refresh(request, folder, folder.entry);
  const { entry, next } = folder;
  if (entry && next && !next.isTried && !isPinned && replacements?.takesOptional) {
    replacements.hasOptional = true;
    const shards = await openStored(request, folder, next);
    const openOld = async (index: number) => storedShard(await folder.openShard(entry, index));
    const replaced = await Promise.all([...entry.sizes.keys()].map(openOld));
    if (shards) return useNew(request, folder, () => use(shards, { ...storedAs(next), replaced }));
  }
  try {
    const stored = folder.entry && (await openStored(request, folder, folder.entry));
    if (stored) return await use(stored, storedAs(folder.entry));
  } catch (error) {
    if (!hasCode(error, ...CORRUPTION_ERRORS)) throw error;
    await folder.remove();
  }
  const shards =
    (folder.next && (await openStored(request, folder, folder.next))) ?? (await fetchShards(request, folder));
  return useNew(request, folder, () => use(shards, storedAs(folder.next ?? folder.entry)));
}

/** Runs `use` on a model's shards. If stored shards prove damaged, it runs again on a new download. */
export async function withShards<T>(
  source: SourceConfig,
  digests: string[],
  context: DownloadContext,
  use: Use<T>,
): Promise<T> {
  const { bindings } = context;
  const files = inPlace(source.files, bindings);
  if (files.kind === "blobs") {
    const shards = files.blobs.map(blobShard);
    ensureOneEach(digests, shards.length);
    await verify(shards, digests, bindings, context.reporter("verify"));
    return use(shards, unstored(shards));
  }
  let resolved: Promise<RemoteFile[]> | undefined;
  const remotes = () => {
    resolved ??= resolve(files, source.headers, digests, bindings);
    return resolved;
  };
  const request: DownloadRequest = { ...context, digests, refresh: source.refresh, remotes };
  const store = source.cache ? await openStore(true) : undefined;
  const location = store && (await locate(store, files, source, remotes, bindings));
  if (!store || !location) {
    const shards = await fetchShards(request);
    return use(shards, { ...unstored(shards), hasProjector: (await remotes())[0]?.hasProjector });
  }
  if (location.isHidden)
    request.remotes = () =>
      Promise.reject(new MinnowError("http", "this address has its secrets hidden; load the whole one"));
  return ModelFolder.with(store, location, (folder) => useStore(request, folder, use));
}
