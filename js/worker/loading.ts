// Takes a load request to a running engine.

import { MinnowError } from "../errors.js";
import { type Delivery, type LoadRequest, type SharedModule, WASM_BYTES } from "../protocol.js";
import type { Inspection, ModelInfo, Progress } from "../types.js";
import type { Engine, Loader, Options } from "../wasm/plain.js";
import { readHeaders } from "./delivery/checks.js";
import { type Courier, withShards } from "./delivery/files.js";
import { inspect } from "./delivery/inspect.js";
import { Replacements } from "./delivery/replacements.js";
import { detach, type Report, type Shard, totalSize } from "./delivery/shard.js";
import { openStore } from "./delivery/slot.js";
import { toMinnowError } from "./failure.js";
import { Bell, type Opened, openGpu, release } from "./gpu.js";
import { type Bindings, startModule } from "./module.js";

const REPORT_EVERY_MS = 50;

export interface Host {
  report(progress: Progress): void;
  /** Resolves to how many started. */
  startHelpers(count: number, shared: SharedModule): Promise<number>;
  /** Says that the shared memory cannot grow as far as a plain one. */
  hasSmallMemory(): void;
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

/** A file whose template is broken still loads, for plain prompts. It must not replace one that can chat. */
async function ensureStillChats(shards: Shard[], replaced: Shard[], bindings: Bindings): Promise<void> {
  const problemOf = async (shards: Shard[]) => (await readHeaders(shards, bindings)).templateProblem();
  const problem = await problemOf(shards);
  if (problem && !(await problemOf(replaced).catch(() => "it is damaged")))
    throw new MinnowError("template", problem);
}

interface Circumstances {
  threads: number;
  /** Why there are fewer threads than were wanted, if there are. */
  whyFewer: string | false;
  /** Why a stored file is used, and not the server's. */
  whyStored: string[];
}

function describe(
  engine: Engine,
  request: LoadRequest,
  { threads, whyFewer, whyStored }: Circumstances,
): ModelInfo {
  const { fallbackReason, ...placement } = JSON.parse(engine.info()) as Omit<ModelInfo, "threads" | "simd">;
  const { files } = request.model;
  const release = files.kind === "pinned" ? files.release : undefined;
  const reasons = [
    release?.whyOlder,
    ...whyStored,
    fallbackReason,
    placement.backend !== "webgpu" && whyFewer,
  ].filter(Boolean);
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
    async (_, { id }) => id,
  );
  if (!id) throw new MinnowError("invalid-argument", "only http:, https: and hf: sources are stored");
  for (const other of [request.draft, ...request.adapters])
    if (other) await withShards(other, [], courier, async () => null);
  return id;
}

export async function loadModel(request: LoadRequest, host: Host): Promise<Loaded> {
  const { bindings, module, memory, sharedBytes } = await startModule(request);
  const [options, bell] = [new bindings.Options(request.options), new Bell()];
  const courier: Courier = { bindings, reporter: (phase) => reporter(host, phase) };
  const wantedThreads = options.threads ?? request.defaultThreads;
  if (sharedBytes && sharedBytes < WASM_BYTES) host.hasSmallMemory();
  // They start while the files are fetched.
  const helpers = sharedBytes ? host.startHelpers(wantedThreads - 1, { module, memory }) : 0;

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

  let adapters: Shard[] = [];

  /** Runs `finish` on a loader that has the whole model, and says whether that is to replace a stored version. */
  async function fill<T>(
    delivery: Delivery,
    courier: Courier,
    opening: Promise<Opened> | string,
    finish: (loader: Loader, isReplacement: boolean) => T,
  ): Promise<T> {
    // Only a back end that was named holds up the download.
    const early = options.needsGpu && (await opening);
    if (typeof early === "string")
      throw new MinnowError("backend-unavailable", `${early}; use the back end "auto" or "cpu"`);
    try {
      return await withShards(delivery, options.sha256, courier, async (shards, { replaced }) => {
        if (replaced && !options.hasTemplate) await ensureStillChats(shards, replaced, bindings);
        return read([...shards, ...adapters], options, await opening, (loader) =>
          finish(loader, replaced !== undefined),
        );
      });
    } finally {
      void release(opening);
    }
  }

  const openDevice = () => (options.wantsGpu ? openGpu(options.needsGpu, bell) : "");

  async function loadAll(replacements: Replacements): Promise<Engine> {
    const trying = { ...courier, replacements };
    const sourceOf = (delivery: Delivery) => ({
      ...delivery,
      refresh: delivery.refresh && replacements.takesOptional,
    });
    // One at a time and before the model, so that no worker holds one file's lock while it waits for another's.
    adapters = [];
    for (const adapter of request.adapters)
      adapters.push(await withShards(sourceOf(adapter), [], trying, takeAdapter));
    const engine = await fill(sourceOf(request.model), trying, openDevice(), (loader, isReplacement) => {
      const engine = loader.finish();
      if (!(isReplacement && engine.hasOverflowed())) return engine;
      engine.free();
      throw new MinnowError("corrupt-model", "its output is not finite");
    });
    try {
      if (request.draft) {
        await withShards(sourceOf(request.draft), [], trying, (shards) =>
          read(shards, options.forDraft(engine), "", (loader) => loader.draftFor(engine)),
        );
      }
    } catch (error) {
      if (toMinnowError(error)) engine.free();
      throw error;
    }
    await replacements.promote();
    return engine;
  }

  const newest = new Replacements(true);
  const engine = await loadAll(newest).catch((thrown: unknown) => {
    const error = toMinnowError(thrown);
    if (!error || !newest.hasOptional) throw thrown;
    newest.reasons.push(`The stored file is used, since the newer one did not load (${error.message}).`);
    return loadAll(new Replacements(false));
  });
  const threads = 1 + (await helpers);
  const whyNotShared =
    request.whyNotShared ??
    (request.shared ? "The browser refused a shared memory" : "The page is not cross-origin isolated");
  const whyFewer =
    threads < wantedThreads &&
    (sharedBytes
      ? `Only ${threads} of ${wantedThreads} threads started.`
      : `${whyNotShared}, so there is one thread.`);
  options.keepContext(engine);
  return {
    engine,
    memory,
    bell,
    info: () => describe(engine, request, { threads, whyFewer, whyStored: newest.reasons }),
    rebuild: (refusal) =>
      fill({ ...request.model, refresh: false }, courier, refusal ?? openDevice(), (loader) =>
        loader.restore(engine),
      ),
  };
}
