// Turns each accepted form of an image into one that can be posted and saved.

import { MinnowError, messageOf } from "../rpc/errors.js";
import type { Pixels, StoredImage } from "../rpc/images.js";

/**
 * An image file (a Blob, its bytes, or a base64 `data:` URL), RGBA pixels such as an `ImageData`, or in a browser
 * anything that a canvas can draw. No other URL is ever fetched.
 */
export type ImageInput = Blob | ArrayBuffer | Uint8Array | string | URL | Pixels | Drawable;

/** An ImageBitmap, a canvas, an image or video element or a video frame, in a program that has the DOM's types. */
type Drawable = typeof globalThis extends {
  createImageBitmap(image: infer Source, ...rest: never[]): unknown;
}
  ? Source
  : never;

const invalid = (message: string) => new MinnowError("invalid-argument", message);

function fromDataUrl(url: string): Blob {
  const head = /^data:([^,]*);base64,/i.exec(url);
  if (!head) throw invalid("an image's URL must be a base64 data: URL, since no URL in a message is fetched");
  let text: string;
  try {
    text = atob(url.slice(head[0].length));
  } catch {
    throw invalid("the image's data: URL is not valid base64");
  }
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Blob([bytes], { type: head[1] ?? "" });
}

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
