// Fetches and instantiates the engine's wasm module. There are four builds: simd128 or relaxed SIMD, each
// with and without shared memory.

import { BUILD } from "../rpc/build.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { LoadRequest, SharedModule } from "../rpc/protocol.js";
import * as plain from "../wasm/plain.js";
import * as threads from "../wasm/threads.js";
import { fetchAsset } from "./platform.js";

export type Bindings = Omit<typeof plain, "default" | "initSync">;

export interface Instance extends SharedModule {
  bindings: Bindings;
  /** The most that the memory can grow to, if it is shared. */
  sharedBytes: number | undefined;
}

/** The bindings of this worker's instance, once it has one. */
let started: Bindings | undefined;

/** Whether an error, such as a trap, was caused by a failed allocation. */
export function isOutOfMemory(thrown: unknown): boolean {
  if (thrown instanceof RangeError) return /memory|alloc/i.test(thrown.message);
  return thrown instanceof WebAssembly.RuntimeError && started?.isOutOfMemory() === true;
}

const PAGES_IN_MIB = 16;
const HELPER_STACK_BYTES = 256 << 10;

/** Each URL is a literal, so that bundlers find and copy the files. */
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
  const cannotLoad = (cause: string) =>
    new MinnowError("backend-unavailable", `cannot load ${url}: ${cause}`);
  const response = await fetchAsset(url).catch((cause: unknown) => {
    const check =
      "check that it is served, with CORS from another origin, and that any Content-Security-Policy allows it in connect-src";
    throw cannotLoad(`${messageOf(cause)}; ${check}`);
  });
  const type = response.headers.get("content-type") ?? "";
  if (!response.ok || type.startsWith("text/html")) {
    const answer = response.ok ? "with a web page" : response.status;
    throw cannotLoad(`the server answered ${answer}; serve the package's wasm files with its worker`);
  }
  try {
    // Only a streamed module's machine code is cached, but streaming needs this exact type.
    return await (type === "application/wasm"
      ? WebAssembly.compileStreaming(response)
      : WebAssembly.compile(await response.arrayBuffer()));
  } catch (cause) {
    const isBlocked = /content.security.policy|\bCSP\b/i.test(messageOf(cause));
    throw cannotLoad(
      isBlocked
        ? "the Content-Security-Policy must allow 'wasm-unsafe-eval' in script-src"
        : messageOf(cause),
    );
  }
}

/** A shared memory reserves its maximum at once, and phones may refuse a large one, or any. */
function createSharedMemory(): [memory: WebAssembly.Memory, maxBytes: number] | undefined {
  for (let mebibytes = 4096; mebibytes >= 256; mebibytes /= 2) {
    try {
      const limits = { initial: 4 * PAGES_IN_MIB, maximum: mebibytes * PAGES_IN_MIB };
      return [new WebAssembly.Memory({ ...limits, shared: true }), mebibytes * 2 ** 20];
    } catch {
      // A smaller one may do.
    }
  }
  return undefined;
}

/** Instantiates the best build. If the browser refuses a shared memory, that is the single-threaded one. */
export async function startModule(request: LoadRequest): Promise<Instance> {
  if ((request.expectedBuild ?? BUILD) !== BUILD) {
    const message =
      "the files at assetsUrl are from another version of minnow-llm; copy its dist folder there again";
    throw new MinnowError("backend-unavailable", message);
  }
  const [memory, sharedBytes] = (request.shared && createSharedMemory()) || [];
  const module = await compile(buildUrl({ ...request, shared: memory !== undefined }));
  if (memory) return { bindings: await joinModule({ module, memory }), module, memory, sharedBytes };
  const instance = await plain.default({ module_or_path: module });
  started = plain;
  return { bindings: plain, module, memory: instance.memory, sharedBytes };
}

/** Instantiates the threaded build on an existing shared memory. */
export async function joinModule({ module, memory }: SharedModule): Promise<Bindings> {
  await threads.default({ module_or_path: module, memory, thread_stack_size: HELPER_STACK_BYTES });
  started = threads;
  return threads;
}
