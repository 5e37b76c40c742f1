// One model's folder in the store, with its lock held: no other tab or worker uses it while a `ModelFolder`
// exists.

import { isNode } from "../../node/builtins.js";
import { MinnowError } from "../../rpc/errors.js";
import { holdFile, removeReleasedFiles, spareHeldFiles } from "../../storage/held-files.js";
import {
  ENTRY_FILES,
  type Entry,
  MODELS_FOLDER,
  measure,
  modelLock,
  NEXT_FILE,
  readEntry,
  readNext,
  type ShardRecord,
  shardFile,
} from "../../storage/layout.js";
import { withLock } from "../../storage/locks.js";
import { openFolder, whenUnlocked } from "../../storage/opfs.js";
import { system } from "../../storage/system.js";
import { DOWNLOAD_FILE, type DownloadRecord } from "../../storage/unfinished-download.js";
import { hasSyncHandles } from "../platform.js";
import { parses, writeFrom, writeRecord } from "../records.js";
import type { StoreLocation } from "./locate.js";
import { quotaError, StoredPartialShard } from "./partial-shard.js";
import { quotaShortfall } from "./quota.js";
import { type KeptRange, keepBlob, keepStored } from "./shard.js";

/** An unfinished download is kept this long, unless its room is needed. */
const RESUME_WITHIN_MS = 7 * 24 * 3600 * 1000;

/** Returns `undefined` where the browser has no storage, as in a private window. */
export async function openStore(create: boolean): Promise<FileSystemDirectoryHandle | undefined> {
  try {
    const isUsable = system().locks && hasSyncHandles();
    return isUsable ? await openFolder([MODELS_FOLDER], create) : undefined;
  } catch {
    return undefined;
  }
}

function filesOf({ sizes, generation }: Entry): string[] {
  return sizes.map((_, index) => shardFile(generation, index));
}

async function namesIn(folder: FileSystemDirectoryHandle): Promise<string[]> {
  const names = [];
  for await (const name of folder.keys()) names.push(name);
  return names;
}

/**
 * Removes an unfinished download's files from a folder, unless the folder has changed since the time
 * `before`.
 */
async function clearAbandoned(root: FileSystemDirectoryHandle, id: string, before: number): Promise<void> {
  const folder = await root.getDirectoryHandle(id);
  if ((await measure(folder)).changedAt >= before) return;
  const names = await namesIn(folder);
  if (!names.includes(ENTRY_FILES[0])) return root.removeEntry(id, { recursive: true });
  const entry = await readEntry(folder);
  // An entry that cannot be read may be a later release's.
  if (!entry || (await readNext(folder, entry))) return;
  const kept = [...ENTRY_FILES, ...filesOf(entry)];
  for (const name of names.filter((name) => !kept.includes(name))) await folder.removeEntry(name);
}

export class ModelFolder {
  readonly location: StoreLocation;
  /** The model that is in use, if there is one. */
  entry: Entry | undefined;
  /** A newer version that is fully downloaded. It replaces `entry` only once it has loaded. */
  next: Entry | undefined;
  readonly #root: FileSystemDirectoryHandle;
  readonly #files = new Map<string, FileSystemSyncAccessHandle>();

  private constructor(root: FileSystemDirectoryHandle, location: StoreLocation) {
    this.#root = root;
    this.location = location;
  }

  static with<T>(
    root: FileSystemDirectoryHandle,
    location: StoreLocation,
    use: (modelFolder: ModelFolder) => Promise<T>,
  ): Promise<T> {
    const modelFolder = new ModelFolder(root, location);
    return withLock(modelLock(location.id), async () => {
      await removeReleasedFiles();
      await modelFolder.#read();
      return use(modelFolder).finally(() => modelFolder.#close([...modelFolder.#files.keys()]));
    });
  }

  get id(): string {
    return this.location.id;
  }

  /** Also migrates an entry of version 1, which may have a secret in its key, and has no owner. */
  async #read(): Promise<void> {
    const folder = await this.#root.getDirectoryHandle(this.id).catch(() => undefined);
    this.entry = folder && (await readEntry(folder));
    this.next = folder && (await readNext(folder, this.entry));
    const { key, owner = this.entry?.owner } = this.location;
    if (this.entry && JSON.stringify([key, owner]) !== JSON.stringify([this.entry.key, this.entry.owner]))
      // With no room to write, the model still loads.
      await this.#writeEntry({ ...this.entry, key, owner }).catch(() => undefined);
  }

  #close(names: string[]): void {
    for (const name of names) {
      this.#files.get(name)?.close();
      this.#files.delete(name);
    }
  }

  /** Creates the file, empty, if it is missing. */
  async #open(name: string): Promise<FileSystemSyncAccessHandle> {
    try {
      const folder = await this.#root.getDirectoryHandle(this.id, { create: true });
      const found = await folder.getFileHandle(name, { create: true });
      const file = this.#files.get(name) ?? (await whenUnlocked(() => found.createSyncAccessHandle()));
      this.#files.set(name, file);
      return file;
    } catch (cause) {
      throw quotaError(cause);
    }
  }

  get #nextGeneration(): number {
    return this.entry ? this.entry.generation + 1 : 0;
  }

  openShard({ generation }: Entry, index: number): Promise<FileSystemSyncAccessHandle> {
    return this.#open(shardFile(generation, index));
  }

  /** The range stays readable when the lock is released, and even when the model is removed. */
  async keepShard(
    { generation, storedAt }: Entry,
    index: number,
    start: number,
    end: number,
  ): Promise<KeptRange> {
    const name = shardFile(generation, index);
    if (!isNode()) return keepStored(await holdFile(this.id, name, storedAt), start);
    const folder = await this.#root.getDirectoryHandle(this.id);
    return keepBlob(await (await folder.getFileHandle(name)).getFile(), start, end);
  }

  /** Opens a shard for downloading, with any blocks that an earlier download left. */
  async openPart(index: number, checksum: (block: Uint8Array) => number): Promise<StoredPartialShard> {
    // The files of `next` are about to be overwritten.
    if (this.next) await this.setNext(undefined);
    if (!this.entry && index === 0) await this.#nameDownload();
    const name = shardFile(this.#nextGeneration, index);
    return new StoredPartialShard(await this.#open(name), await this.#open(`${name}.journal`), checksum);
  }

  /** The record serves only `store.list()`, so the download goes on without it. */
  async #nameDownload(): Promise<void> {
    const record: DownloadRecord = { version: 1, key: this.location.key };
    await writeFrom([MODELS_FOLDER, this.id], DOWNLOAD_FILE, 0, JSON.stringify(record)).catch(
      () => undefined,
    );
  }

  async #writeEntry(entry: Entry): Promise<void> {
    const folder = [MODELS_FOLDER, this.id];
    await writeRecord(folder, ENTRY_FILES, JSON.stringify(entry)).catch((cause) =>
      Promise.reject(quotaError(cause)),
    );
    this.entry = entry;
    if (await parses(folder, ENTRY_FILES[0]))
      await (await this.#root.getDirectoryHandle(this.id)).removeEntry(ENTRY_FILES[1]).catch(() => undefined);
  }

  async setNext(next: Entry | undefined): Promise<void> {
    await writeFrom([MODELS_FOLDER, this.id], NEXT_FILE, 0, next ? JSON.stringify(next) : "").catch((cause) =>
      Promise.reject(quotaError(cause)),
    );
    this.next = next;
  }

  /**
   * Records the downloaded shards as `entry`, or as `next` if there already is one. If this is interrupted,
   * their journals remain valid.
   */
  async commit(sizes: number[], shards: ShardRecord[]): Promise<void> {
    const { key, owner } = this.location;
    const entry: Entry = {
      version: 2,
      key,
      sizes,
      storedAt: Date.now(),
      generation: this.#nextGeneration,
      shards,
      owner,
    };
    await (this.entry ? this.setNext(entry) : this.#writeEntry(entry));
    await this.removeUnusedFiles();
  }

  /** Makes the next version current, and removes the one that it replaces. */
  async promote({ isTried: _, ...entry }: Entry): Promise<void> {
    await this.#writeEntry(entry);
    await this.discardNext();
  }

  discardNext(): Promise<void> {
    this.next = undefined;
    return this.removeUnusedFiles();
  }

  /**
   * Removes every file that belongs to neither `entry` nor `next`. If one stays, the next download overwrites
   * it.
   */
  async removeUnusedFiles(): Promise<void> {
    const { entry, next } = this;
    const kept = [
      ...(entry ? [...ENTRY_FILES, ...filesOf(entry)] : []),
      ...(next ? [NEXT_FILE, ...filesOf(next)] : []),
    ];
    this.#close([...this.#files.keys()].filter((name) => !kept.includes(name)));
    try {
      await spareHeldFiles(this.id, kept);
      if (!entry) return await whenUnlocked(() => this.#root.removeEntry(this.id, { recursive: true }));
      const folder = await this.#root.getDirectoryHandle(this.id);
      for (const name of (await namesIn(folder)).filter((name) => !kept.includes(name)))
        await whenUnlocked(() => folder.removeEntry(name));
    } catch {
      // It is only housekeeping.
    }
  }

  remove(): Promise<void> {
    this.entry = undefined;
    return this.discardNext();
  }

  /** Refuses a download that cannot fit, after clearing away others that were abandoned. */
  async ensureQuota(bytes: number): Promise<void> {
    const isShort = await quotaShortfall(bytes);
    await this.#sweep(isShort ? Number.POSITIVE_INFINITY : Date.now() - RESUME_WITHIN_MS).catch(
      () => undefined,
    );
    const lack = isShort && (await quotaShortfall(bytes));
    if (lack) throw new MinnowError("quota", `${lack}; free some space, or load it with cache: false`);
  }

  async #sweep(before: number): Promise<void> {
    for (const id of await namesIn(this.#root)) {
      const clear = () => clearAbandoned(this.#root, id, before);
      await withLock({ ...modelLock(id), ifAvailable: true }, clear).catch(() => undefined);
    }
  }
}
