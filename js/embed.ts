import { invalid, splitOptions, toJson } from "./arguments.js";
import type { Caller } from "./caller.js";
import { MinnowError } from "./errors.js";
import { observed } from "./observer.js";
import type { EmbedOptions } from "./types.js";

/** Enough to keep the engine's batches full, and far fewer than its queue holds. */
const TEXTS_AT_ONCE = 16;

export async function embed(
  caller: Caller,
  input: string | readonly string[],
  options: EmbedOptions | undefined,
): Promise<Float32Array[]> {
  // A copy, in case the caller changes the list meanwhile.
  const texts: unknown[] = Array.isArray(input) ? [...input] : [input];
  if (!texts.every((text) => typeof text === "string"))
    throw invalid("the texts must be a string, or a list of strings");
  const [signal, rest] = splitOptions(options);
  signal?.throwIfAborted();
  const [json, vectors] = [toJson(rest), new Array<Float32Array>(texts.length)];
  let next = 0;
  const work = async () => {
    while (next < texts.length) {
      const index = next++;
      try {
        const argument = { text: texts[index] ?? "", options: json };
        vectors[index] = Float32Array.from(await caller.call("embed", argument, { signal }));
      } catch (error) {
        next = texts.length;
        if (texts.length > 1 && error instanceof MinnowError && error.code === "context-overflow")
          throw new MinnowError(error.code, `text ${index}: ${error.message}`);
        throw error;
      }
    }
  };
  const outcome = caller.watch?.request("embeddings");
  await observed(outcome, Promise.all(Array.from({ length: TEXTS_AT_ONCE }, work)), () => undefined);
  return vectors;
}
