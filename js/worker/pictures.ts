// Decodes an image, and has a wasm module of its own resize and tile it.

import { isNode } from "../node/builtins.js";
import { type ErrorCode, MinnowError, messageOf } from "../rpc/errors.js";
import type { Pixels, StoredImage } from "../rpc/images.js";
import { compile } from "./module.js";

/** The functions of crates/wasm-image. Those that work return 0 on failure. */
interface Exports {
  memory: WebAssembly.Memory;
  address(): number;
  length(): number;
  allocate(bytes: number): number;
  check_size(width: number, height: number): number;
  check_file(): number;
  prepare(width: number, height: number): number;
  prepare_file(): number;
}

/** Above any file that is within the limit on pixels, short of an uncompressed one. */
const MAX_FILE_BYTES = 256 << 20;

/** A browser decodes images itself, so it needs only the smaller module. */
const hasDecoder = !isNode() && typeof OffscreenCanvas !== "undefined";

let compiled: WebAssembly.Module | undefined;

/** Each URL is a literal, so that bundlers find and copy the files. */
function moduleUrl(): URL {
  return hasDecoder
    ? new URL("../wasm/image.wasm", import.meta.url)
    : new URL("../wasm/image-decoder.wasm", import.meta.url);
}

/** `checkSize` throws if the image is too large to draw. */
async function decode(file: Blob, checkSize: (width: number, height: number) => void): Promise<Pixels> {
  const bitmap = await createImageBitmap(file);
  try {
    const { width, height } = bitmap;
    checkSize(width, height);
    const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
    if (!context) throw new Error("the browser has no canvas for it");
    // A canvas premultiplies, so putting it on white afterwards would round twice.
    context.fillStyle = "white";
    context.fillRect(0, 0, width, height);
    context.drawImage(bitmap, 0, 0);
    return context.getImageData(0, 0, width, height);
  } finally {
    bitmap.close();
  }
}

/** Takes the bytes of the engine's `Preprocessing`, and gives those of its `Picture`. */
export async function preparePicture(image: StoredImage, preprocessing: Uint8Array): Promise<Uint8Array> {
  if (image instanceof Blob && image.size > MAX_FILE_BYTES)
    throw new MinnowError("invalid-argument", "the image is too large: its file has over 256 MiB");
  compiled ??= await compile(moduleUrl());
  // Wasm memory never shrinks, so each picture has an instance of its own.
  const wasm = (await WebAssembly.instantiate(compiled)).exports as unknown as Exports;
  const buffer = () => new Uint8Array(wasm.memory.buffer, wasm.address() >>> 0, wasm.length());
  const result = (isOk: number) => {
    if (isOk) return buffer();
    const [code, ...words] = new TextDecoder().decode(buffer()).split(" ");
    throw new MinnowError(code as ErrorCode, words.join(" "));
  };
  const put = (bytes: Pixels["data"]) => {
    const room = result(wasm.allocate(preprocessing.length + bytes.length));
    room.set(preprocessing);
    room.set(bytes, preprocessing.length);
  };
  const checkSize = (width: number, height: number) => result(wasm.check_size(width, height));
  const prepare = ({ data, width, height }: Pixels) => {
    checkSize(width, height);
    put(data);
    return result(wasm.prepare(width, height)).slice();
  };

  try {
    if (!(image instanceof Blob)) return prepare(image);
    put(new Uint8Array(await image.arrayBuffer()));
    if (!hasDecoder) return result(wasm.prepare_file()).slice();
    result(wasm.check_file());
    return prepare(await decode(image, checkSize));
  } catch (cause) {
    if (cause instanceof MinnowError) throw cause;
    const message = `cannot decode the image; it must be a PNG, JPEG, WebP or GIF file (${messageOf(cause)})`;
    throw new MinnowError("invalid-argument", message);
  }
}
