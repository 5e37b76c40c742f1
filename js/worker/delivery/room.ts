// Finds out whether the origin's storage has room.

import { BLOCK_BYTES } from "../../entries.js";
import { withLock } from "../../locks.js";
import { isNamed, openFolder, whenUnlocked } from "../../opfs.js";
import { system } from "../../system.js";

const PROBE_FILE = "probe";

/** The largest size, up to `most`, that an empty file may take. It is never written, so this costs no time. */
function largestSize(file: FileSystemSyncAccessHandle, most: number): number {
  const allows = (size: number) => {
    try {
      file.truncate(size);
      return true;
    } catch (error) {
      if (!isNamed(error, "QuotaExceededError")) throw error;
      return false;
    }
  };
  let [low, high] = [allows(most) ? most : 0, most];
  while (high - low > BLOCK_BYTES) {
    const middle = Math.floor((low + high) / 2);
    [low, high] = allows(middle) ? [middle, high] : [low, middle];
  }
  return low;
}

async function probe(most: number): Promise<number> {
  const folder = await openFolder([], true);
  const found = await folder.getFileHandle(PROBE_FILE, { create: true });
  const file = await whenUnlocked(() => found.createSyncAccessHandle());
  try {
    return largestSize(file, most);
  } finally {
    file.close();
    await folder.removeEntry(PROBE_FILE);
  }
}

/** Why `bytes` more do not fit, if they do not. Chromium's estimate hides the real quota, so this also tries. */
export async function lackOfRoom(bytes: number): Promise<string | undefined> {
  if (bytes <= 0) return undefined;
  // Safari 16 has no estimate.
  const { quota = Number.POSITIVE_INFINITY, usage = 0 } =
    (await system()
      .storage.estimate?.()
      .catch(() => undefined)) ?? {};
  const estimate = Math.max(0, quota - usage);
  const lock = { name: `minnow/${PROBE_FILE}`, what: "the probe" };
  const free = estimate < bytes ? estimate : await withLock(lock, () => probe(bytes)).catch(() => bytes);
  return free < bytes ? `the model needs ${bytes} more bytes of storage, and ${free} are free` : undefined;
}
