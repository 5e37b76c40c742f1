// Writes a saved session's files. The page holds its lock, and reads its history.

import { MinnowError, messageOf } from "../errors.js";
import { CACHE_FILE, HISTORY_FILES, SESSIONS_FOLDER } from "../protocol.js";
import { openFile, writeCopies } from "./records.js";

export async function writeHistory(id: string, history: string): Promise<void> {
  const write = () => writeCopies([SESSIONS_FOLDER, id], HISTORY_FILES, history);
  try {
    // The cache can be computed again, so it gives up its room.
    await write().catch(() => writeCopies([SESSIONS_FOLDER, id], [CACHE_FILE], "").then(write));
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
