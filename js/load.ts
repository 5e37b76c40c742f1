import { invalid, splitOptions, toFiles, toHeaders, toJson } from "./arguments.js";
import { Connection, type Listeners } from "./connection.js";
import { bestSimd, canShareMemory, defaultThreads } from "./device.js";
import { MinnowError } from "./errors.js";
import { createModel } from "./model.js";
import type { Delivery, Files, LoadRequest, Methods } from "./protocol.js";
import type { LoadOptions, Model, Source } from "./types.js";

function originOf(files: Files): string | undefined {
  if (files.kind === "blobs") return undefined;
  return files.kind === "hub"
    ? "hf:"
    : new URL(files.kind === "url" ? files.url : (files.urls[0] ?? "")).origin;
}

/** The model's headers may hold a token, so another origin does not get them. */
function beside(model: Delivery, source: unknown): Delivery {
  const files = toFiles(source);
  return { ...model, files, headers: originOf(files) === originOf(model.files) ? model.headers : [] };
}

function toRequest(source: Source, options: LoadOptions | undefined): [LoadRequest, Listeners] {
  const [signal, { onProgress, headers, cache, refresh, draft, adapters, ...engineOptions }] =
    splitOptions(options);
  if (onProgress != null && typeof onProgress !== "function") throw invalid("onProgress must be a function");
  if (cache != null && typeof cache !== "boolean") throw invalid("cache must be true or false");
  if (refresh != null && typeof refresh !== "boolean") throw invalid("refresh must be true or false");
  if (signal?.aborted) throw signal.reason;
  if (adapters != null && (typeof adapters !== "object" || Array.isArray(adapters)))
    throw invalid("adapters must be an object of names and sources");
  const model: Delivery = {
    files: toFiles(source),
    headers: toHeaders(headers),
    cache: cache ?? true,
    refresh: refresh ?? false,
  };
  const named = adapters instanceof Map ? [...adapters] : Object.entries(adapters ?? {});
  const hasDraft = draft != null && draft !== "lookup";
  const request: LoadRequest = {
    model,
    draft: hasDraft ? beside(model, draft) : undefined,
    adapters: named.map(([, adapter]) => beside(model, adapter)),
    options: toJson({
      ...engineOptions,
      draft: hasDraft ? "model" : draft,
      adapters: named.map(([name]) => name),
    }),
    simd: bestSimd(),
    shared: canShareMemory() && (engineOptions.threads ?? defaultThreads()) !== 1,
    defaultThreads: defaultThreads(),
  };
  return [request, { signal, onProgress }];
}

/** Has a worker of its own do one thing. */
export async function askWorker<M extends "inspect" | "prefetch">(
  method: M,
  source: Source,
  options: LoadOptions | undefined,
): Promise<Methods[M][1]> {
  const [request, listeners] = toRequest(source, options);
  const connection = new Connection();
  try {
    return await connection.call(method, { ...request, shared: false }, listeners);
  } finally {
    connection.close(new MinnowError("disposed", "the work is done"));
  }
}

/** Starts a model in a worker. A download is kept in the origin's storage, so it happens once. */
export async function load(source: Source, options?: LoadOptions): Promise<Model> {
  const [request, listeners] = toRequest(source, options);
  const connection = new Connection();
  try {
    return createModel(connection, await connection.call("load", request, listeners));
  } catch (error) {
    connection.close(new MinnowError("disposed", "the model did not load"));
    throw error;
  }
}
