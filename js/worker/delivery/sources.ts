// Resolves a source to its key in the store, and to the URLs of its shards.

import { MinnowError } from "../../rpc/errors.js";
import type { SourceConfig, SourceFiles } from "../../rpc/protocol.js";
import { pinnedKey } from "../../storage/layout.js";
import type { Bindings } from "../module.js";
import { customEndpoint } from "./hub.js";
import { fetchText, type Headers, Transfer } from "./transfer.js";

export type RemoteSource = Exclude<SourceFiles, { kind: "blobs" }>;

export interface RemoteFile {
  url: string;
  headers: Headers;
  /** The expected digest, if the app, the hub or a manifest gives one. */
  sha256: string | undefined;
  /** The expected size from the hub or a manifest, or 0 if unknown. */
  size: number;
  /** Present if its repository on the hub has a projector. */
  hasProjector?: true | undefined;
}

export function urlsOf(files: Exclude<RemoteSource, { kind: "hub" }>, bindings: Bindings): string[] {
  if (files.kind === "pinned") return files.pinned.map(({ url }) => url);
  return files.kind === "url" ? bindings.shardUrls(files.url) : files.urls;
}

/** Returns `undefined` for URLs that are local already, such as `blob:`. */
export function keyOf(
  files: RemoteSource,
  cacheKey: string | undefined,
  bindings: Bindings,
): string | undefined {
  if (files.kind === "hub") return cacheKey ?? files.name;
  if (files.kind === "pinned") return pinnedKey(files.pinned);
  const urls = urlsOf(files, bindings);
  if (!urls.every((url) => /^https?:/.test(url))) return undefined;
  return cacheKey ?? urls.map(bindings.withoutSignature).join("\n");
}

export function ensureOneEach(digests: string[], shards: number): void {
  if (digests.length > 0 && digests.length !== shards)
    throw new MinnowError(
      "invalid-argument",
      `sha256 has ${digests.length} digest(s), but the model has ${shards} file(s)`,
    );
}

async function fromHub(name: string, headers: Headers, bindings: Bindings): Promise<RemoteFile[]> {
  const listing = await fetchText(bindings.hubListingUrl(name, customEndpoint()), headers);
  const shards: { url: string; sha256: string | null; size: number | null; hasProjector: boolean }[] =
    JSON.parse(bindings.hubShards(name, customEndpoint(), listing));
  return shards.map(({ url, sha256, size, hasProjector }) => ({
    url,
    headers,
    sha256: sha256 ?? undefined,
    size: size ?? 0,
    hasProjector: hasProjector || undefined,
  }));
}

/** Lists a source's remote files. `digests` are the app's, and override the hub's. */
export async function resolve(
  files: RemoteSource,
  headers: SourceConfig["headers"],
  digests: string[],
  bindings: Bindings,
): Promise<RemoteFile[]> {
  const remotes =
    files.kind === "hub"
      ? await fromHub(files.name, headers, bindings)
      : urlsOf(files, bindings).map((url, index, [first = url]) => {
          const isSameOrigin = new URL(url).origin === new URL(first).origin;
          const { sha256, bytes = 0 } = (files.kind === "pinned" && files.pinned[index]) || {};
          return { url, headers: isSameOrigin ? headers : [], sha256, size: bytes };
        });
  ensureOneEach(digests, remotes.length);
  return remotes.map((remote, index) => ({ ...remote, sha256: digests[index] ?? remote.sha256 }));
}

/**
 * Asks the server for a file's version and size. Some servers reject HEAD, and then this starts a GET and
 * aborts it.
 */
export async function probe({
  url,
  headers,
  sha256,
  size,
}: RemoteFile): Promise<Pick<Transfer, "version" | "size">> {
  if (sha256 && size) return { version: sha256, size };
  const transfer = await Transfer.open(url, headers, "headers").catch(() => Transfer.open(url, headers));
  transfer.close();
  return { version: sha256 ?? transfer.version, size: transfer.size };
}
