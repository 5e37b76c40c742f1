// What a worker does differently in a browser and in Node.

import { EMBEDDED_ROOT } from "../embedded/protocol.js";
import { isNode, node } from "../node/builtins.js";
import { openBlob } from "../node/folder.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { SourceFiles } from "../rpc/protocol.js";
import { fetchEmbedded } from "./embedded.js";
import type { Bindings } from "./module.js";

type Scope = Pick<DedicatedWorkerGlobalScope, "addEventListener" | "postMessage">;

export function workerScope(): Scope {
  return (isNode() ? node().getBuiltinModule("node:worker_threads").parentPort : self) as Scope;
}

/** Returns a function that schedules `task` to run after any waiting messages. */
export function scheduler(task: () => void): () => void {
  // With a `MessageChannel`, Node would take a thousand messages from one port before it polled another.
  if (isNode()) return () => void node().getBuiltinModule("node:timers").setImmediate(task);
  // Unlike a timer, a message to oneself is never delayed or throttled.
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = task;
  return () => port2.postMessage(null);
}

export function hasSyncHandles(): boolean {
  return isNode() || "createSyncAccessHandle" in FileSystemFileHandle.prototype;
}

/** Gets one of the package's own files. */
export async function fetchAsset(url: URL): Promise<Response> {
  if (url.href.startsWith(EMBEDDED_ROOT)) return fetchEmbedded(url.href.slice(EMBEDDED_ROOT.length));
  // Node's `fetch` reads no files.
  return isNode()
    ? new Response(node().getBuiltinModule("node:fs").readFileSync(pathOf(url.href)))
    : fetch(url);
}

function pathOf(url: string): string {
  return node().getBuiltinModule("node:url").fileURLToPath(url);
}

/** In Node, files on the disk are read in place, as blobs are. */
export function inPlace(files: SourceFiles, bindings: Bindings): SourceFiles {
  const urls = files.kind === "url" ? bindings.shardUrls(files.url) : files.kind === "urls" ? files.urls : [];
  if (!isNode() || !urls[0]?.startsWith("file:")) return files;
  try {
    return { kind: "blobs", blobs: urls.map((url) => openBlob(pathOf(url))) };
  } catch (cause) {
    throw new MinnowError("invalid-argument", `cannot read the model (${messageOf(cause)})`);
  }
}
