// Small files that the page reads. Not every browser lets a page write them itself.

import { openFolder, whenUnlocked } from "../opfs.js";

export async function openFile(folder: string[], name: string): Promise<FileSystemSyncAccessHandle> {
  const file = await (await openFolder(folder, true)).getFileHandle(name, { create: true });
  return whenUnlocked(() => file.createSyncAccessHandle());
}

/** Writes `text` to each file in turn, so that one is whole whenever the page closes. */
export async function writeCopies(folder: string[], names: string[], text: string): Promise<void> {
  const bytes = new TextEncoder().encode(text);
  for (const name of names) {
    const file = await openFile(folder, name);
    try {
      // Emptied first, so that a write that is cut short leaves nothing that parses.
      file.truncate(0);
      if (file.write(bytes, { at: 0 }) !== bytes.length) throw new Error("the disk took no more");
      file.flush();
    } finally {
      file.close();
    }
  }
}
