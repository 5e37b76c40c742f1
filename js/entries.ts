// The layout of stored models, which the page lists and the worker fills.
//
// A model is the folder minnow/v1/<SHA-256 of its key>. Its entry.json is written last, and names its shards' files. A
// newer version that is whole, and has yet to load, is named by next.json. Any other file belongs to a download that has
// not finished.

import type { RecordFiles } from "./protocol.js";

export const MODELS_FOLDER = "v1";
export const ENTRY_FILES: RecordFiles = ["entry.json", "entry-copy.json"];
export const NEXT_FILE = "next.json";

/** Shards are checked, resumed and repaired in blocks of this size. */
export const BLOCK_BYTES = 1 << 20;

export interface ShardRecord {
  /** What stood for this version of the file: its digest, its ETag or its date. */
  version?: string | undefined;
  /** If it was checked. */
  sha256?: string | undefined;
  /** The low 32 bits of each block's XXH3. */
  checksums: number[];
}

export interface Entry {
  /** Version 1 left more parameters out of a key, so one of its entries may stand for several URLs. */
  version: 1 | 2;
  /** The hub name, the shards' URLs without any signature, one a line, a `cacheKey` or a `pinnedKey`: see `hideSecrets`. */
  key: string;
  sizes: number[];
  /** Milliseconds since 1970. */
  storedAt: number;
  /** A newer version downloads beside the one in use. The first is 0. */
  generation?: number;
  shards?: ShardRecord[];
  /** For a folder of version 1: the one key that it now serves beside its own, and whether the server has borne that out. */
  owner?: { id: string; isConfirmed: boolean } | undefined;
  /** In next.json: a load has begun with it. One that ends the tab is then not tried at every load. */
  isTried?: boolean;
}

/** Parameters that name a file. Any other may be a secret. */
const TELLING =
  /^(file|filename|name|path|model|quant|v|ver|version|rev|revision|ref|download|dl|raw|alt|format)=([\w./-]|%2[0F])*$/i;

/** A key as it is stored and listed. The folder's `id` stands in for each hidden value, so `load` can find it again. */
export function hideSecrets(key: string, id: string): string {
  const hide = (parameter: string) =>
    TELLING.test(parameter) ? parameter : `${/^[^=]*=(?=[^=])/.exec(parameter)?.[0] ?? ""}hidden-${id}`;
  return key.replace(/\?(.+)/g, (_, query: string) => `?${query.split("&").map(hide).join("&")}`);
}

/** The id in a URL that `hideSecrets` gave. */
export function hiddenId(url: string): string | undefined {
  return /[?&=]hidden-([0-9a-f]{64})/.exec(url)?.[1];
}

export function shardFile(generation: number, index: number): string {
  return generation === 0 ? `${index}` : `${generation}-${index}`;
}

/** Files from a manifest are stored by their contents, so two versions can share an address, or their weights. */
export function pinnedKey(files: { sha256: string }[]): string {
  return files.map(({ sha256 }) => `sha256:${sha256}`).join("\n");
}

export function modelLock(id: string): { name: string; what: string } {
  return { name: `minnow/${MODELS_FOLDER}/${id}`, what: "this model's files" };
}

export async function readText(folder: FileSystemDirectoryHandle, name: string): Promise<string> {
  return (await (await folder.getFileHandle(name)).getFile()).text();
}

async function parseEntry(folder: FileSystemDirectoryHandle, name: string): Promise<Entry | undefined> {
  try {
    const entry = JSON.parse(await readText(folder, name)) as Entry;
    const isWhole = entry.shards?.every(({ checksums }) => Array.isArray(checksums)) ?? true;
    return [1, 2].includes(entry.version) && Array.isArray(entry.sizes) && entry.sizes.length > 0 && isWhole
      ? entry
      : undefined;
  } catch {
    return undefined;
  }
}

export async function readEntry(folder: FileSystemDirectoryHandle): Promise<Entry | undefined> {
  return (await parseEntry(folder, ENTRY_FILES[0])) ?? parseEntry(folder, ENTRY_FILES[1]);
}

/** The version that waits to replace `entry`, if one does. */
export async function readNext(
  folder: FileSystemDirectoryHandle,
  entry: Entry | undefined,
): Promise<Entry | undefined> {
  const next = await parseEntry(folder, NEXT_FILE);
  return entry && next?.generation === (entry.generation ?? 0) + 1 ? next : undefined;
}

/** The size of a folder's files, and when one last changed. Those that are in use count as empty. */
export async function measure(
  folder: FileSystemDirectoryHandle,
): Promise<{ bytes: number; changedAt: number }> {
  let [bytes, changedAt] = [0, 0];
  for await (const handle of folder.values()) {
    const file = await (handle as FileSystemFileHandle).getFile().catch(() => undefined);
    [bytes, changedAt] = [bytes + (file?.size ?? 0), Math.max(changedAt, file?.lastModified ?? 0)];
  }
  return { bytes, changedAt };
}
