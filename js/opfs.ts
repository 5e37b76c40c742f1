// Finds Minnow's folders in the origin private file system, from a page or a worker.

import { system } from "./system.js";

/** Rejects where the browser has no storage, as in a private window. */
export async function openFolder(path: string[], create: boolean): Promise<FileSystemDirectoryHandle> {
  let folder = await system().storage.getDirectory();
  for (const name of ["minnow", ...path]) folder = await folder.getDirectoryHandle(name, { create });
  return folder;
}

export function isNamed(thrown: unknown, ...names: string[]): boolean {
  return thrown instanceof DOMException && names.includes(thrown.name);
}

/** A worker that was just terminated keeps its files locked for a moment. */
const UNLOCK_TRIES = 100;
const UNLOCK_PAUSE_MS = 50;

export async function whenUnlocked<T>(action: () => Promise<T>): Promise<T> {
  for (let tries = 1; ; tries++) {
    try {
      return await action();
    } catch (error) {
      if (tries === UNLOCK_TRIES || !isNamed(error, "NoModificationAllowedError", "InvalidStateError"))
        throw error;
      await new Promise((resolve) => setTimeout(resolve, UNLOCK_PAUSE_MS));
    }
  }
}
