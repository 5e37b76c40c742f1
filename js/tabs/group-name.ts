// Decides which loads share a model: those of the same files, with the same options, in the same build.

import { BUILD } from "../rpc/build.js";
import type { Listeners } from "../rpc/client.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { LoadRequest, SourceConfig } from "../rpc/protocol.js";
import { sha256Hex } from "../storage/sha256.js";

const BLOCK_BYTES = 1 << 20;

/** WebCrypto cannot hash a stream, so this gives a digest for each block. */
async function blockDigests(blobs: Blob[], { signal, onProgress }: Listeners): Promise<string[]> {
  const total = blobs.reduce((sum, blob) => sum + blob.size, 0);
  const unreadable = (cause: unknown) => {
    const message = `the model's file cannot be read (${messageOf(cause)}); it may have changed or gone`;
    throw new MinnowError("corrupt-model", message);
  };
  const digests: string[] = [];
  let loaded = 0;
  for (const blob of blobs) {
    for (let offset = 0; offset < blob.size; offset += BLOCK_BYTES) {
      signal?.throwIfAborted();
      const block = await blob
        .slice(offset, offset + BLOCK_BYTES)
        .arrayBuffer()
        .catch(unreadable);
      digests.push(`${new Uint32Array(await crypto.subtle.digest("SHA-256", block))}`);
      loaded += block.byteLength;
      onProgress?.({ phase: "verify", loaded, total });
    }
  }
  return digests;
}

/** How the files are fetched and stored does not matter, so each tab may have its own headers. */
async function identify({ files, cacheKey }: SourceConfig, listeners: Listeners): Promise<unknown> {
  // A file's name, size and date do not prove that two tabs have the same one.
  return cacheKey ?? (files.kind === "blobs" ? blockDigests(files.blobs, listeners) : files);
}

export async function groupName(request: LoadRequest, listeners: Listeners): Promise<string> {
  const options = Object.entries(JSON.parse(request.options) as object)
    .filter(([, value]) => value !== null)
    .sort(([first], [second]) => (first < second ? -1 : 1));
  const sources: unknown[] = [];
  for (const source of [request.model, request.draft, request.projector, ...request.adapters])
    sources.push(typeof source === "object" ? await identify(source, listeners) : source);
  return `minnow/tabs/${await sha256Hex(JSON.stringify([BUILD, sources, options]))}`;
}
