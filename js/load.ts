import { invalid, splitOptions, toFiles, toHeaders, toJson } from "./arguments.js";
import type { Listeners } from "./caller.js";
import { Connection, callOnce } from "./connection.js";
import { bestSimd, canShareMemory, defaultThreads } from "./device.js";
import { MinnowError } from "./errors.js";
import { createModel } from "./model.js";
import { observed, type Subject, telemetry } from "./observer.js";
import type { Delivery, Files, LoadRequest, Methods } from "./protocol.js";
import type { LoadOptions, Model, Source } from "./types.js";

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

export async function askWorker<M extends "inspect" | "prefetch">(
  method: M,
  source: Source,
  options: LoadOptions | undefined,
): Promise<Methods[M][1]> {
  const [request, listeners] = toRequest(source, options);
  return callOnce(method, { ...request, shared: false }, listeners);
}

/** Starts a model in a worker. A download is kept in the origin's storage, so it happens once. */
export async function load(source: Source, options?: LoadOptions): Promise<Model> {
  const [request, listeners] = toRequest(source, options);
  const connection = new Connection();
  connection.watch = telemetry.observer?.watch(subjectOf(request.model.files, options?.memoryLimit));
  try {
    const loading = connection.call("load", request, listeners);
    const stats = () => connection.call("stats", null);
    return createModel(
      connection,
      await observed(connection.watch?.loading, loading, (info) => ({ info, stats })),
    );
  } catch (error) {
    connection.close(new MinnowError("disposed", "the model did not load"));
    throw error;
  }
}
