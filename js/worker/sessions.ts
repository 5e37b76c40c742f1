// Writes a saved session's files. The page holds its lock, and reads its history.

import { MinnowError, messageOf } from "../errors.js";
import { CACHE_FILE, HISTORY_FILE, SESSIONS_FOLDER } from "../protocol.js";
import { openFile, writeFrom } from "./records.js";

export async function appendHistory(id: string, at: number, text: string): Promise<void> {
  const write = () => writeFrom([SESSIONS_FOLDER, id], HISTORY_FILE, at, text);
  try {
    // The cache can be computed again, so it gives up its room.
    await write().catch(() => writeFrom([SESSIONS_FOLDER, id], CACHE_FILE, 0, "").then(write));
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
  const file = await openFile([SESSIONS_FOLDER, id], CACHE_FILE).catch(() => undefined);
  try {
    if (file) await use(file);
  } finally {
    file?.close();
  }
}
