import { invalid, splitOptions, toFiles, toHeaders, toJson } from "./arguments.js";
import { Connection } from "./connection.js";
import { bestSimd, canShareMemory, defaultThreads } from "./device.js";
import { MinnowError } from "./errors.js";
import { createModel } from "./model.js";
import type { LoadRequest } from "./protocol.js";
import type { LoadOptions, Model, Source } from "./types.js";

/** Starts a model in a worker. A download is kept in the origin's storage, so it happens once. */
export async function load(source: Source, options?: LoadOptions): Promise<Model> {
  const [signal, { onProgress, headers, cache, ...engineOptions }] = splitOptions(options);
  if (onProgress != null && typeof onProgress !== "function") throw invalid("onProgress must be a function");
  if (cache != null && typeof cache !== "boolean") throw invalid("cache must be true or false");
  if (signal?.aborted) throw signal.reason;
  const request: LoadRequest = {
    files: toFiles(source),
    options: toJson(engineOptions),
    headers: toHeaders(headers),
    cache: cache ?? true,
    simd: bestSimd(),
    shared: canShareMemory() && (engineOptions.threads ?? defaultThreads()) !== 1,
    defaultThreads: defaultThreads(),
  };
  const connection = new Connection();
  try {
    return createModel(connection, await connection.call("load", request, { signal, onProgress }));
  } catch (error) {
    connection.close(new MinnowError("disposed", "the model did not load"));
    throw error;
  }
}
