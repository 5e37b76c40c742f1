import { type ErrorCode, MinnowError } from "../errors.js";

/** Gives `undefined` for anything unforeseen, such as a trap, after which the engine cannot be trusted. */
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
