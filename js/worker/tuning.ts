// Gets a GPU ready for one model: opens a device and tunes it, beside the download where that can be done. The
// results are stored, so a later load only reads them.

import type { Tuning as TuningReport } from "../client/types.js";
import { MinnowError } from "../rpc/errors.js";
import { readText } from "../storage/layout.js";
import { openFolder } from "../storage/opfs.js";
import { sha256Hex } from "../storage/sha256.js";
import type { Headers, Options, TunedPlan, Tuning } from "../wasm/plain.js";
import { readHeaders } from "./delivery/integrity.js";
import type { Shard } from "./delivery/shard.js";
import { toMinnowError } from "./errors.js";
import { type GpuOrReason, type GpuWaker, type OpenGpu, openGpu, releaseDevice } from "./gpu.js";
import type { Bindings } from "./module.js";
import { scheduler } from "./platform.js";
import { writeFrom } from "./records.js";

const FOLDER = ["tuning-v1"];

/** Each device that is lost in tuning rules one candidate out. After this many, the GPU is given up. */
const MAX_DEVICE_LOSSES = 3;

interface Outcome {
  /** The record to store, if it has changed. */
  record: string | null;
  report: Omit<TuningReport, "adapter">;
  cpuReason: string | null;
  isDeviceLost: boolean;
}

/** What all of a worker's loads share. */
export class GpuContext {
  /** How many devices have been lost. */
  losses = 0;
  /** By file name. It serves where nothing can be stored. */
  readonly #records = new Map<string, string>();

  constructor(
    readonly bindings: Bindings,
    readonly waker: GpuWaker,
    readonly threads: () => Promise<number>,
  ) {}

  async readRecord(name: string): Promise<string> {
    const stored = async () => readText(await openFolder(FOLDER, false), name);
    return this.#records.get(name) ?? stored().catch(() => "");
  }

  /** A record that is lost or torn is measured again. */
  async writeRecord(name: string, record: string): Promise<void> {
    this.#records.set(name, record);
    await writeFrom(FOLDER, name, 0, record).catch(() => undefined);
  }
}

export class GpuSetup {
  /** Set once tuning has ended. */
  report: TuningReport | undefined;
  readonly #context: GpuContext;
  readonly #options: Options;
  #opening: Promise<GpuOrReason>;
  /** Resolves to the reason not to use the GPU, if there is one. */
  #tuned: Promise<string | undefined> | undefined;
  #tuning: Tuning | undefined;
  #isLoadWaiting = false;
  #isReleased = false;

  /** With `noGpuReason`, it opens no device. */
  constructor(context: GpuContext, options: Options, noGpuReason?: string) {
    this.#context = context;
    this.#options = options;
    this.#opening = Promise.resolve(noGpuReason ?? (options.wantsGpu ? this.#open() : ""));
  }

  #open(): Promise<GpuOrReason> {
    return openGpu(this.#options.allowsSoftwareGpu, this.#context.losses, this.#context.waker);
  }

  /** Rejects if the app required the GPU and there is none, so that nothing is downloaded in vain. */
  async ensurePossible(): Promise<void> {
    const gpu = this.#options.needsGpu && (await this.#opening);
    if (typeof gpu === "string")
      throw new MinnowError("backend-unavailable", `${gpu}; use the back end "auto" or "cpu"`);
  }

  /** Starts to tune, if these headers describe a whole model. It takes them. */
  begin(headers: Headers): void {
    if (this.#tuned || !this.#options.wantsGpu) {
      headers.free();
      return;
    }
    try {
      this.#tuned = this.#tune(new this.#context.bindings.TunedPlan(headers, this.#options));
      // If the download fails, nothing waits for it.
      this.#tuned.catch(() => undefined);
    } catch (error) {
      // They may be one shard's. If the file is at fault, the loader says so.
      if (!toMinnowError(error)) throw error;
    }
  }

  /** The tuned device for these shards, or the reason to use the CPU. */
  async finish(shards: Shard[]): Promise<GpuOrReason> {
    this.#isLoadWaiting = true;
    this.#hurry();
    if (!this.#tuned && typeof (await this.#opening) !== "string")
      this.begin(await readHeaders(shards, this.#context.bindings));
    return (await this.#tuned) ?? this.#opening;
  }

  /** Ends any tuning. A back end that uses the device keeps it alive. */
  async release(): Promise<void> {
    this.#isReleased = true;
    this.#context.waker.wake();
    await this.#tuned?.catch(() => undefined);
    releaseDevice(await this.#opening);
  }

  #hurry(): void {
    const budgetMs = this.#tuning?.hurry();
    // A shader that is still compiling at the deadline wakes nothing.
    if (budgetMs !== undefined) setTimeout(() => this.#context.waker.wake(), budgetMs + 1);
  }

  async #tune(plan: TunedPlan): Promise<string | undefined> {
    try {
      for (let losses = 1; ; losses++) {
        const gpu = await this.#opening;
        if (typeof gpu === "string") return gpu;
        const outcome = await this.#tuneDevice(plan, gpu);
        if (!outcome?.isDeviceLost) return outcome?.cpuReason ?? undefined;
        this.#context.losses++;
        if (losses === MAX_DEVICE_LOSSES) return "the GPU device is lost again and again";
        releaseDevice(gpu);
        this.#opening = this.#open();
      }
    } catch (thrown) {
      const error = toMinnowError(thrown);
      if (!error) throw thrown;
      // The loader meets any other failure too, and has a fallback for it.
      return error.code === "device-lost" ? error.message : undefined;
    } finally {
      plan.free();
    }
  }

  /** Resolves to nothing if it is released first. */
  async #tuneDevice(plan: TunedPlan, { device, adapter }: OpenGpu): Promise<Outcome | undefined> {
    const { bindings, waker } = this.#context;
    const name = `${await sha256Hex(adapter)}.json`;
    const identity = `${adapter}; ${navigator.userAgent}; ${device.identity()}`;
    const [stored, threads] = await Promise.all([this.#context.readRecord(name), this.#context.threads()]);
    const tuning = new bindings.Tuning(plan, this.#options, threads, device, stored, identity);
    this.#tuning = tuning;
    if (this.#isLoadWaiting) this.#hurry();
    const wakeLater = scheduler(() => waker.wake());
    let json: string | undefined;
    try {
      while (!this.#isReleased) {
        json = tuning.poll();
        if (json !== undefined) break;
        // Timing the CPU yields too, so that the download goes on.
        if (!tuning.isWaiting()) wakeLater();
        await waker.wait();
      }
    } finally {
      this.#tuning = undefined;
      tuning.free();
    }
    if (json === undefined) return undefined;
    const outcome = JSON.parse(json) as Outcome;
    if (outcome.record !== null) await this.#context.writeRecord(name, outcome.record);
    this.report = { adapter, ...outcome.report };
    return outcome;
  }
}
