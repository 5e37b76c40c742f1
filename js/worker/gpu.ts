// Opens a WebGPU device. The GPU back end is a wasm module of its own, fetched only if there is a usable
// adapter.

import { isNode } from "../node/builtins.js";
import { messageOf } from "../rpc/errors.js";
import * as gpu from "../wasm/gpu.js";
import { compile } from "./module.js";

/** Some drivers never answer. */
const OPEN_TIMEOUT_MS = 15_000;

/** A device, or the reason that there is none. */
export type DeviceOrReason = gpu.Device | string;

/** Wakes the worker's loop when a GPU callback fires. */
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

async function open(allowsSoftware: boolean, waker: GpuWaker): Promise<DeviceOrReason> {
  const adapter = await findAdapter(allowsSoftware);
  if (typeof adapter === "string") return adapter;
  await gpu.default({ module_or_path: await compile(new URL("../wasm/gpu.wasm", import.meta.url)) });
  // Metal has no packed int8 dot product, and its emulation is slower than floats.
  const opening = new gpu.Opening(!/^(Mac|iP)/.test(navigator.platform), () => waker.wake());
  for (;;) {
    const device = opening.poll();
    if (device) return device;
    await waker.wait();
  }
}

export async function openGpu(allowsSoftware: boolean, waker: GpuWaker): Promise<DeviceOrReason> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const timeout = new Promise<string>((resolve) => {
    timer = setTimeout(() => resolve("WebGPU did not answer"), OPEN_TIMEOUT_MS);
  });
  return Promise.race([open(allowsSoftware, waker).catch(messageOf), timeout]).finally(() =>
    clearTimeout(timer),
  );
}

/**
 * Drops this reference to the device. A back end that uses the device keeps it alive; otherwise it is
 * destroyed.
 */
export async function releaseDevice(opening: Promise<DeviceOrReason> | string): Promise<void> {
  const device = await opening;
  try {
    if (typeof device !== "string") device.free();
  } catch {
    // After a trap wasm-bindgen still counts it as borrowed, and only terminating the worker frees it.
  }
}
