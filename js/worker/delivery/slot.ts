// One model's folder in the store. No other tab or worker uses it while a `Slot` exists.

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
} from "../../entries.js";
import { MinnowError } from "../../errors.js";
import { withLock } from "../../locks.js";
import { openFolder, whenUnlocked } from "../../opfs.js";
import { system } from "../../system.js";
import { parses, writeFrom, writeRecord } from "../records.js";
import { hasSyncHandles } from "../scope.js";
import type { Location } from "./locate.js";
import { cannotStore, StoredPart } from "./part.js";
import { lackOfRoom } from "./room.js";

/** An unfinished download is kept this long, unless its room is needed. */
const RESUME_WITHIN_MS = 7 * 24 * 3600 * 1000;

/** There is none where the browser has no storage, as in a private window. */
export async function openStore(create: boolean): Promise<FileSystemDirectoryHandle | undefined> {
  try {
    const isUsable = system().locks && hasSyncHandles();
    return isUsable ? await openFolder([MODELS_FOLDER], create) : undefined;
  } catch {
    return undefined;
  }
}

function filesOf({ sizes, generation = 0 }: Entry): string[] {
  return sizes.map((_, index) => shardFile(generation, index));
}

async function namesIn(folder: FileSystemDirectoryHandle): Promise<string[]> {
  const names = [];
  for await (const name of folder.keys()) names.push(name);
  return names;
}

/** Removes from a folder what an unfinished download left in it, unless that has changed since `before`. */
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

export class Slot {
  readonly location: Location;
  /** The model that is in use, if there is one. */
  entry: Entry | undefined;
  /** A newer version that is whole. It replaces `entry` only once it has loaded. */
  next: Entry | undefined;
  readonly #root: FileSystemDirectoryHandle;
  readonly #files = new Map<string, FileSystemSyncAccessHandle>();

  private constructor(root: FileSystemDirectoryHandle, location: Location) {
    this.#root = root;
    this.location = location;
  }

  static with<T>(
    root: FileSystemDirectoryHandle,
    location: Location,
    use: (slot: Slot) => Promise<T>,
  ): Promise<T> {
    const slot = new Slot(root, location);
    return withLock(modelLock(location.id), async () => {
      await slot.#read();
      return use(slot).finally(() => slot.#close([...slot.#files.keys()]));
    });
  }

  get id(): string {
    return this.location.id;
  }

  /** It also brings an entry of version 1 up to date: that may have a secret in its key, and has no owner. */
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

  /** One that is missing is made, and is then empty. */
  async #open(name: string): Promise<FileSystemSyncAccessHandle> {
    try {
      const folder = await this.#root.getDirectoryHandle(this.id, { create: true });
      const found = await folder.getFileHandle(name, { create: true });
      const file = this.#files.get(name) ?? (await whenUnlocked(() => found.createSyncAccessHandle()));
      this.#files.set(name, file);
      return file;
    } catch (cause) {
      throw cannotStore(cause);
    }
  }

  get #nextGeneration(): number {
    return this.entry ? (this.entry.generation ?? 0) + 1 : 0;
  }

  openShard({ generation = 0 }: Entry, index: number): Promise<FileSystemSyncAccessHandle> {
    return this.#open(shardFile(generation, index));
  }

  /** With what an earlier download left of it. */
  async openPart(index: number, checksum: (block: Uint8Array) => number): Promise<StoredPart> {
    // It is about to be written over.
    if (this.next) await this.setNext(undefined);
    const name = shardFile(this.#nextGeneration, index);
    return new StoredPart(await this.#open(name), await this.#open(`${name}.journal`), checksum);
  }

  async #writeEntry(entry: Entry): Promise<void> {
    const folder = [MODELS_FOLDER, this.id];
    await writeRecord(folder, ENTRY_FILES, JSON.stringify(entry)).catch((cause) =>
      Promise.reject(cannotStore(cause)),
    );
    this.entry = entry;
    if (await parses(folder, ENTRY_FILES[0]))
      await (await this.#root.getDirectoryHandle(this.id)).removeEntry(ENTRY_FILES[1]).catch(() => undefined);
  }

  async setNext(next: Entry | undefined): Promise<void> {
    await writeFrom([MODELS_FOLDER, this.id], NEXT_FILE, 0, next ? JSON.stringify(next) : "").catch((cause) =>
      Promise.reject(cannotStore(cause)),
    );
    this.next = next;
  }

  /** Makes the parts the model, or if there is one, its next version. If this is cut short, their journals still stand. */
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
    await this.tidy();
  }

  /** Makes the next version the model, and removes the one that it replaces. */
  async promote({ isTried: _, ...entry }: Entry): Promise<void> {
    await this.#writeEntry(entry);
    await this.discardNext();
  }

  discardNext(): Promise<void> {
    this.next = undefined;
    return this.tidy();
  }

  /** Removes every file that is not a whole version's. If one stays, the next download writes over it. */
  async tidy(): Promise<void> {
    const { entry, next } = this;
    const kept = [
      ...(entry ? [...ENTRY_FILES, ...filesOf(entry)] : []),
      ...(next ? [NEXT_FILE, ...filesOf(next)] : []),
    ];
    this.#close([...this.#files.keys()].filter((name) => !kept.includes(name)));
    try {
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
  async makeRoom(bytes: number): Promise<void> {
    const isShort = await lackOfRoom(bytes);
    await this.#sweep(isShort ? Number.POSITIVE_INFINITY : Date.now() - RESUME_WITHIN_MS).catch(
      () => undefined,
    );
    const lack = isShort && (await lackOfRoom(bytes));
    if (lack) throw new MinnowError("quota", `${lack}; free some space, or load it with cache: false`);
  }

  async #sweep(before: number): Promise<void> {
    for (const id of await namesIn(this.#root)) {
      const clear = () => clearAbandoned(this.#root, id, before);
      await withLock({ ...modelLock(id), ifAvailable: true }, clear).catch(() => undefined);
    }
  }
}
