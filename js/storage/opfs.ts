// Access to Minnow's folders in the origin private file system (OPFS), from a page or a worker.

import { system } from "./system.js";

/** Rejects where the browser has no storage, as in a private window. */
export async function openFolder(path: string[], create: boolean): Promise<FileSystemDirectoryHandle> {
  let folder = await system().storage.getDirectory();
  for (const name of ["minnow", ...path]) folder = await folder.getDirectoryHandle(name, { create });
  return folder;
}

/** Safari has only this form of `move`. */
export function moveFile(
  file: FileSystemFileHandle,
  to: FileSystemDirectoryHandle,
  name: string,
): Promise<void> {
  type Movable = FileSystemFileHandle & { move(to: FileSystemDirectoryHandle, name: string): Promise<void> };
  return (file as Movable).move(to, name);
}

/** Whether `thrown` is a `DOMException` with one of these names. */
export function isDomException(thrown: unknown, ...names: string[]): boolean {
  return thrown instanceof DOMException && names.includes(thrown.name);
}

/** A worker that was just terminated keeps its files locked for a moment. */
const UNLOCK_TRIES = 100;
const UNLOCK_PAUSE_MS = 50;

/** Retries `action` while its file is locked. */
export async function whenUnlocked<T>(action: () => Promise<T>): Promise<T> {
  for (let tries = 1; ; tries++) {
    try {
      return await action();
    } catch (error) {
      if (tries === UNLOCK_TRIES || !isDomException(error, "NoModificationAllowedError", "InvalidStateError"))
        throw error;
      await new Promise((resolve) => setTimeout(resolve, UNLOCK_PAUSE_MS));
    }
  }
}

/**
 * Asks the browser not to evict the origin's storage, as Safari does after a week without a visit. Nothing
 * waits for the answer. Firefox shows a permission prompt, so it is asked only with `allowsPrompt`.
 */
export function requestPersistence({ allowsPrompt = false } = {}): void {
  if (!allowsPrompt && /\bFirefox\//.test(globalThis.navigator?.userAgent ?? "")) return;
  // A worker has no `persist`, and an insecure context has no `storage`.
  const storage = system().storage as { persist?(): Promise<boolean> } | undefined;
  storage?.persist?.().catch(() => undefined);
}
