// Takes a load request to a running engine.

import { MinnowError } from "../errors.js";
import type { LoadRequest, SharedModule } from "../protocol.js";
import type { ModelInfo, Progress } from "../types.js";
import type { Engine, Loader, Options } from "../wasm/plain.js";
import { toMinnowError } from "./failure.js";
import { withShards } from "./files.js";
import { Bell, type Opened, openGpu, release } from "./gpu.js";
import { type Bindings, startModule } from "./module.js";
import { detach, type Shard } from "./shard.js";

const REPORT_EVERY_MS = 50;
const VERIFY_BYTES = 1 << 20;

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

type Report = (loaded: number, total: number) => void;

/** Passes on a phase's first and last figures, and a few in between. */
function reporter(host: Host, phase: Progress["phase"]): Report {
  let last = { at: Number.NEGATIVE_INFINITY, loaded: -1, total: -1 };
  return (loaded, total) => {
    const at = performance.now();
    const isNew = loaded !== last.loaded || total !== last.total;
    if (!isNew || (at - last.at < REPORT_EVERY_MS && loaded < total)) return;
    last = { at, loaded, total };
    host.report({ phase, loaded, total });
  };
}

function totalSize(shards: Shard[]): number {
  return shards.reduce((sum, shard) => sum + shard.size, 0);
}

async function verify(
  shards: Shard[],
  expected: string[],
  bindings: Bindings,
  report: Report,
): Promise<void> {
  if (expected.length !== shards.length) {
    throw new MinnowError(
      "invalid-argument",
      `sha256 has ${expected.length} digest(s), but the model has ${shards.length} file(s)`,
    );
  }
  const window = new Uint8Array(VERIFY_BYTES);
  let loaded = 0;
  for (const [index, shard] of shards.entries()) {
    const digest = new bindings.Digest();
    for (let offset = 0; offset < shard.size; offset += window.length) {
      const count = await shard.read(window, offset);
      digest.update(window.subarray(0, count));
      loaded += count;
      report(loaded, totalSize(shards));
    }
    const found = digest.finish();
    if (found !== expected[index]) {
      throw new MinnowError(
        "integrity",
        `file ${index + 1} has the SHA-256 ${found}, not ${expected[index]}; it is damaged, or another version`,
      );
    }
  }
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

/** It reads the header here, where a stored copy that is damaged can still be fetched again. */
async function takeAdapter([shard, ...others]: Shard[], bindings: Bindings): Promise<Shard> {
  if (!shard || others.length > 0) throw new MinnowError("invalid-argument", "an adapter must be one file");
  const start = new Uint8Array(Math.min(VERIFY_BYTES, shard.size));
  bindings.checkStart(start.subarray(0, await shard.read(start, 0)), shard.size);
  return detach(shard);
}

function describe(engine: Engine, request: LoadRequest, threads: number, wantedThreads: number): ModelInfo {
  const { fallbackReason, ...placement } = JSON.parse(engine.info()) as Omit<ModelInfo, "threads" | "simd">;
  const reasons = fallbackReason ? [fallbackReason] : [];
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
    ...(reasons.length > 0 && { fallbackReason: reasons.join(" ") }),
  };
}

export async function loadModel(request: LoadRequest, host: Host): Promise<Loaded> {
  const { bindings, module, memory } = await startModule(request);
  const [options, bell] = [new bindings.Options(request.options), new Bell()];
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
  for (const adapter of request.adapters)
    adapters.push(
      await withShards(adapter, bindings, reporter(host, "download"), (shards) =>
        takeAdapter(shards, bindings),
      ),
    );

  /** Runs `finish` on a loader that has the whole model. */
  async function fill<T>(opening: Promise<Opened> | string, finish: (loader: Loader) => T): Promise<T> {
    // Only a back end that was named holds up the download.
    const early = options.needsGpu && (await opening);
    if (typeof early === "string")
      throw new MinnowError("backend-unavailable", `${early}; use the back end "auto" or "cpu"`);
    try {
      return await withShards(request.model, bindings, reporter(host, "download"), async (shards) => {
        if (options.sha256.length > 0)
          await verify(shards, options.sha256, bindings, reporter(host, "verify"));
        return read([...shards, ...adapters], options, await opening, finish);
      });
    } finally {
      void release(opening);
    }
  }

  const openDevice = () => (options.wantsGpu ? openGpu(options.needsGpu, bell) : "");
  const engine = await fill(openDevice(), (loader) => loader.finish());
  if (request.draft) {
    await withShards(request.draft, bindings, reporter(host, "download"), (shards) =>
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
    rebuild: (refusal) => fill(refusal ?? openDevice(), (loader) => loader.restore(engine)),
  };
}
