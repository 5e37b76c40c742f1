// Turns a source into the key that it is stored under, and into the addresses of its shards.

import { pinnedKey } from "../../entries.js";
import { MinnowError } from "../../errors.js";
import type { Delivery, Files } from "../../protocol.js";
import type { Bindings } from "../module.js";
import { endpoint } from "./hub.js";
import { fetchText, type Headers, Transfer } from "./transfer.js";

export type RemoteFiles = Exclude<Files, { kind: "blobs" }>;

export interface Remote {
  url: string;
  headers: Headers;
  /** If the caller, the hub or a manifest gives it. */
  sha256: string | undefined;
  /** If the hub or a manifest gives it, and otherwise 0. */
  size: number;
}

export function urlsOf(files: Exclude<RemoteFiles, { kind: "hub" }>, bindings: Bindings): string[] {
  if (files.kind === "pinned") return files.pinned.map(({ url }) => url);
  return files.kind === "url" ? bindings.shardUrls(files.url) : files.urls;
}

/** There is none for schemes that are on the device already. */
export function keyOf(
  files: RemoteFiles,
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

async function fromHub(name: string, headers: Headers, bindings: Bindings): Promise<Remote[]> {
  const listing = await fetchText(bindings.hubListingUrl(name, endpoint()), headers);
  const shards: { url: string; sha256: string | null; size: number | null }[] = JSON.parse(
    bindings.hubShards(name, endpoint(), listing),
  );
  return shards.map(({ url, sha256, size }) => ({
    url,
    headers,
    sha256: sha256 ?? undefined,
    size: size ?? 0,
  }));
}

/** `digests` are the caller's, and go before the hub's. */
export async function resolve(
  files: RemoteFiles,
  headers: Delivery["headers"],
  digests: string[],
  bindings: Bindings,
): Promise<Remote[]> {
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

/** What a server says of a file. Some refuse HEAD, so this starts a download and drops it. */
export async function probe({
  url,
  headers,
  sha256,
  size,
}: Remote): Promise<Pick<Transfer, "version" | "size">> {
  if (sha256 && size) return { version: sha256, size };
  const transfer = await Transfer.open(url, headers, "headers").catch(() => Transfer.open(url, headers));
  transfer.close();
  return { version: sha256 ?? transfer.version, size: transfer.size };
}
