// Takes a load request to a running engine.

import { MinnowError } from "../errors.js";
import type { Delivery, LoadRequest, SharedModule } from "../protocol.js";
import type { Inspection, ModelInfo, Progress } from "../types.js";
import type { Engine, Loader, Options } from "../wasm/plain.js";
import { type Courier, withShards } from "./delivery/files.js";
import { inspect } from "./delivery/inspect.js";
import { detach, type Report, type Shard, totalSize } from "./delivery/shard.js";
import { openStore } from "./delivery/slot.js";
import { toMinnowError } from "./failure.js";
import { Bell, type Opened, openGpu, release } from "./gpu.js";
import { startModule } from "./module.js";

const REPORT_EVERY_MS = 50;

export interface Host {
  report(progress: Progress): void;
  /** Resolves to how many started. */
  startHelpers(count: number, shared: SharedModule): Promise<number>;
}

export interface Loaded {
  engine: Engine;
  memory: WebAssembly.Memory;
  bell: Bell;
  info(): ModelInfo;
  /** Loads the model into the engine again, after a lost device. With a `refusal`, it asks for no new one. */
  rebuild(refusal?: string): Promise<void>;
}

/** Passes on a phase's first and last figures, and a few in between. */
function reporter(host: Host, phase: Progress["phase"]): Report {
  let last = { at: Number.NEGATIVE_INFINITY, loaded: -1, total: -1 };
  let timer: ReturnType<typeof setTimeout> | undefined;
  const report: Report = (loaded, total) => {
    const at = performance.now();
    clearTimeout(timer);
    if (loaded === last.loaded && total === last.total) return;
    if (at - last.at < REPORT_EVERY_MS && loaded < total) {
      // So that a download that stalls shows where.
      if (phase === "download") timer = setTimeout(report, REPORT_EVERY_MS, loaded, total);
      return;
    }
    last = { at, loaded, total };
    host.report({ phase, loaded, total });
  };
  return report;
}

async function feed(
  loader: Loader,
  shards: Shard[],
  { memory, bell }: Pick<Loaded, "memory" | "bell">,
  report: Report,
): Promise<void> {
  const total = totalSize(shards);
  try {
    for (let loaded = 0; ; ) {
      while (!loader.poll()) await bell.next();
      const [shard = 0, offset = 0, bytes, address = 0] = loader.wanted();
      if (bytes === undefined) return report(total, total);
      // If the GPU fails, the weights are read a second time.
      report(Math.min(loaded, total - 1), total);
      loader.feed((await shards[shard]?.read(new Uint8Array(memory.buffer, address, bytes), offset)) ?? 0);
      loaded += bytes;
    }
  } catch (error) {
    // After a trap the loader is still borrowed, and freeing it would hide the cause.
    if (toMinnowError(error)) loader.free();
    throw error;
  }
}

async function takeAdapter([shard, ...others]: Shard[]): Promise<Shard> {
  if (!shard || others.length > 0) throw new MinnowError("invalid-argument", "an adapter must be one file");
  return detach(shard);
}

function describe(engine: Engine, request: LoadRequest, threads: number, wantedThreads: number): ModelInfo {
  const { fallbackReason, ...placement } = JSON.parse(engine.info()) as Omit<ModelInfo, "threads" | "simd">;
  const { files } = request.model;
  const release = files.kind === "pinned" ? files.release : undefined;
  const reasons = [release?.whyOlder, fallbackReason].filter(Boolean);
  if (threads < wantedThreads && placement.backend !== "webgpu") {
    reasons.push(
      request.shared
        ? `Only ${threads} of ${wantedThreads} threads started.`
        : "The page is not cross-origin isolated, so there is one thread.",
    );
  }
  return {
    ...placement,
    threads,
    simd: request.simd,
    ...(release && { version: release.version }),
    ...(reasons.length > 0 && { fallbackReason: reasons.join(" ") }),
  };
}

export async function inspectModel(request: LoadRequest): Promise<Inspection> {
  const { bindings } = await startModule(request);
  return inspect(request.model, new bindings.Options(request.options), bindings);
}

/** Stores the model, with any draft and adapters. Gives its id. */
export async function prefetchModel(request: LoadRequest, host: Host): Promise<string> {
  const { bindings } = await startModule(request);
  const courier: Courier = { bindings, reporter: (phase) => reporter(host, phase) };
  if (request.model.files.kind === "blobs")
    throw new MinnowError("invalid-argument", "a Blob is never stored");
  if (!(await openStore(true))) throw new MinnowError("quota", "the browser gives this page no storage");
  const id = await withShards(
    request.model,
    new bindings.Options(request.options).sha256,
    courier,
    async (_, id) => id,
  );
  if (!id) throw new MinnowError("invalid-argument", "only http:, https: and hf: sources are stored");
  for (const other of [request.draft, ...request.adapters])
    if (other) await withShards(other, [], courier, async () => null);
  return id;
}

export async function loadModel(request: LoadRequest, host: Host): Promise<Loaded> {
  const { bindings, module, memory } = await startModule(request);
  const [options, bell] = [new bindings.Options(request.options), new Bell()];
  const courier: Courier = { bindings, reporter: (phase) => reporter(host, phase) };
  const wantedThreads = options.threads ?? request.defaultThreads;
  // They start while the files are fetched.
  const helpers = request.shared ? host.startHelpers(wantedThreads - 1, { module, memory }) : 0;

  /** Runs `finish` on a loader that has all of `shards`. */
  async function read<T>(
    shards: Shard[],
    settings: Options,
    gpu: Opened,
    finish: (loader: Loader) => T,
  ): Promise<T> {
    const sizes = Float64Array.from(shards, (shard) => shard.size);
    const [device, whyNot] = typeof gpu === "string" ? [undefined, gpu] : [gpu, ""];
    const loader = new bindings.Loader(sizes, settings, 1 + (await helpers), device, whyNot);
    await feed(loader, shards, { memory, bell }, reporter(host, "load"));
    return finish(loader);
  }

  // One at a time and before the model, so that no worker holds one file's lock while it waits for another's.
  const adapters: Shard[] = [];
  for (const adapter of request.adapters) adapters.push(await withShards(adapter, [], courier, takeAdapter));

  /** Runs `finish` on a loader that has the whole model. */
  async function fill<T>(
    delivery: Delivery,
    opening: Promise<Opened> | string,
    finish: (loader: Loader) => T,
  ): Promise<T> {
    // Only a back end that was named holds up the download.
    const early = options.needsGpu && (await opening);
    if (typeof early === "string")
      throw new MinnowError("backend-unavailable", `${early}; use the back end "auto" or "cpu"`);
    try {
      return await withShards(delivery, options.sha256, courier, async (shards) =>
        read([...shards, ...adapters], options, await opening, finish),
      );
    } finally {
      void release(opening);
    }
  }

  const openDevice = () => (options.wantsGpu ? openGpu(options.needsGpu, bell) : "");
  const engine = await fill(request.model, openDevice(), (loader) => loader.finish());
  if (request.draft) {
    await withShards(request.draft, [], courier, (shards) =>
      read(shards, options.forDraft(engine), "", (loader) => loader.draftFor(engine)),
    );
  }
  const threads = 1 + (await helpers);
  options.keepContext(engine);
  return {
    engine,
    memory,
    bell,
    info: () => describe(engine, request, threads, wantedThreads),
    rebuild: (refusal) =>
      fill({ ...request.model, refresh: false }, refusal ?? openDevice(), (loader) => loader.restore(engine)),
  };
}
