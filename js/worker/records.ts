// Crash-safe writes of the small files that the page reads. The worker does them, since not every browser
// lets a page write to OPFS.

import type { RecordFiles } from "../rpc/protocol.js";
import { readText } from "../storage/layout.js";
import { openFolder, whenUnlocked } from "../storage/opfs.js";

export async function openFile(folder: string[], name: string): Promise<FileSystemSyncAccessHandle> {
  const file = await (await openFolder(folder, true)).getFileHandle(name, { create: true });
  return whenUnlocked(() => file.createSyncAccessHandle());
}

/** Writes all of `bytes` at offset `at`. A single `write` may take only some of them. */
export function writeAll(file: FileSystemSyncAccessHandle, at: number, bytes: Uint8Array): void {
  for (let done = 0; done < bytes.length; ) {
    const count = file.write(bytes.subarray(done), { at: at + done });
    if (!(count > 0 && count <= bytes.length - done)) throw new Error("the disk took no more");
    done += count;
  }
}

/** Replaces a file's contents from byte `at` on. On failure, the file is truncated to `at`. */
export async function writeFrom(
  folder: string[],
  name: string,
  at: number,
  data: string | Uint8Array,
): Promise<void> {
  const bytes = typeof data === "string" ? new TextEncoder().encode(data) : data;
  const file = await openFile(folder, name);
  try {
    file.truncate(at);
    writeAll(file, at, bytes);
    file.flush();
  } catch (error) {
    file.truncate(at);
    throw error;
  } finally {
    file.close();
  }
}

export async function parses(folder: string[], name: string): Promise<boolean> {
  try {
    JSON.parse(await readText(await openFolder(folder, false), name));
    return true;
  } catch {
    return false;
  }
}

/**
 * Replaces a JSON record atomically, with two copies. The copy that readers now use is written last, so after
 * a failed write or a closed page they find either the old record or the new one.
 */
export async function writeRecord(folder: string[], [main, copy]: RecordFiles, text: string): Promise<void> {
  if (!(await parses(folder, main))) {
    await writeFrom(folder, main, 0, text);
    return writeFrom(folder, copy, 0, text).catch(() => undefined);
  }
  await writeFrom(folder, copy, 0, text);
  await writeFrom(folder, main, 0, text).catch(async (error: unknown) => {
    // Otherwise readers now take the copy, so the record is saved.
    if (await parses(folder, main)) throw error;
  });
}
