// Reads the images of a saved history. It is loaded on demand.

import type { Message } from "../client/types.js";
import { MinnowError } from "../rpc/errors.js";
import { imageId, imageIds, imageParts, mapImages } from "../rpc/images.js";
import { ifPresent, type LogRecord, openSessionFile } from "./history-file.js";
import { IMAGE_FILE_PREFIX } from "./layout.js";

/** What a record has in place of an image. */
interface SavedImage {
  id: string;
  type: string;
}

/** The Blob is a copy, since the messages may outlive the file. */
async function readImage(folder: string, { id, type }: SavedImage): Promise<Blob> {
  const file = /^[\d-]+$/.test(id) && (await openSessionFile(folder, IMAGE_FILE_PREFIX + id));
  const bytes = file && (await ifPresent(file.slice(0, file.size).arrayBuffer()));
  if (!bytes)
    throw new MinnowError("integrity", "the saved session has lost an image; remove it, or use another name");
  const image = new Blob([bytes], { type });
  imageIds.set(image, id);
  return image;
}

/** The records with Blobs as their images. Those of the `known` messages are not read again. */
export async function withSavedImages(
  folder: string,
  records: LogRecord[],
  known: Message[],
): Promise<LogRecord[]> {
  const blobs = new Map(imageParts(known).map(({ image }) => [imageId(image as Blob), image]));
  for (const { system = [], turns } of records)
    for (const { image } of imageParts([...system, ...turns])) {
      const saved: SavedImage = Object(image);
      if (!blobs.has(saved.id)) blobs.set(saved.id, await readImage(folder, saved));
    }
  const restore = (messages: readonly Message[]) =>
    mapImages(messages, ({ type, image }) => ({ type, image: blobs.get(Object(image).id) }));
  return records.map((record) => ({
    ...record,
    system: record.system && restore(record.system),
    turns: restore(record.turns),
  }));
}
