// One model's folder in the store. No other tab or worker uses it while a `Slot` exists.

import {
  ENTRY_FILE,
  type Entry,
  lockName,
  MODELS_FOLDER,
  measure,
  readEntry,
  type ShardRecord,
  shardFile,
} from "../../entries.js";
import { MinnowError } from "../../errors.js";
import { folderName } from "../../names.js";
import { isNamed, openFolder, whenUnlocked } from "../../opfs.js";
import { system } from "../../system.js";
import { hasSyncHandles } from "../scope.js";
import { cannotStore, StoredPart, storing, writeAt } from "./part.js";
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

export class Slot {
  readonly id: string;
  /** The model that is whole, if there is one. */
  entry: Entry | undefined;
  readonly #root: FileSystemDirectoryHandle;
  readonly #key: string;
  readonly #files = new Map<string, FileSystemSyncAccessHandle>();

  private constructor(root: FileSystemDirectoryHandle, id: string, key: string) {
    this.#root = root;
    this.id = id;
    this.#key = key;
  }

  /** Runs `use` with the slot for `key`, or with none where there is no storage. */
  static async with<T>(key: string, use: (slot: Slot | undefined) => Promise<T>): Promise<T> {
    const root = await openStore(true);
    if (!root) return use(undefined);
    const slot = new Slot(root, await folderName(key), key);
    return system().locks.request(lockName(slot.id), async () => {
      slot.entry = await root.getDirectoryHandle(slot.id).then(readEntry, () => undefined);
      return use(slot).finally(() => slot.#close([...slot.#files.keys()]));
    });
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

  openShard(index: number): Promise<FileSystemSyncAccessHandle> {
    return this.#open(shardFile(this.entry?.generation ?? 0, index));
  }

  /** With what an earlier download left of it. */
  async openPart(index: number, checksum: (block: Uint8Array) => number): Promise<StoredPart> {
    const name = shardFile(this.#nextGeneration, index);
    return new StoredPart(await this.#open(name), await this.#open(`${name}.journal`), checksum);
  }

  /** Makes the parts the model. If this is cut short, their journals still stand. */
  async commit(sizes: number[], shards: ShardRecord[]): Promise<void> {
    const entry: Entry = {
      version: 1,
      key: this.#key,
      sizes,
      storedAt: Date.now(),
      generation: this.#nextGeneration,
      shards,
    };
    const [file, bytes] = [await this.#open(ENTRY_FILE), new TextEncoder().encode(JSON.stringify(entry))];
    // Spaces cover a longer entry, so that one write replaces it.
    const padded = new Uint8Array(Math.max(bytes.length, file.getSize())).fill(32);
    padded.set(bytes);
    writeAt(file, 0, padded);
    storing(() => file.flush());
    this.#close([ENTRY_FILE]);
    this.entry = entry;
    await this.tidy();
  }

  /** Removes every file that is not the whole model's. If one stays, the next download writes over it. */
  async tidy(): Promise<void> {
    const { sizes, generation = 0 } = this.entry ?? {};
    const kept = sizes ? [ENTRY_FILE, ...sizes.map((_, index) => shardFile(generation, index))] : [];
    this.#close([...this.#files.keys()].filter((name) => !kept.includes(name)));
    try {
      if (!sizes) return await whenUnlocked(() => this.#root.removeEntry(this.id, { recursive: true }));
      const [folder, names] = [await this.#root.getDirectoryHandle(this.id), [] as string[]];
      for await (const name of folder.keys()) names.push(name);
      for (const name of names.filter((name) => !kept.includes(name)))
        await whenUnlocked(() => folder.removeEntry(name));
    } catch {
      // It is only housekeeping.
    }
  }

  remove(): Promise<void> {
    this.entry = undefined;
    return this.tidy();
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
    const removeIfAbandoned = async (id: string) => {
      const folder = await this.#root.getDirectoryHandle(id);
      const hasEntry = await folder.getFileHandle(ENTRY_FILE).then(
        () => true,
        (error: unknown) => !isNamed(error, "NotFoundError"),
      );
      if (!hasEntry && (await measure(folder)).changedAt < before)
        await this.#root.removeEntry(id, { recursive: true });
    };
    const ids = [];
    for await (const id of this.#root.keys()) ids.push(id);
    for (const id of ids)
      await system().locks.request(
        lockName(id),
        { ifAvailable: true },
        (lock) => lock && removeIfAbandoned(id),
      );
  }
}
