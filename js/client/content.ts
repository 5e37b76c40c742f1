// Messages whose content is in parts: their text, and their images on the way to the worker or into a history.

import { imageId, imageParts, mapImages, type SentImage, type StoredImage } from "../rpc/images.js";
import { toStoredImage } from "./images.js";
import { onDemand } from "./on-demand.js";
import type { ImagePart, Message } from "./types.js";

/** Texts are joined by a line break, as the runtime joins them. */
export function textOf(content: Message["content"]): string {
  return Array.isArray(content)
    ? content.flatMap((part) => part?.text ?? []).join("\n")
    : (content as string);
}

const snapshots = new WeakMap<ImagePart, Promise<StoredImage>>();

const storedImageOf = (part: ImagePart) => snapshots.get(part) ?? toStoredImage(part.image);

/** A copy of the part that remembers what the image shows now, though a canvas is redrawn or a frame closed. */
export function snapshot(part: ImagePart): ImagePart {
  const copy: ImagePart = { type: "image", image: part.image };
  const stored = storedImageOf(part);
  // Whatever uses the image reports its failure.
  stored.catch(() => undefined);
  snapshots.set(copy, stored);
  return copy;
}

/** The messages with each image as a Blob of an image file, which is how a history keeps it. */
export async function withBlobs(messages: readonly Message[]): Promise<Message[]> {
  const toBlobPart = async (part: ImagePart) => {
    if (part.image instanceof Blob) return part;
    const stored = await storedImageOf(part);
    const image = stored instanceof Blob ? stored : await (await onDemand.imageFiles()).toPng(stored);
    return { type: "image", image };
  };
  const parts = await Promise.all(imageParts(messages).map(toBlobPart));
  return mapImages(messages, () => parts.shift() as object);
}

/** Takes the images out of the messages, and leaves their numbers. */
export function splitImages(messages: readonly Message[]): [Message[], Promise<SentImage[]> | undefined] {
  const images: Promise<SentImage>[] = [];
  const toSent = (image: StoredImage) => (image instanceof Blob ? { image, id: imageId(image) } : { image });
  const numbered = mapImages(messages, (part) => ({
    type: "image",
    picture: images.push(storedImageOf(part).then(toSent)) - 1,
  }));
  return [numbered, images.length > 0 ? Promise.all(images) : undefined];
}
