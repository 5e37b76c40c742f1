// Fetches and instantiates the engine's wasm module. There are four builds: simd128 or relaxed SIMD, each
// with and without shared memory. Each has a second file, with the code that only images and speech need: see
// scripts/lib/media-code.js.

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
/** Its second file, which imports from the exports of the first. */
let mediaCode: { url: URL; primary: object; linked?: Promise<void> | undefined } | undefined;

/** Whether an error, such as a trap, was caused by a failed allocation. */
export function isOutOfMemory(thrown: unknown): boolean {
  if (thrown instanceof RangeError) return /memory|alloc/i.test(thrown.message);
  return thrown instanceof WebAssembly.RuntimeError && started?.isOutOfMemory() === true;
}

const PAGES_IN_MIB = 16;
const HELPER_STACK_BYTES = 256 << 10;

/** A build's two files. Each URL is a literal, so that bundlers find and copy the files. */
function buildUrls({ simd, shared }: LoadRequest): [engine: URL, mediaCode: URL] {
  if (simd === "relaxed") {
    return shared
      ? [
          new URL("../wasm/relaxed-threads.wasm", import.meta.url),
          new URL("../wasm/relaxed-threads-media.wasm", import.meta.url),
        ]
      : [
          new URL("../wasm/relaxed.wasm", import.meta.url),
          new URL("../wasm/relaxed-media.wasm", import.meta.url),
        ];
  }
  return shared
    ? [
        new URL("../wasm/simd128-threads.wasm", import.meta.url),
        new URL("../wasm/simd128-threads-media.wasm", import.meta.url),
      ]
    : [
        new URL("../wasm/simd128.wasm", import.meta.url),
        new URL("../wasm/simd128-media.wasm", import.meta.url),
      ];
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
  const [url, mediaUrl] = buildUrls({ ...request, shared: memory !== undefined });
  const module = await compile(url);
  const primary = await (memory
    ? startThreaded({ module, memory })
    : plain.default({ module_or_path: module }));
  started = memory ? threads : plain;
  mediaCode = { url: mediaUrl, primary };
  return { bindings: started, module, memory: memory ?? primary.memory, sharedBytes };
}

function startThreaded({ module, memory }: SharedModule): Promise<threads.InitOutput> {
  return threads.default({ module_or_path: module, memory, thread_stack_size: HELPER_STACK_BYTES });
}

/** Instantiates the threaded build in a helper thread, which never needs the second file. */
export async function joinModule(shared: SharedModule): Promise<Bindings> {
  await startThreaded(shared);
  started = threads;
  return threads;
}

async function link(url: URL, primary: object): Promise<void> {
  await WebAssembly.instantiate(await compile(url), { primary } as WebAssembly.Imports).catch(
    (cause: unknown) => {
      if (!(cause instanceof WebAssembly.LinkError)) throw cause;
      const message = `cannot load ${url}: it is from another version of minnow-llm than the engine; reload the page`;
      throw new MinnowError("backend-unavailable", message);
    },
  );
}

/** Fetches the code for images and speech, and adds it to the engine. After a failure, the next call tries again. */
export function loadMediaCode(): Promise<void> {
  const code = mediaCode;
  if (!code) throw new Error("the engine has not been started");
  code.linked ??= link(code.url, code.primary).catch((error: unknown) => {
    code.linked = undefined;
    throw error;
  });
  return code.linked;
}

/** How many of a file's first bytes `loadCodeFor` needs. */
export const FILE_START_BYTES = 16 << 10;

/** Only the first shard names the architecture. A GGUF file's first key is at byte 32. */
const LATER_SHARD = /^GGUF.{28}split\./s;
/** The key, after the high bytes of its length. Then its type and its string's length, which take 12 bytes. */
const ARCHITECTURE = /\0{7}general\.architecture.{12}(.{7})/s;

/** Call it before a model's header is parsed. Unless the file's start rules speech out, it loads the media code. */
export async function loadCodeFor(fileStart: Uint8Array): Promise<void> {
  const start = String.fromCharCode(...fileStart.subarray(0, FILE_START_BYTES));
  const name = ARCHITECTURE.exec(start)?.[1];
  const mayBeWhisper = name ? name === "whisper" : !LATER_SHARD.test(start);
  // The second is the magic of whisper.cpp's files.
  if (start.startsWith("GGUF") ? mayBeWhisper : start.startsWith("lmgg")) await loadMediaCode();
}
