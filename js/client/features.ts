// Feature detection: which WebAssembly SIMD build, and how many threads, this browser or Node can run.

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

export function bestSimd(): ModelInfo["simd"] {
  if (typeof WebAssembly === "object" && (isNode() || typeof Worker === "function")) {
    if (hasInstruction(RELAXED_DOT)) return "relaxed";
    if (hasInstruction(SWIZZLE)) return "simd128";
  }
  throw new MinnowError(
    "backend-unavailable",
    "Minnow needs a current browser, with Web Workers and WebAssembly SIMD, or Node 20.16 or later",
  );
}

export function canShareMemory(): boolean {
  return isNode() || (globalThis.crossOriginIsolated === true && typeof SharedArrayBuffer === "function");
}

/** Beyond four, half of the reported cores are usually efficiency cores or hyperthreads, which add little. */
export function defaultThreads(): number {
  const cores = system().hardwareConcurrency || 1;
  return Math.min(cores, Math.max(4, Math.floor(cores / 2)), 8);
}
