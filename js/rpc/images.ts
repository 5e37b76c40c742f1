// An image in the form that crosses to the worker, and that a session keeps.

/** RGBA pixels, row by row, that are not premultiplied: the fields of an `ImageData`. */
export interface Pixels {
  data: Uint8Array | Uint8ClampedArray;
  width: number;
  height: number;
}

/** A Blob holds an image file, such as a PNG or a JPEG. */
export type StoredImage = Blob | Pixels;
