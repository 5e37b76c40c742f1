// Writes a saved session's files. The page holds its lock, and reads its history.

import { MinnowError, messageOf } from "../errors.js";
import { openFolder, whenUnlocked } from "../opfs.js";
import { CACHE_FILE, HISTORY_FILES, SESSIONS_FOLDER } from "../protocol.js";

async function openFile(id: string, name: string): Promise<FileSystemSyncAccessHandle> {
  const file = await (await openFolder([SESSIONS_FOLDER, id], true)).getFileHandle(name, { create: true });
  return whenUnlocked(() => file.createSyncAccessHandle());
}

async function replace(id: string, name: string, bytes: Uint8Array): Promise<void> {
  const file = await openFile(id, name);
  try {
    // Emptied first, so that a write that is cut short leaves nothing that parses.
    file.truncate(0);
    if (file.write(bytes, { at: 0 }) !== bytes.length) throw new Error("the disk took no more");
    file.flush();
  } finally {
    file.close();
  }
}

export async function writeHistory(id: string, history: string): Promise<void> {
  const write = async () => {
    for (const name of HISTORY_FILES) await replace(id, name, new TextEncoder().encode(history));
  };
  try {
    // The cache can be computed again, so it gives up its room.
    await write().catch(() => replace(id, CACHE_FILE, new Uint8Array()).then(write));
  } catch (cause) {
    throw new MinnowError(
      "quota",
      `the browser cannot save the session (${messageOf(cause)}); the reply is in its messages, and the next turn tries again`,
    );
  }
}

/** A cache that cannot be opened is done without. */
export async function withCache(
  id: string,
  use: (file: FileSystemSyncAccessHandle) => Promise<void>,
): Promise<void> {
  const file = await openFile(id, CACHE_FILE).catch(() => undefined);
  try {
    if (file) await use(file);
  } finally {
    file?.close();
  }
}
