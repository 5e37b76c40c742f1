// Turns a source into the name that it is stored under, and into the addresses of its shards.

import { pinnedKey } from "../../entries.js";
import { MinnowError } from "../../errors.js";
import type { Delivery, Files } from "../../protocol.js";
import type { Bindings } from "../module.js";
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

/** What S3, CloudFront, Google Cloud Storage and most other CDNs sign a URL with. */
const SIGNING =
  /^(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|key-pair-id|policy|signature|expires|token|sig)$/i;
/** Azure's other parameters, which have names too short to trust without its `sig`. */
const AZURE_SIGNING = /^(s[a-z]{1,4}|rsc[a-z])$/;

function unsigned(address: string): string {
  const url = new URL(address);
  const isAzure = url.searchParams.has("sig") && url.searchParams.has("sv");
  const names = [...url.searchParams.keys()].filter(
    (name) => SIGNING.test(name) || (isAzure && AZURE_SIGNING.test(name)),
  );
  for (const name of names) url.searchParams.delete(name);
  return url.href;
}

function urlsOf(files: Exclude<RemoteFiles, { kind: "hub" }>, bindings: Bindings): string[] {
  if (files.kind === "pinned") return files.pinned.map(({ url }) => url);
  return files.kind === "url" ? bindings.shardUrls(files.url) : files.urls;
}

/** There is none for schemes that are on the device already. */
export function keyOf(files: RemoteFiles, bindings: Bindings): string | undefined {
  if (files.kind === "hub") return files.name;
  if (files.kind === "pinned") return pinnedKey(files.pinned);
  const urls = urlsOf(files, bindings);
  return urls.every((url) => /^https?:/.test(url)) ? urls.map(unsigned).join("\n") : undefined;
}

export function ensureOneEach(digests: string[], shards: number): void {
  if (digests.length > 0 && digests.length !== shards)
    throw new MinnowError(
      "invalid-argument",
      `sha256 has ${digests.length} digest(s), but the model has ${shards} file(s)`,
    );
}

interface HubFile {
  rfilename?: string;
  lfs?: { sha256?: string; size?: number };
}

async function fromHub(name: string, headers: Headers, bindings: Bindings): Promise<Remote[]> {
  const listing = await fetchText(`${bindings.hubListingUrl(name)}?blobs=true`, headers);
  const urls = bindings.hubShardUrls(name, listing);
  const { sha, siblings } = JSON.parse(listing) as { sha: string; siblings: (HubFile | null)[] };
  return urls.map((url) => {
    const { lfs } =
      siblings.find((file) => decodeURIComponent(url).endsWith(`/${sha}/${file?.rfilename}`)) ?? {};
    return { url, headers, sha256: lfs?.sha256?.toLowerCase(), size: Number(lfs?.size) || 0 };
  });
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
