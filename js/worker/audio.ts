// Calls crates/wasm-audio. Every page fetches this file, so what to call is decided in js/speech.

import { type ErrorCode, MinnowError } from "../rpc/errors.js";
import type { AudioCall } from "../rpc/protocol.js";
import { compile } from "./module.js";

/** Those that work return 0 on failure. */
type Exports = { memory: WebAssembly.Memory } & Record<
  AudioCall["name"] | "address" | "length" | "allocate",
  (...args: number[]) => number
>;

let starting: Promise<Exports> | undefined;

async function start(file: AudioCall["file"]): Promise<Exports> {
  // Each URL is a literal, so that bundlers find and copy the files.
  const url = file
    ? new URL("../wasm/audio-decoder.wasm", import.meta.url)
    : new URL("../wasm/audio.wasm", import.meta.url);
  const read_file = (offset: number, address: number, length: number) => {
    const part = file?.slice(offset, offset + length) ?? [];
    const bytes = part instanceof Blob ? new Uint8Array(new FileReaderSync().readAsArrayBuffer(part)) : part;
    new Uint8Array(wasm.memory.buffer).set(bytes, address >>> 0);
    return bytes.length;
  };
  const instance = await WebAssembly.instantiate(await compile(url), { host: { read_file } });
  const wasm = instance.exports as Exports;
  return wasm;
}

export async function callAudio({ name, args, samples, file }: AudioCall): Promise<Uint8Array> {
  starting ??= start(file);
  const wasm = await starting.catch((error: unknown) => {
    starting = undefined;
    throw error;
  });
  const result = (isOk: number) => {
    const buffer = new Uint8Array(wasm.memory.buffer, wasm.address() >>> 0, wasm.length());
    if (isOk) return buffer;
    const [code, ...words] = new TextDecoder().decode(buffer).split(" ");
    throw new MinnowError(code as ErrorCode, words.join(" "));
  };
  if (samples) result(wasm.allocate(samples.byteLength)).set(new Uint8Array(samples.buffer));
  return result(wasm[name](...args)).slice();
}
