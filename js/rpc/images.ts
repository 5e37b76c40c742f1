// An image in the form that crosses to the worker, and that a session keeps.

import type { ImagePart, Message } from "../client/types.js";
import { MinnowError } from "./errors.js";

/** RGBA pixels, row by row, that are not premultiplied: the fields of an `ImageData`. */
export interface Pixels {
  data: Uint8Array | Uint8ClampedArray;
  width: number;
  height: number;
}

/** A Blob holds an image file, such as a PNG or a JPEG. */
export type StoredImage = Blob | Pixels;

export interface SentImage {
  /** A data URL where only JSON can cross, as on an extension's port. */
  image: StoredImage | string;
  /** A Blob's `imageId`. */
  id?: string;
}

/** A call's images. In its JSON, the part `{ type: "image", picture: N }` stands for the Nth. */
export interface WithImages {
  images?: SentImage[] | undefined;
}

const invalid = (message: string) => new MinnowError("invalid-argument", message);

export function fromDataUrl(url: string): Blob {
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

/** Random, and so the same in no two tabs, unless both have read the image from a saved session. */
export const imageIds = new WeakMap<object, string>();

/** Names a Blob, which never changes, without reading it. */
export function imageId(image: object): string {
  const id = imageIds.get(image) ?? crypto.getRandomValues(new BigUint64Array(2)).join("-");
  imageIds.set(image, id);
  return id;
}

const isImage = (part: { type?: string }): part is ImagePart => part?.type === "image";

/** Like `mapImages`, it tolerates malformed messages, which the runtime rejects later. */
export function imageParts(messages: readonly Message[]): ImagePart[] {
  return messages.flatMap((message) =>
    Array.isArray(message?.content) ? message.content.filter(isImage) : [],
  );
}

/** Replaces each image part, in order. What is new is frozen, and a message with no change stays itself. */
export function mapImages(messages: readonly Message[], change: (part: ImagePart) => object): Message[] {
  return messages.map((message) => {
    const parts = message?.content;
    if (!Array.isArray(parts)) return message;
    const content = parts.map((part) => (isImage(part) ? Object.freeze(change(part)) : part));
    if (content.every((part, index) => part === parts[index])) return message;
    return Object.freeze({ ...message, content: Object.freeze(content) });
  });
}
