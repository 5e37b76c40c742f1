// Writes a saved session's history and KV cache files. The page holds the session's lock, and reads the
// history itself.

import { MinnowError, messageOf } from "../rpc/errors.js";
import { HISTORY_FILE, KV_CACHE_FILE, SESSIONS_FOLDER } from "../storage/layout.js";
import { openFile, writeFrom } from "./records.js";

export async function appendHistory(id: string, at: number, text: string): Promise<void> {
  const write = () => writeFrom([SESSIONS_FOLDER, id], HISTORY_FILE, at, text);
  try {
    // If the disk is full, the KV cache is emptied to make room, since it can be recomputed.
    await write().catch(() => writeFrom([SESSIONS_FOLDER, id], KV_CACHE_FILE, 0, "").then(write));
  } catch (cause) {
    throw new MinnowError(
      "quota",
      `the browser cannot save the session (${messageOf(cause)}); the reply is in its messages, and the next turn tries again`,
    );
  }
}

/** Runs `use` on the session's KV cache file. If the file cannot be opened, the session goes without it. */
export async function withKvCacheFile(
  id: string,
  use: (file: FileSystemSyncAccessHandle) => Promise<void>,
): Promise<void> {
  const file = await openFile([SESSIONS_FOLDER, id], KV_CACHE_FILE).catch(() => undefined);
  try {
    if (file) await use(file);
  } finally {
    file?.close();
  }
}
