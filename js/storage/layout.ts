// The layout of the store in the origin private file system (OPFS), shared by the page and the worker.
//
// A model is the folder minnow/v1/<SHA-256 of its key>. Its entry.json is written last, and describes its
// shard files. next.json describes a newer version that is fully downloaded but has not loaded yet. Any other
// file belongs to an unfinished download, which download.json names.
//
// minnow/removed-v1 has the shards that were deleted while a loaded model reads from them: see held-files.ts.
//
// A saved session is the folder minnow/sessions-v1/<SHA-256 of its name>, with its history, its images and
// its KV cache.

import type { RecordFiles } from "../rpc/protocol.js";

export const MODELS_FOLDER = "v1";
export const ENTRY_FILES: RecordFiles = ["entry.json", "entry-copy.json"];
export const NEXT_FILE = "next.json";

export const SESSIONS_FOLDER = "sessions-v1";
export const HISTORY_FILE = "history.jsonl";
export const JOURNAL_FILE = "history-journal.jsonl";
export const KV_CACHE_FILE = "cache";
/** An image's file is named by this and its id. */
export const IMAGE_FILE_PREFIX = "image-";

/** Shards are checked, resumed and repaired in blocks of this size. */
export const BLOCK_BYTES = 1 << 20;

export interface ShardRecord {
  /** Identifies the file's version: its digest, its ETag or its Last-Modified date. */
  version?: string | undefined;
  /** Present if the file was verified against it. */
  sha256?: string | undefined;
  /** The low 32 bits of each block's XXH3. */
  checksums: number[];
  /** Present if its repository on the hub has a projector. */
  hasProjector?: true | undefined;
}

/** The contents of entry.json and next.json. */
export interface Entry {
  /** Version 1 left more query parameters out of a key, so one of its entries may match several URLs. */
  version: 1 | 2;
  /**
   * The `hf:` name, a `cacheKey`, a `pinnedKey`, or the shards' URLs, one per line, with no signature and
   * after `hideSecrets`.
   */
  key: string;
  /** Each shard's size in bytes. */
  sizes: number[];
  /** Milliseconds since 1970. */
  storedAt: number;
  /** Numbers the versions from 0, so that a newer one can download beside the one in use. See `shardFile`. */
  generation: number;
  shards: ShardRecord[];
  /**
   * Only in a folder of version 1: the id of the version 2 key that has adopted it, and whether that key's
   * server was found to have the same files.
   */
  owner?: { id: string; isConfirmed: boolean } | undefined;
  /**
   * Only in next.json: set before the first load of this version, so that a file that crashes the tab is not
   * tried at every load.
   */
  isTried?: boolean;
}

/** Query parameters that only identify a file. Any other may be a secret. */
const PUBLIC_PARAMETER =
  /^(file|filename|name|path|model|quant|v|ver|version|rev|revision|ref|download|dl|raw|alt|format)=([\w./-]|%2[0F])*$/i;

/**
 * Redacts a key for storing and listing. Each secret value is replaced by the folder's `id`, so `load` can
 * still find the folder.
 */
export function hideSecrets(key: string, id: string): string {
  const hide = (parameter: string) =>
    PUBLIC_PARAMETER.test(parameter)
      ? parameter
      : `${/^[^=]*=(?=[^=])/.exec(parameter)?.[0] ?? ""}hidden-${id}`;
  return key.replace(/\?(.+)/g, (_, query: string) => `?${query.split("&").map(hide).join("&")}`);
}

/** Extracts the folder's id from a URL that `hideSecrets` redacted. */
export function hiddenId(url: string): string | undefined {
  return /[?&=]hidden-([0-9a-f]{64})/.exec(url)?.[1];
}

export function shardFile(generation: number, index: number): string {
  return generation === 0 ? `${index}` : `${generation}-${index}`;
}

/**
 * Files from a manifest are keyed by their digests, so two releases can share a URL, or share their weights.
 */
export function pinnedKey(files: { sha256: string }[]): string {
  return files.map(({ sha256 }) => `sha256:${sha256}`).join("\n");
}

/** The projector that an `hf:` name finds has a folder of its own, and is listed and removed with its model. */
export function projectorKey(modelId: string): string {
  return `projector:${modelId}`;
}

export function modelLock(id: string): { name: string; what: string } {
  return { name: `minnow/${MODELS_FOLDER}/${id}`, what: "this model's files" };
}

export async function readText(folder: FileSystemDirectoryHandle, name: string): Promise<string> {
  return (await (await folder.getFileHandle(name)).getFile()).text();
}

/** Returns `undefined` if the file is missing, malformed or of an unknown version. */
async function parseEntry(folder: FileSystemDirectoryHandle, name: string): Promise<Entry | undefined> {
  try {
    const entry = JSON.parse(await readText(folder, name)) as Entry;
    const isValid =
      [1, 2].includes(entry.version) &&
      Array.isArray(entry.sizes) &&
      entry.sizes.length > 0 &&
      Number.isInteger(entry.generation) &&
      entry.shards.every(({ checksums }) => Array.isArray(checksums));
    return isValid ? entry : undefined;
  } catch {
    return undefined;
  }
}

export async function readEntry(folder: FileSystemDirectoryHandle): Promise<Entry | undefined> {
  return (await parseEntry(folder, ENTRY_FILES[0])) ?? parseEntry(folder, ENTRY_FILES[1]);
}

/** Reads the newer version that is waiting to replace `entry`, if there is one. */
export async function readNext(
  folder: FileSystemDirectoryHandle,
  entry: Entry | undefined,
): Promise<Entry | undefined> {
  const next = await parseEntry(folder, NEXT_FILE);
  return entry && next?.generation === entry.generation + 1 ? next : undefined;
}

/**
 * The total size of a folder's files, and their latest modification time. Files that are locked count as
 * empty.
 */
export async function measure(
  folder: FileSystemDirectoryHandle,
): Promise<{ bytes: number; changedAt: number }> {
  let bytes = 0;
  let changedAt = 0;
  for await (const handle of folder.values()) {
    const file = await (handle as FileSystemFileHandle).getFile().catch(() => undefined);
    bytes += file?.size ?? 0;
    changedAt = Math.max(changedAt, file?.lastModified ?? 0);
  }
  return { bytes, changedAt };
}
