// Turns each accepted form of an image into one that can be posted and saved.

import { MinnowError, messageOf } from "../rpc/errors.js";
import { fromDataUrl, type Pixels, type StoredImage } from "../rpc/images.js";

const invalid = (message: string) => new MinnowError("invalid-argument", message);

function copyPixels({ data, width, height }: Pixels): Pixels {
  const isSide = (side: number) => Number.isInteger(side) && side > 0;
  if (!isSide(width) || !isSide(height) || data.BYTES_PER_ELEMENT !== 1 || data.length !== 4 * width * height)
    throw invalid("an image's pixels need a width and a height above 0, and 4 bytes (RGBA) of data for each");
  return { data: new Uint8Array(data), width, height };
}

async function draw(source: ImageBitmapSource): Promise<Blob> {
  if ("complete" in source && !source.complete) await source.decode();
  const bitmap = await createImageBitmap(source);
  const canvas = new OffscreenCanvas(bitmap.width, bitmap.height);
  canvas.getContext("2d")?.drawImage(bitmap, 0, 0);
  bitmap.close();
  // A PNG loses nothing, and takes a fraction of the pixels' room in a session.
  return canvas.convertToBlob();
}

/** The content is taken before this returns, so the caller may then redraw a canvas or close a frame. */
export async function toStoredImage(image: unknown): Promise<StoredImage> {
  if (image instanceof Blob) return image;
  if (typeof image === "string" || image instanceof URL) return fromDataUrl(String(image));
  if (image instanceof ArrayBuffer || image instanceof Uint8Array)
    return new Blob([image.slice(0) as BlobPart]);
  if (ArrayBuffer.isView((image as Partial<Pixels> | undefined)?.data)) return copyPixels(image as Pixels);
  try {
    return await draw(image as ImageBitmapSource);
  } catch (cause) {
    const forms =
      "a Blob, a file's bytes, a data: URL, { data, width, height }, or what a canvas can draw and read";
    throw invalid(`an image must be ${forms} (${messageOf(cause)})`);
  }
}
