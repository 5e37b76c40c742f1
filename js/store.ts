// Lists, fetches and removes stored models, and says what one would cost.

import { invalid } from "./arguments.js";
import { hideSecrets, MODELS_FOLDER, measure, modelLock, readEntry, readNext } from "./entries.js";
import { MinnowError, messageOf } from "./errors.js";
import { askWorker } from "./load.js";
import { withLock } from "./locks.js";
import { isNamed, openFolder, whenUnlocked } from "./opfs.js";
import { requestPersistence } from "./persistence.js";
import { system } from "./system.js";
import type { Inspection, LoadOptions, Source, Store, StoredModel } from "./types.js";

/** Reads only a model's headers. */
export function inspect(source: Source, options?: LoadOptions): Promise<Inspection> {
  return askWorker("inspect", source, options);
}

/** There is none before the first download, or where the browser has no storage. */
function modelsFolder(): Promise<FileSystemDirectoryHandle | undefined> {
  return openFolder([MODELS_FOLDER], false).catch(() => undefined);
}

async function describe(root: FileSystemDirectoryHandle, id: string): Promise<StoredModel> {
  const folder = await root.getDirectoryHandle(id);
  const entry = await readEntry(folder);
  if (!entry) return { id, bytes: (await measure(folder)).bytes, isComplete: false };
  const next = await readNext(folder, entry);
  const bytes = [...entry.sizes, ...(next?.sizes ?? [])].reduce((sum, size) => sum + size, 0);
  // An entry of version 1 has its secrets until it is next loaded.
  const [source = ""] = hideSecrets(entry.key, id).split("\n");
  return { id, source, bytes, storedAt: (next ?? entry).storedAt, isComplete: true };
}

export async function removeModel(id: string, { ifAvailable = false } = {}): Promise<boolean> {
  const root = await modelsFolder();
  if (!root) return false;
  try {
    await withLock({ ...modelLock(id), ifAvailable }, () =>
      whenUnlocked(() => root.removeEntry(id, { recursive: true })),
    );
    return true;
  } catch (cause) {
    if (isNamed(cause, "NotFoundError")) return false;
    throw new MinnowError("busy", `the model cannot be removed now (${messageOf(cause)})`);
  }
}

export const store: Store = {
  async list() {
    const [root, models] = [await modelsFolder(), [] as StoredModel[]];
    if (!root) return models;
    // Another tab may remove one meanwhile.
    for await (const id of root.keys())
      await describe(root, id).then(
        (model) => models.push(model),
        () => undefined,
      );
    return models;
  },

  async prefetch(source, options) {
    if (options?.cache === false) throw invalid("prefetch stores the model, so it cannot take cache: false");
    requestPersistence({ allowsPrompt: true });
    const id = await askWorker("prefetch", source, options);
    return describe(await openFolder([MODELS_FOLDER], false), id);
  },

  async remove(id) {
    if (typeof id !== "string" || !/^[0-9a-f]{64}$/.test(id))
      throw invalid("the id must be one that list() gave");
    return removeModel(id);
  },

  async usage() {
    const { usage = 0, quota = 0 } = (await system().storage?.estimate?.()) ?? {};
    const modelBytes = (await store.list()).reduce((sum, model) => sum + model.bytes, 0);
    const isPersistent = (await system().storage?.persisted?.()) ?? false;
    return { modelBytes, originBytes: usage, quotaBytes: quota, isPersistent };
  },
};
