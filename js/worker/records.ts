// Small files that the page reads. Not every browser lets a page write them itself.

import { readText } from "../entries.js";
import { openFolder, whenUnlocked } from "../opfs.js";
import type { RecordFiles } from "../protocol.js";

export async function openFile(folder: string[], name: string): Promise<FileSystemSyncAccessHandle> {
  const file = await (await openFolder(folder, true)).getFileHandle(name, { create: true });
  return whenUnlocked(() => file.createSyncAccessHandle());
}

/** Replaces all of a file from byte `at` on. If that fails, the file ends there. */
export async function writeFrom(folder: string[], name: string, at: number, text: string): Promise<void> {
  const bytes = new TextEncoder().encode(text);
  const file = await openFile(folder, name);
  try {
    file.truncate(at);
    for (let done = 0; done < bytes.length; ) {
      const count = file.write(bytes.subarray(done), { at: at + done });
      if (!(count > 0 && count <= bytes.length - done)) throw new Error("the disk took no more");
      done += count;
    }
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
 * Replaces a JSON record. The file that readers now take is written last, so whenever a write fails or the page
 * closes, they find either the old record or the new one.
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
