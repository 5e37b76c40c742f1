// What a device remembers of a channel, in minnow/updates-v1/<SHA-256 of its name>, and the files that go with it.

import { callOnce } from "../connection.js";
import { pinnedKey, readText } from "../entries.js";
import { withLock } from "../locks.js";
import { folderName } from "../names.js";
import { openFolder } from "../opfs.js";
import type { RecordFiles } from "../protocol.js";
import { removeModel } from "../store.js";
import type { Manifest, Release } from "./manifest.js";

const UPDATES_FOLDER = "updates-v1";
const STATE_FILES: RecordFiles = ["state.json", "state-copy.json"];

export interface State {
  version: 1;
  /** Places this device in roll-outs. It never leaves the device. */
  seed: string;
  /** The last that was accepted. */
  manifest?: Manifest | undefined;
  current?: Release | undefined;
  previous?: Release | undefined;
  pinned?: string | undefined;
  /** The current version, if it failed to load where the previous one did not. */
  failed?: string | undefined;
  /** Versions that this device was rolled back from. */
  skipped: string[];
  /** The ids of the stored models that the channel may have fetched. */
  owned: string[];
}

/** The weights are one model in the store, and each adapter is another. */
export function partsOf({ shards, adapters }: Release): Promise<{ id: string; bytes: number }[]> {
  const parts = [shards, ...Object.values(adapters).map((file) => [file])];
  return Promise.all(
    parts.map(async (files) => ({
      id: await folderName(pinnedKey(files)),
      bytes: files.reduce((sum, file) => sum + file.bytes, 0),
    })),
  );
}

async function readState(root: FileSystemDirectoryHandle, id: string): Promise<State | undefined> {
  for (const name of STATE_FILES) {
    const state = await root
      .getDirectoryHandle(id)
      .then(async (folder) => JSON.parse(await readText(folder, name)) as State | null)
      .catch(() => undefined);
    if (state?.version === 1) return state;
  }
  return undefined;
}

/** Removes the owned models that are not `needed`, and gives those that are still owned. */
async function release(root: FileSystemDirectoryHandle, id: string, owned: string[], needed: string[]) {
  const [unneeded, kept] = [new Set(owned.filter((model) => !needed.includes(model))), new Set(needed)];
  if (unneeded.size === 0) return [...kept];
  for await (const other of root.keys())
    if (other !== id) for (const model of (await readState(root, other))?.owned ?? []) unneeded.delete(model);
  // One that another tab is using goes next time.
  for (const model of unneeded) await removeModel(model, { ifAvailable: true }).catch(() => kept.add(model));
  return [...kept];
}

export class Ledger {
  readonly #name: string;
  readonly #inUse: (state: State) => Promise<Release[]>;
  /** Serves where the browser has no storage. */
  #remembered: State | undefined;

  constructor(name: string, inUse: (state: State) => Promise<Release[]>) {
    this.#name = name;
    this.#inUse = inUse;
  }

  /** Runs `change` on the latest state, while no other tab can, and saves what it changed unless it throws. */
  async update<T>(change: (state: State) => Promise<T>): Promise<T> {
    const id = await folderName(this.#name);
    return withLock({ name: `minnow/${UPDATES_FOLDER}/${id}`, what: "this channel" }, async () => {
      const root = await openFolder([UPDATES_FOLDER], true).catch(() => undefined);
      const stored = root ? await readState(root, id) : structuredClone(this.#remembered);
      let saved = JSON.stringify(stored);
      const state = stored ?? { version: 1, seed: crypto.randomUUID(), skipped: [], owned: [] };
      const result = await change(state);
      this.#remembered = state;
      if (!root) return result;
      const save = async () => {
        const text = JSON.stringify(state);
        if (text !== saved)
          await callOnce("writeRecord", { folder: [UPDATES_FOLDER, id], names: STATE_FILES, text });
        saved = text;
      };
      const needed = (await Promise.all((await this.#inUse(state)).map(partsOf))).flat().map(({ id }) => id);
      // The switch is saved before anything is removed, so the state never names files that are gone.
      state.owned = [...new Set([...needed, ...state.owned])];
      await save();
      state.owned = await release(root, id, state.owned, needed);
      await save();
      return result;
    });
  }
}
