// Tells expected errors, which fail one call, from crashes, which end the worker.

import { type ErrorCode, MinnowError } from "../rpc/errors.js";

/**
 * Returns `undefined` for anything unexpected, such as a wasm trap, after which the engine cannot be trusted.
 */
export function toMinnowError(thrown: unknown): MinnowError | undefined {
  if (thrown instanceof MinnowError) return thrown;
  if (thrown instanceof Error && thrown.name === "EngineError" && "code" in thrown) {
    return new MinnowError(thrown.code as ErrorCode, thrown.message);
  }
  return undefined;
}

export function hasCode(thrown: unknown, ...codes: string[]): boolean {
  return codes.includes(toMinnowError(thrown)?.code ?? "");
}
