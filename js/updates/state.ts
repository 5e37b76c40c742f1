// A channel's state on this device, in minnow/updates-v1/<SHA-256 of its name>, and the removal of the stored
// models that it no longer needs.

import { removeModel } from "../client/store.js";
import { callOnce } from "../rpc/connection.js";
import type { RecordFiles } from "../rpc/protocol.js";
import { pinnedKey, readText } from "../storage/layout.js";
import { withLock } from "../storage/locks.js";
import { openFolder } from "../storage/opfs.js";
import { sha256Hex } from "../storage/sha256.js";
import type { Manifest, Release } from "./manifest.js";

const UPDATES_FOLDER = "updates-v1";
const STATE_FILES: RecordFiles = ["state.json", "state-copy.json"];

export interface State {
  version: 1;
  /** Decides this device's roll-out buckets. It never leaves the device. */
  seed: string;
  /** The last manifest that was accepted. */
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

/** A release's entries in the store: one for the weights, and one for each LoRA adapter. */
export function partsOf({ shards, adapters }: Release): Promise<{ id: string; bytes: number }[]> {
  const parts = [shards, ...Object.values(adapters).map((file) => [file])];
  return Promise.all(
    parts.map(async (files) => ({
      id: await sha256Hex(pinnedKey(files)),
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

/**
 * Removes the owned models that neither this channel nor another needs. Returns those that are still owned.
 */
async function removeUnneeded(
  root: FileSystemDirectoryHandle,
  id: string,
  owned: string[],
  needed: string[],
) {
  const unneeded = new Set(owned.filter((model) => !needed.includes(model)));
  const kept = new Set(needed);
  if (unneeded.size === 0) return [...kept];
  for await (const other of root.keys())
    if (other !== id) for (const model of (await readState(root, other))?.owned ?? []) unneeded.delete(model);
  // A model that another tab has locked is removed at a later update.
  for (const model of unneeded) await removeModel(model, { ifAvailable: true }).catch(() => kept.add(model));
  return [...kept];
}

export class ChannelStateStore {
  readonly #name: string;
  readonly #assetsUrl: string | undefined;
  readonly #inUse: (state: State) => Promise<Release[]>;
  /** The state, where the browser has no storage. */
  #inMemory: State | undefined;

  constructor(name: string, assetsUrl: string | undefined, inUse: (state: State) => Promise<Release[]>) {
    this.#name = name;
    this.#assetsUrl = assetsUrl;
    this.#inUse = inUse;
  }

  /** Runs `change` on the latest state, while no other tab can, and saves what it changed unless it throws. */
  async update<T>(change: (state: State) => Promise<T>): Promise<T> {
    const id = await sha256Hex(this.#name);
    return withLock({ name: `minnow/${UPDATES_FOLDER}/${id}`, what: "this channel" }, async () => {
      const root = await openFolder([UPDATES_FOLDER], true).catch(() => undefined);
      const stored = root ? await readState(root, id) : structuredClone(this.#inMemory);
      let saved = JSON.stringify(stored);
      const state = stored ?? { version: 1, seed: crypto.randomUUID(), skipped: [], owned: [] };
      const result = await change(state);
      this.#inMemory = state;
      if (!root) return result;
      const save = async () => {
        const text = JSON.stringify(state);
        const record = { folder: [UPDATES_FOLDER, id], names: STATE_FILES, text };
        if (text !== saved) await callOnce("writeRecord", record, { assetsUrl: this.#assetsUrl });
        saved = text;
      };
      const needed = (await Promise.all((await this.#inUse(state)).map(partsOf))).flat().map(({ id }) => id);
      // The switch is saved before anything is removed, so the state never names files that are gone.
      state.owned = [...new Set([...needed, ...state.owned])];
      await save();
      state.owned = await removeUnneeded(root, id, state.owned, needed);
      await save();
      return result;
    });
  }
}
