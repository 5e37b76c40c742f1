// Opens a WebGPU device, in a wasm module that is fetched only if there is an adapter worth using.

import { messageOf } from "../errors.js";
import { isNode } from "../node/builtins.js";
import * as gpu from "../wasm/gpu.js";
import { compile } from "./module.js";

/** Some drivers never answer. */
const OPEN_MS = 15_000;

/** A device, or why there is none. */
export type Opened = gpu.Device | string;

/** Tells the worker that the GPU has finished something. */
export class Bell {
  #listeners: (() => void)[] = [];

  ring(): void {
    for (const listener of this.#listeners.splice(0)) listener();
  }

  next(): Promise<void> {
    return new Promise((resolve) => this.#listeners.push(resolve));
  }
}

/** Or why there is none worth using. */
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

async function open(allowsSoftware: boolean, bell: Bell): Promise<Opened> {
  const adapter = await findAdapter(allowsSoftware);
  if (typeof adapter === "string") return adapter;
  await gpu.default({ module_or_path: await compile(new URL("../wasm/gpu.wasm", import.meta.url)) });
  // Metal has no packed dot product, and its stand-in is slower than floats.
  const opening = new gpu.Opening(!/^(Mac|iP)/.test(navigator.platform), () => bell.ring());
  for (;;) {
    const device = opening.poll();
    if (device) return device;
    await bell.next();
  }
}

export async function openGpu(allowsSoftware: boolean, bell: Bell): Promise<Opened> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const timeout = new Promise<string>((resolve) => {
    timer = setTimeout(() => resolve("WebGPU did not answer"), OPEN_MS);
  });
  return Promise.race([open(allowsSoftware, bell).catch(messageOf), timeout]).finally(() =>
    clearTimeout(timer),
  );
}

/** A back end that uses the device holds it too. One that is left unused is destroyed. */
export async function release(opening: Promise<Opened> | string): Promise<void> {
  const device = await opening;
  try {
    if (typeof device !== "string") device.free();
  } catch {
    // After a trap it is still borrowed, and only the worker's end frees it.
  }
}
