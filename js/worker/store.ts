// Keeps downloaded models in the origin private file system.
//
// A model is the folder minnow/v1/<SHA-256 of its key>, with shards named 0, 1, … and an entry.json.
// That file is written last: a folder without a valid one is an unfinished download.

import { MinnowError, messageOf } from "../errors.js";
import { folderName, isNamed, openFolder, whenUnlocked } from "../opfs.js";
import { type Shard, type Sink, unreadable } from "./shard.js";

const VERSION = 1;
const ENTRY = "entry.json";

interface Entry {
  version: typeof VERSION;
  /** The hub name, or the shards' URLs, one a line. */
  key: string;
  sizes: number[];
  /** Milliseconds since 1970. */
  storedAt: number;
}

function cannotStore(cause: unknown): MinnowError {
  return new MinnowError(
    "quota",
    `the browser cannot store the model (${messageOf(cause)}); free some space, or load it with cache: false`,
  );
}

function storedShard(handle: FileSystemSyncAccessHandle): Shard {
  return {
    size: handle.getSize(),
    read(into, offset) {
      let filled = 0;
      try {
        for (let count = -1; count !== 0 && filled < into.length; filled += count) {
          count = handle.read(into.subarray(filled), { at: offset + filled });
        }
      } catch (cause) {
        throw unreadable(cause);
      }
      return filled;
    },
  };
}

async function readEntry(folder: FileSystemDirectoryHandle): Promise<Entry | undefined> {
  try {
    const entry = JSON.parse(await (await (await folder.getFileHandle(ENTRY)).getFile()).text()) as Entry;
    return entry.version === VERSION && Array.isArray(entry.sizes) && entry.sizes.length > 0
      ? entry
      : undefined;
  } catch {
    return undefined;
  }
}

function lockName(id: string): string {
  return `minnow/v${VERSION}/${id}`;
}

/** One model's place in the store. No other tab or worker uses it while this exists. */
export class Slot {
  readonly #root: FileSystemDirectoryHandle;
  readonly #id: string;
  readonly #key: string;
  #handles: FileSystemSyncAccessHandle[] = [];

  private constructor(root: FileSystemDirectoryHandle, id: string, key: string) {
    this.#root = root;
    this.#id = id;
    this.#key = key;
  }

  /** Runs `use` with the slot for `key`, or with none where the browser has no storage, as in a private window. */
  static async with<T>(key: string, use: (slot: Slot | undefined) => Promise<T>): Promise<T> {
    let root: FileSystemDirectoryHandle;
    try {
      if (!navigator.locks || !("createSyncAccessHandle" in FileSystemFileHandle.prototype))
        throw new Error("no storage");
      root = await openFolder([`v${VERSION}`], true);
    } catch {
      return use(undefined);
    }
    const slot = new Slot(root, await folderName(key), key);
    return navigator.locks.request(lockName(slot.#id), () => use(slot).finally(() => slot.#closeFiles()));
  }

  async #openFile(name: string, create: boolean): Promise<FileSystemSyncAccessHandle> {
    const folder = await this.#root.getDirectoryHandle(this.#id, { create });
    const file = await folder.getFileHandle(name, { create });
    const handle = await whenUnlocked(() => file.createSyncAccessHandle());
    this.#handles.push(handle);
    return handle;
  }

  #closeFiles(): void {
    for (const handle of this.#handles.splice(0)) handle.close();
  }

  /** The shards, if the model is here and whole. */
  async open(): Promise<Shard[] | undefined> {
    try {
      const entry = await readEntry(await this.#root.getDirectoryHandle(this.#id));
      const shards: Shard[] = [];
      for (const index of entry?.sizes.keys() ?? [])
        shards.push(storedShard(await this.#openFile(String(index), false)));
      return entry?.sizes.every((size, index) => shards[index]?.size === size) ? shards : undefined;
    } catch {
      return undefined;
    }
  }

  async createSink(name: string): Promise<Sink> {
    const handle = await this.#openFile(name, true).catch((cause: unknown) => {
      throw cannotStore(cause);
    });
    const storing = <T>(action: () => T): T => {
      try {
        return action();
      } catch (cause) {
        throw cannotStore(cause);
      }
    };
    let at = 0;
    const write = (chunk: Uint8Array) => {
      for (let rest = chunk; rest.length > 0; ) {
        const count = handle.write(rest, { at });
        if (!(count > 0 && count <= rest.length)) throw new Error("the disk took no more");
        rest = rest.subarray(count);
        at += count;
      }
    };
    const finish = () => {
      handle.truncate(at);
      handle.flush();
      return storedShard(handle);
    };
    return { write: (chunk) => storing(() => write(chunk)), finish: () => storing(finish) };
  }

  /** Marks the shards that were written as whole. */
  async commit(shards: Shard[]): Promise<void> {
    const entry: Entry = {
      version: VERSION,
      key: this.#key,
      sizes: shards.map((shard) => shard.size),
      storedAt: Date.now(),
    };
    const sink = await this.createSink(ENTRY);
    sink.write(new TextEncoder().encode(JSON.stringify(entry)));
    sink.finish();
  }

  async remove(): Promise<void> {
    this.#closeFiles();
    // If it stays, the next download writes over it.
    await whenUnlocked(() => this.#root.removeEntry(this.#id, { recursive: true })).catch(() => undefined);
  }

  /** Frees the space of other downloads that were abandoned, as when a tab closed. */
  async sweep(): Promise<void> {
    const removeIfAbandoned = async (id: string) => {
      const folder = await this.#root.getDirectoryHandle(id);
      const hasEntry = await folder.getFileHandle(ENTRY).then(
        () => true,
        (error: unknown) => !isNamed(error, "NotFoundError"),
      );
      if (!hasEntry) await this.#root.removeEntry(id, { recursive: true });
    };
    try {
      const ids = [];
      for await (const id of this.#root.keys()) ids.push(id);
      for (const id of ids)
        await navigator.locks.request(
          lockName(id),
          { ifAvailable: true },
          (lock) => lock && removeIfAbandoned(id),
        );
    } catch {
      // It is only housekeeping, and the next download tries again.
    }
  }
}
