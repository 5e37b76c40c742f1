// Takes a load request to a running engine.

import { MinnowError } from "../errors.js";
import type { LoadRequest, SharedModule } from "../protocol.js";
import type { ModelInfo, Progress } from "../types.js";
import type { Engine, Loader } from "../wasm/plain.js";
import { toMinnowError } from "./failure.js";
import { withShards } from "./files.js";
import { type Bindings, startModule } from "./module.js";
import type { Shard } from "./shard.js";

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
  info: ModelInfo;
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
  memory: WebAssembly.Memory,
  report: Report,
): Promise<Engine> {
  const total = totalSize(shards);
  let loaded = 0;
  try {
    for (let wanted = loader.wanted(); wanted.length > 0; wanted = loader.wanted()) {
      report(Math.min(loaded, total - 1), total);
      const [shard = 0, offset = 0, bytes = 0, address = 0] = wanted;
      loader.feed((await shards[shard]?.read(new Uint8Array(memory.buffer, address, bytes), offset)) ?? 0);
      loaded += bytes;
    }
  } catch (error) {
    // After a trap the loader is still borrowed, and freeing it would hide the cause.
    if (toMinnowError(error)) loader.free();
    throw error;
  }
  const engine = loader.finish();
  report(total, total);
  return engine;
}

export async function loadModel(request: LoadRequest, host: Host): Promise<Loaded> {
  const { bindings, module, memory } = await startModule(request);
  const options = new bindings.Options(request.options);
  const wantedThreads = options.threads ?? request.defaultThreads;
  // They start while the files are fetched.
  const helpers = request.shared ? host.startHelpers(wantedThreads - 1, { module, memory }) : 0;

  const engine = await withShards(request, bindings, reporter(host, "download"), async (shards) => {
    if (options.sha256.length > 0) await verify(shards, options.sha256, bindings, reporter(host, "verify"));
    const loader = new bindings.Loader(
      Float64Array.from(shards, (shard) => shard.size),
      options,
      1 + (await helpers),
    );
    return feed(loader, shards, memory, reporter(host, "load"));
  });

  const threads = 1 + (await helpers);
  const reasons = [];
  if (options.automaticBackend)
    reasons.push("This version has no WebGPU back end, so the model runs on the CPU.");
  if (threads < wantedThreads) {
    reasons.push(
      request.shared
        ? `Only ${threads} of ${wantedThreads} threads started.`
        : "The page is not cross-origin isolated, so there is one thread.",
    );
  }
  const info: ModelInfo = {
    ...(JSON.parse(engine.info()) as Pick<ModelInfo, "architecture" | "parameters" | "contextLength">),
    backend: "cpu",
    gpuLayers: 0,
    threads,
    simd: request.simd,
    ...(reasons.length > 0 && { fallbackReason: reasons.join(" ") }),
  };
  return { engine, memory, info };
}
