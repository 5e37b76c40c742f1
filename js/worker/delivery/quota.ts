// Checks whether the origin's storage quota has room for a download.

import { BLOCK_BYTES } from "../../storage/layout.js";
import { withLock } from "../../storage/locks.js";
import { isDomException, openFolder, whenUnlocked } from "../../storage/opfs.js";
import { system } from "../../storage/system.js";

const PROBE_FILE = "probe";

/**
 * Binary-searches the largest size, up to `most`, that a file may be extended to. Nothing is written, so this
 * is fast.
 */
function largestSize(file: FileSystemSyncAccessHandle, most: number): number {
  const allows = (size: number) => {
    try {
      file.truncate(size);
      return true;
    } catch (error) {
      if (!isDomException(error, "QuotaExceededError")) throw error;
      return false;
    }
  };
  let low = allows(most) ? most : 0;
  let high = most;
  while (high - low > BLOCK_BYTES) {
    const middle = Math.floor((low + high) / 2);
    if (allows(middle)) low = middle;
    else high = middle;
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

/**
 * Returns an error message if `bytes` more do not fit. Chromium's estimate hides the real quota, so this also
 * probes with a file.
 */
export async function quotaShortfall(bytes: number): Promise<string | undefined> {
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
