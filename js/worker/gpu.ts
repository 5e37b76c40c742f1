// Opens a WebGPU device. The GPU back end is a wasm module of its own, fetched only if there is a usable
// adapter.

import { isNode } from "../node/builtins.js";
import { messageOf } from "../rpc/errors.js";
import * as gpu from "../wasm/gpu.js";
import { compile } from "./module.js";

/** Some drivers never answer. */
const OPEN_TIMEOUT_MS = 15_000;

export interface OpenGpu {
  device: gpu.Device;
  /** As much of the adapter's name as the browser gives. */
  adapter: string;
}

/** A device, or the reason that there is none. */
export type GpuOrReason = OpenGpu | string;

/** Wakes the worker's loop when a GPU callback fires, or a read ends. */
export class GpuWaker {
  #listeners: (() => void)[] = [];

  wake(): void {
    for (const listener of this.#listeners.splice(0)) listener();
  }

  wait(): Promise<void> {
    return new Promise((resolve) => this.#listeners.push(resolve));
  }
}

/** Returns a usable adapter, or the reason that there is none. */
export async function findAdapter(allowsSoftware: boolean): Promise<GPUAdapter | string> {
  if (isNode()) return "Node has no WebGPU";
  if (!navigator.gpu) return "this browser has no WebGPU";
  const adapter = await navigator.gpu
    .requestAdapter({ powerPreference: "high-performance" })
    .catch(() => null);
  if (!adapter) return "WebGPU found no adapter";
  // Older browsers have this flag on the adapter itself, and the oldest have no `info`, which wgpu reads.
  const isSoftware: boolean =
    adapter.info?.isFallbackAdapter ?? Reflect.get(adapter, "isFallbackAdapter") ?? false;
  if (!adapter.info) {
    const value = {
      description: "",
      isFallbackAdapter: isSoftware,
      subgroupMinSize: 4,
      subgroupMaxSize: 128,
    };
    Object.defineProperty(GPUAdapter.prototype, "info", { value, configurable: true });
  }
  if (isSoftware && !allowsSoftware)
    return "the only WebGPU adapter is a software one, which is slower than the CPU";
  return adapter;
}

/** wgpu asks for every limit that it knows, and a browser rejects one that it does not, as Firefox before 151 does. */
function askOnlyForKnownLimits(): void {
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = function (descriptor) {
    const known = Object.entries(descriptor?.requiredLimits ?? {}).filter(([name]) => name in this.limits);
    return requestDevice.call(this, { ...descriptor, requiredLimits: Object.fromEntries(known) });
  };
}

let started: Promise<void> | undefined;

async function startModule(): Promise<void> {
  await gpu.default({ module_or_path: await compile(new URL("../wasm/gpu.wasm", import.meta.url)) });
  askOnlyForKnownLimits();
}

async function open(allowsSoftware: boolean, losses: number, waker: GpuWaker): Promise<GpuOrReason> {
  const adapter = await findAdapter(allowsSoftware);
  if (typeof adapter === "string") return adapter;
  started = started?.catch(startModule) ?? startModule();
  await started;
  const { vendor, architecture, device: model, description } = adapter.info;
  const name = [vendor, architecture, model, description].filter(Boolean).join(" ");
  // Metal has no packed int8 dot product, and its emulation is slower than floats.
  const opening = new gpu.Opening(!/^(Mac|iP)/.test(navigator.platform), losses, () => waker.wake());
  for (;;) {
    const device = opening.poll();
    if (device) return { device, adapter: name };
    await waker.wait();
  }
}

/** `losses` is how many devices have been lost, after which submissions are shorter. */
export async function openGpu(
  allowsSoftware: boolean,
  losses: number,
  waker: GpuWaker,
): Promise<GpuOrReason> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const timeout = new Promise<string>((resolve) => {
    timer = setTimeout(() => resolve("WebGPU did not answer"), OPEN_TIMEOUT_MS);
  });
  return Promise.race([open(allowsSoftware, losses, waker).catch(messageOf), timeout]).finally(() =>
    clearTimeout(timer),
  );
}

/**
 * Drops this reference to the device. A back end that uses the device keeps it alive; otherwise it is
 * destroyed.
 */
export function releaseDevice(opened: GpuOrReason): void {
  try {
    if (typeof opened !== "string") opened.device.free();
  } catch {
    // After a trap wasm-bindgen still counts it as borrowed, and only terminating the worker frees it.
  }
}
