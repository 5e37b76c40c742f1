// Fetches and starts one of the four builds.

import { MinnowError, messageOf } from "../errors.js";
import type { LoadRequest, SharedModule } from "../protocol.js";
import * as plain from "../wasm/plain.js";
import * as threads from "../wasm/threads.js";
import { fetchAsset } from "./scope.js";

export type Bindings = Omit<typeof plain, "default" | "initSync">;

export interface Instance extends SharedModule {
  bindings: Bindings;
}

const PAGES_IN_MIB = 16;
const HELPER_STACK_BYTES = 256 << 10;

/** Each is written out, so that bundlers find and copy the files. */
function buildUrl({ simd, shared }: LoadRequest): URL {
  if (simd === "relaxed") {
    return shared
      ? new URL("../wasm/relaxed-threads.wasm", import.meta.url)
      : new URL("../wasm/relaxed.wasm", import.meta.url);
  }
  return shared
    ? new URL("../wasm/simd128-threads.wasm", import.meta.url)
    : new URL("../wasm/simd128.wasm", import.meta.url);
}

export async function compile(url: URL): Promise<WebAssembly.Module> {
  try {
    const response = await fetchAsset(url);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    // Only a streamed module's machine code is cached, but streaming needs this exact type.
    return await (response.headers.get("content-type") === "application/wasm"
      ? WebAssembly.compileStreaming(response)
      : WebAssembly.compile(await response.arrayBuffer()));
  } catch (cause) {
    throw new MinnowError(
      "backend-unavailable",
      `cannot load ${url} (${messageOf(cause)}); check that it is served, and that any Content-Security-Policy allows 'wasm-unsafe-eval'`,
    );
  }
}

/** A shared memory reserves its maximum at once, and phones may refuse a large one. */
function createSharedMemory(): WebAssembly.Memory {
  for (let mebibytes = 4096; mebibytes >= 256; mebibytes /= 2) {
    try {
      return new WebAssembly.Memory({
        initial: 4 * PAGES_IN_MIB,
        maximum: mebibytes * PAGES_IN_MIB,
        shared: true,
      });
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
    }
  }
  throw new MinnowError(
    "out-of-memory",
    "the browser refused a shared memory; dispose other models, or set threads to 1",
  );
}

export async function startModule(request: LoadRequest): Promise<Instance> {
  const module = await compile(buildUrl(request));
  if (!request.shared)
    return { bindings: plain, module, memory: (await plain.default({ module_or_path: module })).memory };
  const shared = { module, memory: createSharedMemory() };
  return { bindings: await joinModule(shared), ...shared };
}

export async function joinModule({ module, memory }: SharedModule): Promise<Bindings> {
  await threads.default({ module_or_path: module, memory, thread_stack_size: HELPER_STACK_BYTES });
  return threads;
}
