// The parts of a message's content.

import type { Pixels } from "../../rpc/images.js";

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

export interface TextPart {
  type: "text";
  text: string;
}

/** A picture for a vision model. In a session's history, `image` is a Blob of an image file. */
export interface ImagePart {
  type: "image";
  image: ImageInput;
}

export type ContentPart = TextPart | ImagePart;
