// `Model.embed`: sends each text as a request of its own, a few at a time, and the engine batches them.

import { invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { MinnowError } from "../rpc/errors.js";
import { observed } from "./observer.js";
import type { EmbedOptions } from "./types.js";

/** Enough to keep the engine's batches full, and far fewer than its queue holds. */
const MAX_CONCURRENT_TEXTS = 16;

export async function embed(
  rpc: RpcClient,
  input: string | readonly string[],
  options: EmbedOptions | undefined,
): Promise<Float32Array[]> {
  // A copy, in case the caller changes the list meanwhile.
  const texts: unknown[] = Array.isArray(input) ? [...input] : [input];
  if (!texts.every((text) => typeof text === "string"))
    throw invalidArgument("the texts must be a string, or a list of strings");
  const [signal, rest] = splitOptions(options);
  signal?.throwIfAborted();
  const json = toJson(rest);
  const vectors = new Array<Float32Array>(texts.length);
  let next = 0;
  const work = async () => {
    while (next < texts.length) {
      const index = next++;
      try {
        const argument = { text: texts[index] ?? "", options: json };
        vectors[index] = Float32Array.from(await rpc.call("embed", argument, { signal }));
      } catch (error) {
        next = texts.length;
        if (texts.length > 1 && error instanceof MinnowError && error.code === "context-overflow")
          throw new MinnowError(error.code, `text ${index}: ${error.message}`);
        throw error;
      }
    }
  };
  const outcome = rpc.observer?.request("embeddings");
  await observed(outcome, Promise.all(Array.from({ length: MAX_CONCURRENT_TEXTS }, work)), () => undefined);
  return vectors;
}
