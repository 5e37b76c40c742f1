// The record that names a model while its first download is unfinished, and so has no entry.json.

import { type Entry, readText } from "./layout.js";

export const DOWNLOAD_FILE = "download.json";

export interface DownloadRecord extends Pick<Entry, "key"> {
  version: 1;
}

/** Returns `undefined` if the record is missing, malformed or of an unknown version. */
export async function readDownloadKey(folder: FileSystemDirectoryHandle): Promise<string | undefined> {
  try {
    const { version, key } = JSON.parse(await readText(folder, DOWNLOAD_FILE)) as DownloadRecord;
    return version === 1 && typeof key === "string" ? key : undefined;
  } catch {
    return undefined;
  }
}
