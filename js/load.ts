import { invalid, splitOptions, toFiles, toHeaders, toJson } from "./arguments.js";
import type { Listeners } from "./caller.js";
import { Connection, callOnce } from "./connection.js";
import { bestSimd, canShareMemory, defaultThreads } from "./device.js";
import { MinnowError } from "./errors.js";
import { createModel } from "./model.js";
import { observed, type Subject, telemetry, type Watch } from "./observer.js";
import { requestPersistence } from "./persistence.js";
import type { Delivery, Files, LoadRequest, Methods } from "./protocol.js";
import type { LoadOptions, Model, ModelInfo, Source } from "./types.js";

/** The `hf:` name or the first URL. */
function addressOf(files: Files): string | undefined {
  if (files.kind === "blobs") return undefined;
  if (files.kind === "pinned") return files.pinned[0]?.url;
  return files.kind === "hub" ? files.name : files.kind === "url" ? files.url : files.urls[0];
}

function originOf(files: Files): string | undefined {
  const address = addressOf(files);
  return files.kind === "hub" ? "hf:" : address && new URL(address).origin;
}

/** A query may hold a secret, and a `File` has the name that its user gave it, so neither is told. */
function subjectOf(files: Files, memoryLimit: number | undefined): Subject {
  const [address = "", release] = [addressOf(files), files.kind === "pinned" ? files.release : undefined];
  const file = /^https?:/.test(address) ? new URL(address).pathname.split("/").pop() : undefined;
  const name = release?.name ?? (files.kind === "hub" ? address : file || "local");
  return { name, version: release?.version, isOlder: release?.whyOlder !== undefined, memoryLimit };
}

/** The model's headers may hold a token, so another origin does not get them. */
function beside(model: Delivery, source: unknown): Delivery {
  const files = toFiles(source);
  const headers = originOf(files) === originOf(model.files) ? model.headers : [];
  return { ...model, files, headers, cacheKey: undefined };
}

function toRequest(source: Source, options: LoadOptions | undefined): [LoadRequest, Listeners] {
  const [signal, { onProgress, headers, cache, cacheKey, refresh, draft, adapters, ...engineOptions }] =
    splitOptions(options);
  if (onProgress != null && typeof onProgress !== "function") throw invalid("onProgress must be a function");
  if (cache != null && typeof cache !== "boolean") throw invalid("cache must be true or false");
  if (cacheKey != null && (typeof cacheKey !== "string" || cacheKey === ""))
    throw invalid("cacheKey must be a name");
  if (refresh != null && typeof refresh !== "boolean") throw invalid("refresh must be true or false");
  if (signal?.aborted) throw signal.reason;
  if (adapters != null && (typeof adapters !== "object" || Array.isArray(adapters)))
    throw invalid("adapters must be an object of names and sources");
  const model: Delivery = {
    files: toFiles(source),
    headers: toHeaders(headers),
    cache: cache ?? true,
    cacheKey: cacheKey ?? undefined,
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

export async function askWorker<M extends "inspect" | "prefetch">(
  method: M,
  source: Source,
  options: LoadOptions | undefined,
): Promise<Methods[M][1]> {
  const [request, listeners] = toRequest(source, options);
  return callOnce(method, { ...request, shared: false }, listeners);
}

async function start(
  request: LoadRequest,
  listeners: Listeners,
  watch?: Watch,
): Promise<[Connection, ModelInfo]> {
  const connection = new Connection();
  connection.watch = watch;
  try {
    return [connection, await connection.call("load", request, listeners)];
  } catch (error) {
    connection.close(new MinnowError("disposed", "the model did not load"));
    if (!(connection.hasSmallMemory && error instanceof MinnowError && error.code === "out-of-memory"))
      throw error;
    const whyNotShared = "The browser's shared memory is too small for the model";
    return start({ ...request, shared: false, whyNotShared }, listeners, watch);
  }
}

/** Starts a model in a worker. A download is kept in the origin's storage, so it happens once. */
export async function load(source: Source, options?: LoadOptions): Promise<Model> {
  const [request, listeners] = toRequest(source, options);
  if (request.model.cache && /^(https?|hf):/.test(addressOf(request.model.files) ?? "")) requestPersistence();
  const watch = telemetry.observer?.watch(subjectOf(request.model.files, options?.memoryLimit));
  const [connection, info] = await observed(
    watch?.loading,
    start(request, listeners, watch),
    ([connection, info]) => ({
      info,
      stats: () => connection.call("stats", null),
    }),
  );
  return createModel(connection, info);
}
