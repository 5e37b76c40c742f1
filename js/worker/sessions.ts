// Writes a saved session's history, image and KV cache files. The page reads the history itself.

import { MinnowError } from "../rpc/errors.js";
import { fromDataUrl, type SentImage } from "../rpc/images.js";
import {
  type HistoryWrite,
  openJournal,
  readLog,
  removeSessionFile,
  saveFailed,
  withHistoryLock,
} from "../storage/history-file.js";
import {
  HISTORY_FILE,
  IMAGE_FILE_PREFIX,
  JOURNAL_FILE,
  KV_CACHE_FILE,
  SESSIONS_FOLDER,
} from "../storage/layout.js";
import { openFolder } from "../storage/opfs.js";
import { openFile, writeFrom } from "./records.js";

/** If the disk is full, the KV cache is emptied to make room, since it can be recomputed. */
function write(folder: string, name: string, at: number, data: string | Uint8Array): Promise<void> {
  const path = [SESSIONS_FOLDER, folder];
  const attempt = () => writeFrom(path, name, at, data);
  return attempt().catch(() => writeFrom(path, KV_CACHE_FILE, 0, "").then(attempt));
}

async function writeImage(folder: string, { id, image }: SentImage): Promise<void> {
  const file = typeof image === "string" ? fromDataUrl(image) : (image as Blob);
  await write(folder, IMAGE_FILE_PREFIX + id, 0, new Uint8Array(await file.arrayBuffer()));
}

/** Removes the images that `log` does not name: those of deleted messages, and of writes that failed. */
async function removeOtherImages(folder: string, log: string): Promise<void> {
  const names: string[] = [];
  for await (const name of (await openFolder([SESSIONS_FOLDER, folder], false)).keys()) names.push(name);
  for (const name of names)
    if (name.startsWith(IMAGE_FILE_PREFIX) && !log.includes(`"${name.slice(IMAGE_FILE_PREFIX.length)}"`))
      await removeSessionFile(folder, name);
}

/** Finishes an edit, which a closed tab or a full disk may have left half done. */
async function applyJournal(folder: string): Promise<void> {
  const journal = await openJournal(folder);
  if (journal) {
    const log = await journal.text();
    await write(folder, HISTORY_FILE, 0, log);
    await removeOtherImages(folder, log);
  }
  await removeSessionFile(folder, JOURNAL_FILE);
}

/**
 * The page holds the session's lock, but may have lost it by the time that the write arrives, as when this
 * worker belongs to another tab that was frozen. So the write first checks that the log is as the page saw
 * it. That also makes it safe to send twice.
 */
export function writeHistory({
  folder,
  after,
  recordId,
  text,
  isNewLog,
  images = [],
}: HistoryWrite): Promise<void> {
  return withHistoryLock(folder, async () => {
    const { isReplaced, records, error } = await readLog(folder, after);
    if (error) throw error;
    if (records.some(({ id }) => id === recordId)) return;
    if (isReplaced || records.length > 0)
      throw new MinnowError("busy", "another tab or process has changed the saved session meanwhile");
    try {
      await applyJournal(folder);
      for (const image of images) await writeImage(folder, image);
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
