// Turns a load request into a running engine: fetches the files, opens the GPU, starts the threads, and
// streams the weights into wasm memory. It also serves `inspect` and `prefetch`.

import type { Inspection, ModelInfo, Progress, Tuning } from "../client/types.js";
import { MinnowError } from "../rpc/errors.js";
import { type LoadRequest, type SharedModule, type SourceConfig, WASM_BYTES } from "../rpc/protocol.js";
import type { Devices, Engine, Loader, Options } from "../wasm/plain.js";
import { type DownloadContext, type Provenance, withShards } from "./delivery/cache.js";
import { inspect } from "./delivery/inspect.js";
import { readHeaders } from "./delivery/integrity.js";
import { openStore } from "./delivery/model-folder.js";
import { Replacements } from "./delivery/replacements.js";
import { detach, type ProgressCallback, type Shard, totalSize } from "./delivery/shard.js";
import { toMinnowError } from "./errors.js";
import { type GpuOrReason, GpuWaker, openGpu, releaseDevice } from "./gpu.js";
import { type Bindings, FILE_START_BYTES, loadCodeFor, loadMediaCode, startModule } from "./module.js";
import { noProjector, projectorSource } from "./projector.js";
import { tablesIn } from "./table-rows.js";
import { GpuContext, GpuSetup } from "./tuning.js";

const REPORT_EVERY_MS = 50;

export interface Host {
  report(progress: Progress): void;
  /** Resolves to how many started. */
  startHelpers(count: number, shared: SharedModule): Promise<number>;
  /** Tells the page that the shared memory has a lower maximum size than an unshared one. */
  hasSmallMemory(): void;
}

export interface Loaded {
  engine: Engine;
  memory: WebAssembly.Memory;
  waker: GpuWaker;
  info(): ModelInfo;
  /** Fetches and loads the projector, unless that is done. Rejects if the model has none. */
  ensureProjector(report: Host["report"]): Promise<void>;
  /** Whether the model has a projector that has not loaded yet. */
  isProjectorPending(): boolean;
  /** Reloads the weights after a lost GPU device. With `noGpuReason`, it requests no new device. */
  rebuild(noGpuReason?: string): Promise<void>;
}

/** Throttles progress events. A phase's first and last are always sent. */
function reporter(host: Pick<Host, "report">, phase: Progress["phase"]): ProgressCallback {
  let last = { at: Number.NEGATIVE_INFINITY, loaded: -1, total: -1 };
  let timer: ReturnType<typeof setTimeout> | undefined;
  const report: ProgressCallback = (loaded, total) => {
    const at = performance.now();
    clearTimeout(timer);
    if (loaded === last.loaded && total === last.total) return;
    if (at - last.at < REPORT_EVERY_MS && loaded < total) {
      // Sends the last figure late, so that a stalled download shows where it stopped.
      if (phase === "download") timer = setTimeout(report, REPORT_EVERY_MS, loaded, total);
      return;
    }
    last = { at, loaded, total };
    host.report({ phase, loaded, total });
  };
  return report;
}

/** Reads the ranges that the loader asks for straight into wasm memory, until it has all the weights. */
async function feed(
  loader: Pick<Loader, "poll" | "wanted" | "feed" | "free">,
  shards: Shard[],
  { memory, waker }: Pick<Loaded, "memory" | "waker">,
  report: ProgressCallback,
): Promise<void> {
  const total = totalSize(shards);
  try {
    for (let loaded = 0; ; ) {
      while (!loader.poll()) await waker.wait();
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

async function loadCodeForFiles(files: Shard[]): Promise<void> {
  for (const file of files) {
    const start = new Uint8Array(FILE_START_BYTES);
    await file.read(start, 0);
    await loadCodeFor(start);
  }
}

async function takeAdapter([shard, ...others]: Shard[]): Promise<Shard> {
  if (!shard || others.length > 0) throw new MinnowError("invalid-argument", "an adapter must be one file");
  return detach(shard);
}

/**
 * A file with a broken chat template still loads, for raw prompts. But it must not replace a stored version
 * whose template works.
 */
async function ensureTemplateStillWorks(
  shards: Shard[],
  replaced: Shard[],
  bindings: Bindings,
): Promise<void> {
  const problemOf = async (shards: Shard[]) => (await readHeaders(shards, bindings)).templateProblem();
  const problem = await problemOf(shards);
  if (problem && !(await problemOf(replaced).catch(() => "it is damaged")))
    throw new MinnowError("template", problem);
}

interface LoadDetails {
  threads: number;
  /** Why there are fewer threads than were wanted, if there are. */
  fewerThreadsReason: string | false;
  /** Why a stored file is used, and not the server's. */
  storedVersionReasons: string[];
  tuning: Tuning | undefined;
  hasProjector: boolean;
}

function describe(
  engine: Engine,
  request: LoadRequest,
  { threads, fewerThreadsReason, storedVersionReasons, tuning, hasProjector }: LoadDetails,
): ModelInfo {
  const { fallbackReason, takesAudio, ...placement } = JSON.parse(engine.info()) as Omit<
    ModelInfo,
    "inputs" | "threads" | "simd"
  > & { takesAudio: boolean };
  const { files } = request.model;
  const release = files.kind === "pinned" ? files.release : undefined;
  const reasons = [
    release?.olderVersionReason,
    ...storedVersionReasons,
    fallbackReason,
    placement.backend !== "webgpu" && fewerThreadsReason,
  ].filter(Boolean);
  return {
    ...placement,
    inputs: takesAudio ? ["audio"] : hasProjector ? ["text", "image"] : ["text"],
    threads,
    simd: request.simd,
    ...(release && { version: release.version }),
    ...(reasons.length > 0 && { fallbackReason: reasons.join(" ") }),
    ...(tuning && { tuning }),
  };
}

export async function inspectModel(request: LoadRequest): Promise<Inspection> {
  const { bindings } = await startModule(request);
  return inspect(request, new bindings.Options(request.options), bindings);
}

/** Downloads and stores the model, with all else that a load would fetch. Returns its id in the store. */
export async function prefetchModel(request: LoadRequest, host: Host): Promise<string> {
  const { bindings } = await startModule(request);
  const context: DownloadContext = { bindings, reporter: (phase) => reporter(host, phase) };
  if (request.model.files.kind === "blobs")
    throw new MinnowError("invalid-argument", "a Blob is never stored");
  if (!(await openStore(true))) throw new MinnowError("quota", "the browser gives this page no storage");
  const id = await withShards(
    request.model,
    new bindings.Options(request.options).sha256,
    context,
    async (_, { id }) => id,
  );
  if (!id) throw new MinnowError("invalid-argument", "only http:, https: and hf: sources are stored");
  const projector = projectorSource(request, { id }, bindings);
  for (const other of [request.draft, projector, ...request.adapters])
    if (other) await withShards(other, [], context, async () => null);
  return id;
}

export async function loadModel(request: LoadRequest, host: Host): Promise<Loaded> {
  const { bindings, module, memory, sharedBytes } = await startModule(request);
  const options = new bindings.Options(request.options);
  const waker = new GpuWaker();
  const context: DownloadContext = { bindings, reporter: (phase) => reporter(host, phase) };
  const wantedThreads = options.threads ?? request.defaultThreads;
  if (sharedBytes && sharedBytes < WASM_BYTES) host.hasSmallMemory();
  // The helper threads start while the files are fetched.
  const helpers = sharedBytes ? host.startHelpers(wantedThreads - 1, { module, memory }) : 0;

  const gpuContext = new GpuContext(bindings, waker, async () => 1 + (await helpers));
  let adapters: Shard[] = [];
  let tuning: Tuning | undefined;
  let projector: SourceConfig | undefined;

  async function devicesWith(gpu: GpuOrReason): Promise<Devices> {
    const [device, reason] = typeof gpu === "string" ? [undefined, gpu] : [gpu.device, ""];
    return new bindings.Devices(await gpuContext.threads(), device, reason);
  }

  /**
   * Fetches a model, tunes the GPU for it meanwhile, and loads its weights. `finish` gets the loader, and whether
   * the files are to replace a stored version.
   */
  async function fetchAndLoad<T>(
    source: SourceConfig,
    settings: Options,
    context: DownloadContext,
    noGpuReason: string | undefined,
    finish: (loader: Loader, isReplacement: boolean) => T,
  ): Promise<T> {
    const isDraft = settings !== options;
    const setup = new GpuSetup(gpuContext, settings, noGpuReason);
    const use = async (shards: Shard[], { replaced, keep, ...found }: Provenance) => {
      if (replaced && !isDraft && !options.hasTemplate)
        await ensureTemplateStillWorks(shards, replaced, bindings);
      const files = isDraft ? shards : [...shards, ...adapters];
      await loadCodeForFiles(files);
      const gpu = await setup.finish(shards);
      if (!isDraft) [tuning, projector] = [setup.report, projectorSource(request, found, bindings)];
      const sizes = Float64Array.from(files, (file) => file.size);
      const devices = await devicesWith(gpu);
      const tables = tablesIn(keep, waker);
      const loader = new bindings.Loader(
        sizes,
        settings,
        devices,
        request.deviceBytes,
        tables,
        !isDraft && projector !== undefined,
      );
      await feed(loader, files, { memory, waker }, reporter(host, "load"));
      return finish(loader, replaced !== undefined);
    };
    try {
      await setup.ensurePossible();
      return await withShards(
        source,
        settings.sha256,
        { ...context, onHeader: (header) => setup.begin(header.ofModel()) },
        use,
      );
    } finally {
      void setup.release();
    }
  }

  /** The projector gets a device of its own, if any of the model is on the GPU. */
  async function loadProjector(
    engine: Engine,
    source: SourceConfig,
    context: DownloadContext,
  ): Promise<void> {
    await loadMediaCode();
    await withShards(source, [], context, async (shards) => {
      if (shards.length > 1) throw new MinnowError("invalid-argument", "a projector must be one file");
      const isOnGpu = (JSON.parse(engine.info()) as ModelInfo).gpuLayers > 0;
      const gpu = isOnGpu ? await openGpu(true, gpuContext.losses, waker) : "";
      try {
        const devices = await devicesWith(gpu);
        const loader = new bindings.ProjectorLoader(totalSize(shards), engine, options, devices);
        await feed(loader, shards, { memory, waker }, context.reporter("load"));
        loader.finish(engine);
      } finally {
        releaseDevice(gpu);
      }
    });
  }

  async function loadAll(replacements: Replacements): Promise<Engine> {
    const attempt = { ...context, replacements };
    const sourceOf = (source: SourceConfig) => ({
      ...source,
      refresh: source.refresh && replacements.takesOptional,
    });
    // One at a time and before the model, so that no worker holds one file's lock while it waits for another's.
    adapters = [];
    for (const adapter of request.adapters)
      adapters.push(await withShards(sourceOf(adapter), [], attempt, takeAdapter));
    const engine = await fetchAndLoad(
      sourceOf(request.model),
      options,
      attempt,
      undefined,
      (loader, isReplacement) => {
        const engine = loader.finish();
        if (!(isReplacement && engine.hasOverflowed())) return engine;
        engine.free();
        throw new MinnowError("corrupt-model", "its output is not finite");
      },
    );
    try {
      if (request.draft) {
        await fetchAndLoad(sourceOf(request.draft), options.forDraft(engine), attempt, undefined, (loader) =>
          loader.draftFor(engine),
        );
      }
      if (projector && request.projector) await loadProjector(engine, sourceOf(projector), attempt);
    } catch (error) {
      if (toMinnowError(error)) engine.free();
      throw error;
    }
    await replacements.promote();
    return engine;
  }

  const newest = new Replacements(!request.isTakeover);
  const engine = await loadAll(newest).catch((thrown: unknown) => {
    const error = toMinnowError(thrown);
    if (!error || !newest.hasOptional) throw thrown;
    newest.reasons.push(`The stored file is used, since the newer one did not load (${error.message}).`);
    return loadAll(new Replacements(false));
  });
  let projectorLoad = request.projector ? Promise.resolve() : undefined;
  let isProjectorPending = projector !== undefined && !request.projector;
  /** The calls that wait for the projector all get its progress. */
  const waiting = new Set<Host["report"]>();
  const toWaiting = {
    report: (progress: Progress) => {
      for (const report of waiting) report(progress);
    },
  };
  function ensureProjector(report: Host["report"]): Promise<void> {
    waiting.add(report);
    const loadNow = async () => {
      if (!projector) throw noProjector();
      const replacements = new Replacements(true);
      await loadProjector(engine, projector, {
        bindings,
        reporter: (phase) => reporter(toWaiting, phase),
        replacements,
      });
      await replacements.promote();
      isProjectorPending = false;
    };
    projectorLoad ??= loadNow().catch((error: unknown) => {
      projectorLoad = undefined;
      throw error;
    });
    return projectorLoad.finally(() => waiting.delete(report));
  }
  const threads = await gpuContext.threads();
  const unsharedReason =
    request.unsharedReason ??
    (request.shared ? "The browser refused a shared memory" : "The page is not cross-origin isolated");
  const fewerThreadsReason =
    threads < wantedThreads &&
    (sharedBytes
      ? `Only ${threads} of ${wantedThreads} threads started.`
      : `${unsharedReason}, so there is one thread.`);
  return {
    engine,
    memory,
    waker,
    info: () =>
      describe(engine, request, {
        threads,
        fewerThreadsReason,
        storedVersionReasons: newest.reasons,
        tuning,
        hasProjector: projector !== undefined,
      }),
    ensureProjector,
    isProjectorPending: () => isProjectorPending,
    async rebuild(noGpuReason) {
      gpuContext.losses++;
      options.prepareReload(engine);
      const source = { ...request.model, refresh: false };
      await fetchAndLoad(source, options, context, noGpuReason, (loader) => loader.restore(engine));
      // The encoder's device may be the one that was lost.
      if (projector && projectorLoad) await loadProjector(engine, { ...projector, refresh: false }, context);
    },
  };
}
