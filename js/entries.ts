// The layout of stored models, which the page lists and the worker fills.
//
// A model is the folder minnow/v1/<SHA-256 of its key>. Its entry.json is written last, and names its shards' files. Any
// other file belongs to a download that has not finished.

export const MODELS_FOLDER = "v1";
export const ENTRY_FILE = "entry.json";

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
  version: 1;
  /** The hub name, the shards' URLs without any signature, one a line, or a `pinnedKey`. */
  key: string;
  sizes: number[];
  /** Milliseconds since 1970. */
  storedAt: number;
  /** A newer version downloads beside the one in use. The first is 0. */
  generation?: number;
  shards?: ShardRecord[];
}

export function shardFile(generation: number, index: number): string {
  return generation === 0 ? `${index}` : `${generation}-${index}`;
}

/** Files from a manifest are stored by their contents, so two versions can share an address, or their weights. */
export function pinnedKey(files: { sha256: string }[]): string {
  return files.map(({ sha256 }) => `sha256:${sha256}`).join("\n");
}

export function lockName(id: string): string {
  return `minnow/${MODELS_FOLDER}/${id}`;
}

export async function readText(folder: FileSystemDirectoryHandle, name: string): Promise<string> {
  return (await (await folder.getFileHandle(name)).getFile()).text();
}

export async function readEntry(folder: FileSystemDirectoryHandle): Promise<Entry | undefined> {
  try {
    const entry = JSON.parse(await readText(folder, ENTRY_FILE)) as Entry;
    const isWhole = entry.shards?.every(({ checksums }) => Array.isArray(checksums)) ?? true;
    return entry.version === 1 && Array.isArray(entry.sizes) && entry.sizes.length > 0 && isWhole
      ? entry
      : undefined;
  } catch {
    return undefined;
  }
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
