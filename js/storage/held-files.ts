// Stored shards that a loaded model still reads from, in any tab. Removing or replacing the model must not stop it.
//
// A reader holds a shared Web Lock that names the file. Whoever deletes such a file moves it to minnow/removed-v1
// instead, and it is deleted from there once no one holds the lock. Node needs none of this, since an open file
// outlives its name.

import { isNode } from "../node/builtins.js";
import { MODELS_FOLDER } from "./layout.js";
import { isDomException, moveFile, openFolder, whenUnlocked } from "./opfs.js";

const REMOVED_FOLDER = "removed-v1";
const LOCK_PREFIX = `minnow/${REMOVED_FOLDER}/`;

export interface HeldFile {
  /** The file's present contents. A `File` becomes unreadable when it is moved, and this then finds it again. */
  find(): Promise<File>;
  release(): void;
}

const fileIn = async (path: string[], name: string) => (await openFolder(path, false)).getFileHandle(name);

/** Call it with the model's lock held. `storedAt` tells the file from a later download of the same name. */
export function holdFile(id: string, name: string, storedAt: number): Promise<HeldFile> {
  const key = `${id}.${name}.${storedAt}`;
  const find = async () =>
    (await fileIn([REMOVED_FOLDER], key).catch(() => fileIn([MODELS_FOLDER, id], name))).getFile();
  return new Promise((resolve, reject) => {
    const hold = () => new Promise<void>((release) => resolve({ find, release }));
    navigator.locks.request(LOCK_PREFIX + key, { mode: "shared" }, hold).catch(reject);
  });
}

async function heldKeys(): Promise<string[]> {
  const { held = [] } = isNode() ? {} : await navigator.locks.query();
  return held.flatMap(({ name }) => (name?.startsWith(LOCK_PREFIX) ? name.slice(LOCK_PREFIX.length) : []));
}

/** Call it with the model's lock held, before deleting all of its files but those in `kept`. */
export async function spareHeldFiles(id: string, kept: string[] = []): Promise<void> {
  for (const key of await heldKeys()) {
    const [owner, name = ""] = key.split(".");
    if (owner !== id || kept.includes(name) || (await fileIn([REMOVED_FOLDER], key).catch(() => false)))
      continue;
    const move = async () =>
      moveFile(await fileIn([MODELS_FOLDER, id], name), await openFolder([REMOVED_FOLDER], true), key);
    await whenUnlocked(move).catch(
      (error) => isDomException(error, "NotFoundError") || Promise.reject(error),
    );
  }
}

/** Deletes the spared files that no model reads any more. */
export async function removeReleasedFiles(): Promise<void> {
  try {
    const folder = await openFolder([REMOVED_FOLDER], false);
    const keys = [];
    for await (const key of folder.keys()) keys.push(key);
    // Asked after the listing, so that a file that is spared meanwhile is not taken for a released one.
    const held = await heldKeys();
    for (const key of keys) if (!held.includes(key)) await folder.removeEntry(key);
  } catch {
    // There are none, or the next call removes them.
  }
}
