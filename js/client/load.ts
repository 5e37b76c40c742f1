// `load`: checks its arguments, starts a worker or joins the tabs that share one, and wraps the connection
// in a `Model`.

import { isNode } from "../node/builtins.js";
import { invalidArgument, splitOptions, toFiles, toHeaders, toJson } from "../rpc/arguments.js";
import { BUILD } from "../rpc/build.js";
import type { Listeners, RpcClient } from "../rpc/client.js";
import { Connection, callOnce } from "../rpc/connection.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { LoadRequest, RpcMethods, SourceConfig, SourceFiles } from "../rpc/protocol.js";
import { toAssetsUrl } from "../rpc/worker-script.js";
import { requestPersistence } from "../storage/opfs.js";
import { deviceBytes } from "../storage/system.js";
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
 * The source of a draft model, a LoRA adapter or a projector. It inherits the model's settings, but gets its headers only
 * on the same origin, since they may hold a token.
 */
function companionSource(model: SourceConfig, source: unknown): SourceConfig {
  const files = toFiles(source);
  const headers = originOf(files) === originOf(model.files) ? model.headers : [];
  return { ...model, files, headers, cacheKey: undefined };
}

interface LoadArguments {
  request: LoadRequest;
  listeners: Listeners;
  assetsUrl: string | undefined;
  isSharedByTabs: boolean;
}

function toArguments(source: Source, options: LoadOptions | undefined): LoadArguments {
  const [signal, { onProgress, shared, assetsUrl: assets, ...rest }] = splitOptions(options);
  const { headers, cache, cacheKey, refresh, draft, adapters, projector, ...engineOptions } = rest;
  const assetsUrl = toAssetsUrl(assets);
  if (shared != null && typeof shared !== "boolean") throw invalidArgument("shared must be true or false");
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
  if (projector === true && model.files.kind !== "hub")
    throw invalidArgument("only an hf: name finds its own projector; give the mmproj file's source");
  const named = adapters instanceof Map ? [...adapters] : Object.entries(adapters ?? {});
  const hasDraft = draft != null && draft !== false && draft !== "lookup";
  const request: LoadRequest = {
    model,
    draft: hasDraft ? companionSource(model, draft) : undefined,
    adapters: named.map(([, adapter]) => companionSource(model, adapter)),
    projector:
      projector == null || typeof projector === "boolean"
        ? (projector ?? undefined)
        : companionSource(model, projector),
    options: toJson({
      ...engineOptions,
      draft: hasDraft ? "model" : draft,
      adapters: named.map(([name]) => name),
    }),
    simd: bestSimd(),
    shared: canShareMemory() && (engineOptions.threads ?? defaultThreads()) !== 1,
    defaultThreads: defaultThreads(),
    deviceBytes: deviceBytes(),
    ...(assetsUrl && { expectedBuild: BUILD }),
  };
  // Node has no tabs, and code that is meant for both may pass the option.
  return { request, listeners: { signal, onProgress }, assetsUrl, isSharedByTabs: !!shared && !isNode() };
}

/** Runs `inspect` or `prefetch` in a short-lived worker. */
export async function callWorkerOnce<M extends "inspect" | "prefetch">(
  method: M,
  source: Source,
  options: LoadOptions | undefined,
): Promise<RpcMethods[M][1]> {
  const { request, listeners, assetsUrl } = toArguments(source, options);
  return callOnce(method, { ...request, shared: false }, { ...listeners, assetsUrl });
}

/**
 * Loads the model in a new worker. If the browser's shared memory proves too small, it tries again on one
 * thread.
 */
async function start(
  loading: LoadArguments,
  observer: ModelObserver | undefined,
): Promise<[Connection, ModelInfo]> {
  const { request, listeners, assetsUrl } = loading;
  const connection = new Connection(assetsUrl);
  connection.observer = observer;
  try {
    return [connection, await connection.call("load", request, listeners)];
  } catch (error) {
    connection.close(new MinnowError("disposed", "the model did not load"));
    if (!(connection.hasSmallMemory && error instanceof MinnowError && error.code === "out-of-memory"))
      throw error;
    const unsharedReason = "The browser's shared memory is too small for the model";
    return start({ ...loading, request: { ...request, shared: false, unsharedReason } }, observer);
  }
}

async function joinTabs(
  loading: LoadArguments,
  observer: ModelObserver | undefined,
): Promise<[RpcClient, ModelInfo]> {
  const { startShared } = await import("../tabs/client.js").catch((cause: unknown) => {
    const message = `the code that shares a model between tabs did not load (${messageOf(cause)})`;
    throw new MinnowError("backend-unavailable", message);
  });
  const [client, info] = await startShared(loading.request, loading.listeners, (request, listeners) =>
    start({ ...loading, request, listeners }, observer),
  );
  client.observer = observer;
  return [client, info];
}

/**
 * Loads a model in a worker. A downloaded model is kept in the origin's storage, so it is fetched only once.
 */
export async function load(source: Source, options?: LoadOptions): Promise<Model> {
  const loading = toArguments(source, options);
  const { request } = loading;
  if (request.model.cache && /^(https?|hf):/.test(addressOf(request.model.files) ?? "")) requestPersistence();
  const observer = telemetry.observer?.observeModel(identityOf(request.model.files, options?.memoryLimit));
  const starting: Promise<[RpcClient, ModelInfo]> = (loading.isSharedByTabs ? joinTabs : start)(
    loading,
    observer,
  );
  const [rpc, info] = await observed(observer?.loading, starting, ([rpc, info]) => ({
    info,
    stats: () => rpc.call("stats", null),
  }));
  rpc.assetsUrl = loading.assetsUrl;
  return createModel(rpc, info);
}
