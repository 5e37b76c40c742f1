// `store` and `inspect`: list, prefetch and remove stored models, and estimate what a model needs.

import { invalidArgument } from "../rpc/arguments.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import { removeReleasedFiles, spareHeldFiles } from "../storage/held-files.js";
import {
  hideSecrets,
  MODELS_FOLDER,
  measure,
  modelLock,
  projectorKey,
  readEntry,
  readNext,
} from "../storage/layout.js";
import { withLock } from "../storage/locks.js";
import { isDomException, openFolder, requestPersistence, whenUnlocked } from "../storage/opfs.js";
import { sha256Hex } from "../storage/sha256.js";
import { system } from "../storage/system.js";
import { readDownloadKey } from "../storage/unfinished-download.js";
import { callWorkerOnce } from "./load.js";
import type { Inspection, LoadOptions, Source, Store, StoredModel } from "./types.js";

/**
 * Reports a model's download size, its memory use and whether it fits this device. It reads only the GGUF
 * headers.
 */
export function inspect(source: Source, options?: LoadOptions): Promise<Inspection> {
  return callWorkerOnce("inspect", source, options);
}

/** Resolves to `undefined` before the first download, or if the browser has no storage. */
async function modelsFolder(): Promise<FileSystemDirectoryHandle | undefined> {
  await removeReleasedFiles();
  return openFolder([MODELS_FOLDER], false).catch(() => undefined);
}

async function describe(root: FileSystemDirectoryHandle, id: string): Promise<StoredModel> {
  const folder = await root.getDirectoryHandle(id);
  const entry = await readEntry(folder);
  if (!entry) {
    const source = (await readDownloadKey(folder))?.split("\n")[0];
    return { id, ...(source && { source }), bytes: (await measure(folder)).bytes, isComplete: false };
  }
  const next = await readNext(folder, entry);
  const bytes = [...entry.sizes, ...(next?.sizes ?? [])].reduce((sum, size) => sum + size, 0);
  // An entry of version 1 is not redacted on disk until its next load.
  const [source = ""] = hideSecrets(entry.key, id).split("\n");
  return { id, source, bytes, storedAt: (next ?? entry).storedAt, isComplete: true };
}

/** A model, with the bytes of the projector that its `hf:` name found. */
async function describeWithProjector(root: FileSystemDirectoryHandle, id: string): Promise<StoredModel> {
  const model = await describe(root, id);
  const projector = await describe(root, await sha256Hex(projectorKey(id))).catch(() => undefined);
  return { ...model, bytes: model.bytes + (projector?.bytes ?? 0) };
}

export async function removeModel(id: string, { ifAvailable = false } = {}): Promise<boolean> {
  const root = await modelsFolder();
  if (!root) return false;
  try {
    await withLock({ ...modelLock(id), ifAvailable }, async () => {
      await spareHeldFiles(id);
      await whenUnlocked(() => root.removeEntry(id, { recursive: true }));
    });
    return true;
  } catch (cause) {
    if (isDomException(cause, "NotFoundError")) return false;
    throw new MinnowError("busy", `the model cannot be removed now (${messageOf(cause)})`);
  }
}

/** The models that are kept in this origin's storage. */
export const store: Store = {
  async list() {
    const root = await modelsFolder();
    const models = [] as StoredModel[];
    if (!root) return models;
    // Another tab may remove one meanwhile.
    for await (const id of root.keys())
      await describeWithProjector(root, id).then(
        (model) => models.push(model),
        () => undefined,
      );
    // A projector whose model has gone is listed, so that it can be removed.
    return models.filter(({ source }) => !models.some(({ id }) => source === projectorKey(id)));
  },

  async prefetch(source, options) {
    if (options?.cache === false)
      throw invalidArgument("prefetch stores the model, so it cannot take cache: false");
    requestPersistence({ allowsPrompt: true });
    const id = await callWorkerOnce("prefetch", source, options);
    return describeWithProjector(await openFolder([MODELS_FOLDER], false), id);
  },

  async remove(id) {
    if (typeof id !== "string" || !/^[0-9a-f]{64}$/.test(id))
      throw invalidArgument("the id must be one that list() gave");
    await removeModel(await sha256Hex(projectorKey(id)));
    return removeModel(id);
  },

  async usage() {
    const modelBytes = (await store.list()).reduce((sum, model) => sum + model.bytes, 0);
    const { usage = 0, quota = 0 } = (await system().storage?.estimate?.()) ?? {};
    const isPersistent = (await system().storage?.persisted?.()) ?? false;
    return { modelBytes, originBytes: usage, quotaBytes: quota, isPersistent };
  },
};
