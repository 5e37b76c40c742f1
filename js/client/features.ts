// Feature detection: whether this browser or Node can run the engine, in which SIMD build, and on how many
// threads.

import { isNode } from "../node/builtins.js";
import { MinnowError } from "../rpc/errors.js";
import { system } from "../storage/system.js";
import type { ModelInfo } from "./types.js";

/** Validates a tiny module that applies this SIMD instruction to two zero vectors. */
function hasInstruction(opcode: number[]): boolean {
  const zero = [0xfd, 0x0c, ...new Array<number>(16).fill(0)];
  const body = [0, ...zero, ...zero, 0xfd, ...opcode, 0x0b];
  const header = [0, 0x61, 0x73, 0x6d, 1, 0, 0, 0];
  const typeAndFunction = [1, 5, 1, 0x60, 0, 1, 0x7b, 3, 2, 1, 0];
  const code = [10, body.length + 2, 1, body.length, ...body];
  return WebAssembly.validate(new Uint8Array([...header, ...typeAndFunction, ...code]));
}

const RELAXED_DOT = [0x92, 0x02];
const SWIZZLE = [0x0e];

/** Says why this context cannot start the engine's worker, if it cannot. */
function whyNoWorkers(): string | undefined {
  if (isNode() || typeof Worker === "function") return undefined;
  const elsewhere = "load the model in a page, where `shared: true` gives all tabs one copy";
  if ("SharedWorkerGlobalScope" in globalThis)
    return `Minnow runs in workers, which a SharedWorker cannot start; ${elsewhere}`;
  if ("ServiceWorkerGlobalScope" in globalThis)
    return `Minnow runs in workers, which a service worker cannot start; ${elsewhere}, or in an extension use minnow-llm/extension`;
  return "Minnow runs in workers, and there is no Worker here; load the model in a browser's page, or in Node 20.16 or later";
}

export function bestSimd(): ModelInfo["simd"] {
  const unavailable = (message: string) => new MinnowError("backend-unavailable", message);
  const reason = whyNoWorkers();
  if (reason) throw unavailable(reason);
  if (typeof WebAssembly !== "object")
    throw unavailable("Minnow needs WebAssembly, which is turned off here, as in Safari's Lockdown Mode");
  if (hasInstruction(RELAXED_DOT)) return "relaxed";
  if (hasInstruction(SWIZZLE)) return "simd128";
  throw unavailable("Minnow needs WebAssembly SIMD, which this browser or processor lacks");
}

export function canShareMemory(): boolean {
  return isNode() || (globalThis.crossOriginIsolated === true && typeof SharedArrayBuffer === "function");
}

/** Beyond four, half of the reported cores are usually efficiency cores or hyperthreads, which add little. */
export function defaultThreads(): number {
  const cores = system().hardwareConcurrency || 1;
  return Math.min(cores, Math.max(4, Math.floor(cores / 2)), 8);
}
