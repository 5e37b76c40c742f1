// `load`: checks its arguments, starts a worker, and wraps the connection to it in a `Model`.

import { invalidArgument, splitOptions, toFiles, toHeaders, toJson } from "../rpc/arguments.js";
import type { Listeners } from "../rpc/client.js";
import { Connection, callOnce } from "../rpc/connection.js";
import { MinnowError } from "../rpc/errors.js";
import type { LoadRequest, RpcMethods, SourceConfig, SourceFiles } from "../rpc/protocol.js";
import { requestPersistence } from "../storage/opfs.js";
import { bestSimd, canShareMemory, defaultThreads } from "./features.js";
import { createModel } from "./model.js";
import { type ModelIdentity, type ModelObserver, observed, telemetry } from "./observer.js";
import type { LoadOptions, Model, ModelInfo, Source } from "./types.js";

/** The `hf:` name or the first URL. */
function addressOf(files: SourceFiles): string | undefined {
  if (files.kind === "blobs") return undefined;
  if (files.kind === "pinned") return files.pinned[0]?.url;
  return files.kind === "hub" ? files.name : files.kind === "url" ? files.url : files.urls[0];
}

function originOf(files: SourceFiles): string | undefined {
  const address = addressOf(files);
  return files.kind === "hub" ? "hf:" : address && new URL(address).origin;
}

/**
 * Names the model for telemetry. A URL's query may hold a secret and a `File`'s name may be private, so
 * neither is reported.
 */
function identityOf(files: SourceFiles, memoryLimit: number | undefined): ModelIdentity {
  const address = addressOf(files) ?? "";
  const release = files.kind === "pinned" ? files.release : undefined;
  const file = /^https?:/.test(address) ? new URL(address).pathname.split("/").pop() : undefined;
  const name = release?.name ?? (files.kind === "hub" ? address : file || "local");
  return { name, version: release?.version, isOlder: release?.olderVersionReason !== undefined, memoryLimit };
}

/**
 * The source of a draft model or a LoRA adapter. It inherits the model's settings, but gets its headers only
 * on the same origin, since they may hold a token.
 */
function companionSource(model: SourceConfig, source: unknown): SourceConfig {
  const files = toFiles(source);
  const headers = originOf(files) === originOf(model.files) ? model.headers : [];
  return { ...model, files, headers, cacheKey: undefined };
}

function toRequest(source: Source, options: LoadOptions | undefined): [LoadRequest, Listeners] {
  const [signal, { onProgress, headers, cache, cacheKey, refresh, draft, adapters, ...engineOptions }] =
    splitOptions(options);
  if (onProgress != null && typeof onProgress !== "function")
    throw invalidArgument("onProgress must be a function");
  if (cache != null && typeof cache !== "boolean") throw invalidArgument("cache must be true or false");
  if (cacheKey != null && (typeof cacheKey !== "string" || cacheKey === ""))
    throw invalidArgument("cacheKey must be a name");
  if (refresh != null && typeof refresh !== "boolean") throw invalidArgument("refresh must be true or false");
  if (signal?.aborted) throw signal.reason;
  if (adapters != null && (typeof adapters !== "object" || Array.isArray(adapters)))
    throw invalidArgument("adapters must be an object of names and sources");
  const model: SourceConfig = {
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
    draft: hasDraft ? companionSource(model, draft) : undefined,
    adapters: named.map(([, adapter]) => companionSource(model, adapter)),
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

/** Runs `inspect` or `prefetch` in a short-lived worker. */
export async function callWorkerOnce<M extends "inspect" | "prefetch">(
  method: M,
  source: Source,
  options: LoadOptions | undefined,
): Promise<RpcMethods[M][1]> {
  const [request, listeners] = toRequest(source, options);
  return callOnce(method, { ...request, shared: false }, listeners);
}

/**
 * Loads the model in a new worker. If the browser's shared memory proves too small, it tries again on one
 * thread.
 */
async function start(
  request: LoadRequest,
  listeners: Listeners,
  observer?: ModelObserver,
): Promise<[Connection, ModelInfo]> {
  const connection = new Connection();
  connection.observer = observer;
  try {
    return [connection, await connection.call("load", request, listeners)];
  } catch (error) {
    connection.close(new MinnowError("disposed", "the model did not load"));
    if (!(connection.hasSmallMemory && error instanceof MinnowError && error.code === "out-of-memory"))
      throw error;
    const unsharedReason = "The browser's shared memory is too small for the model";
    return start({ ...request, shared: false, unsharedReason }, listeners, observer);
  }
}

/**
 * Loads a model in a worker. A downloaded model is kept in the origin's storage, so it is fetched only once.
 */
export async function load(source: Source, options?: LoadOptions): Promise<Model> {
  const [request, listeners] = toRequest(source, options);
  if (request.model.cache && /^(https?|hf):/.test(addressOf(request.model.files) ?? "")) requestPersistence();
  const observer = telemetry.observer?.observeModel(identityOf(request.model.files, options?.memoryLimit));
  const [connection, info] = await observed(
    observer?.loading,
    start(request, listeners, observer),
    ([connection, info]) => ({
      info,
      stats: () => connection.call("stats", null),
    }),
  );
  return createModel(connection, info);
}
