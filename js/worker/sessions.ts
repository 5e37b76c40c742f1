// Writes a saved session's history and KV cache files. The page reads the history itself.

import { MinnowError } from "../rpc/errors.js";
import {
  type HistoryWrite,
  openJournal,
  readLog,
  removeSessionFile,
  saveFailed,
  withHistoryLock,
} from "../storage/history-file.js";
import { HISTORY_FILE, JOURNAL_FILE, KV_CACHE_FILE, SESSIONS_FOLDER } from "../storage/layout.js";
import { openFile, writeFrom } from "./records.js";

/** If the disk is full, the KV cache is emptied to make room, since it can be recomputed. */
function write(folder: string, name: string, at: number, text: string): Promise<void> {
  const path = [SESSIONS_FOLDER, folder];
  const attempt = () => writeFrom(path, name, at, text);
  return attempt().catch(() => writeFrom(path, KV_CACHE_FILE, 0, "").then(attempt));
}

/** Finishes an edit, which a closed tab or a full disk may have left half done. */
async function applyJournal(folder: string): Promise<void> {
  const journal = await openJournal(folder);
  if (journal) await write(folder, HISTORY_FILE, 0, await journal.text());
  await removeSessionFile(folder, JOURNAL_FILE);
}

/**
 * The page holds the session's lock, but may have lost it by the time that the write arrives, as when this
 * worker belongs to another tab that was frozen. So the write first checks that the log is as the page saw
 * it. That also makes it safe to send twice.
 */
export function writeHistory({ folder, after, recordId, text, isNewLog }: HistoryWrite): Promise<void> {
  return withHistoryLock(folder, async () => {
    const { isReplaced, records, error } = await readLog(folder, after);
    if (error) throw error;
    if (records.some(({ id }) => id === recordId)) return;
    if (isReplaced || records.length > 0)
      throw new MinnowError("busy", "another tab or process has changed the saved session meanwhile");
    try {
      await applyJournal(folder);
      if (!isNewLog || after.end === 0) return await write(folder, HISTORY_FILE, after.end, text);
      await write(folder, JOURNAL_FILE, 0, text);
    } catch (cause) {
      throw saveFailed(cause);
    }
    // The edit is saved now, whatever happens next.
    await applyJournal(folder).catch(() => undefined);
  });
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
