// Maps a source to its folder in the store, including folders that were keyed by the rules of entry version
// 1.

import type { SourceConfig } from "../../rpc/protocol.js";
import { type Entry, hiddenId, hideSecrets, readEntry } from "../../storage/layout.js";
import { sha256Hex } from "../../storage/sha256.js";
import { readDownloadKey } from "../../storage/unfinished-download.js";
import { hasCode } from "../errors.js";
import type { Bindings } from "../module.js";
import { keyOf, type RemoteFile, type RemoteSource, urlsOf } from "./sources.js";
import { differs } from "./staleness.js";

export interface StoreLocation extends Pick<Entry, "key" | "owner"> {
  id: string;
  /** The source is one that `store.list()` gave with its secrets hidden, so it cannot be fetched. */
  isHidden?: boolean;
}

/**
 * The key that version 1 gave a URL: it left out these parameters, whether or not they were part of a
 * signature.
 */
function keyInVersion1(address: string): string {
  const url = new URL(address);
  const isAzure = url.searchParams.has("sig") && url.searchParams.has("sv");
  const isLeftOut = (name: string) =>
    /^(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|key-pair-id|policy|signature|expires|token|sig)$/i.test(
      name,
    ) ||
    (isAzure && /^(s[a-z]{1,4}|rsc[a-z])$/.test(name));
  for (const name of [...url.searchParams.keys()].filter(isLeftOut)) url.searchParams.delete(name);
  return url.href;
}

/**
 * Decides whether the key `id` may adopt a folder of version 1. Such a folder may have come from any of
 * several URLs, and belongs to the one whose server has the same files. While no server answers, the first
 * key that asks gets it provisionally, and it is checked again at each load.
 */
async function claim(entry: Entry, id: string, isSame: () => Promise<boolean>): Promise<Entry["owner"]> {
  const { owner, version } = entry;
  if (owner?.isConfirmed || version !== 1) return owner?.id === id ? owner : undefined;
  try {
    return (await isSame()) ? { id, isConfirmed: true } : undefined;
  } catch (error) {
    if (!hasCode(error, "network", "http")) throw error;
    return (owner?.id ?? id) === id ? { id, isConfirmed: false } : undefined;
  }
}

/** Returns `undefined` for a source that is never stored. It takes no lock, and writes nothing. */
export async function locate(
  store: FileSystemDirectoryHandle,
  files: RemoteSource,
  { cacheKey }: SourceConfig,
  remotes: () => Promise<RemoteFile[]>,
  bindings: Bindings,
): Promise<StoreLocation | undefined> {
  const key = keyOf(files, cacheKey, bindings);
  if (!key) return undefined;
  const id = await sha256Hex(key);
  const own = { id, key: hideSecrets(key, id) };
  const entryIn = (id: string) => store.getDirectoryHandle(id).then(readEntry, () => undefined);
  if (files.kind === "hub" || files.kind === "pinned" || cacheKey || (await entryIn(id))) return own;

  const urls = urlsOf(files, bindings);
  const listedId = hiddenId(key);
  const listedKey =
    listedId &&
    ((await entryIn(listedId))?.key ??
      (await store.getDirectoryHandle(listedId).then(readDownloadKey, () => undefined)));
  // The whole URL must match, or any address could name any stored model.
  if (listedKey && hideSecrets(listedKey, listedId).split("\n")[0] === urls[0])
    return { id: listedId, key: hideSecrets(listedKey, listedId), isHidden: true };

  const oldId = await sha256Hex(urls.map(keyInVersion1).join("\n"));
  const old = await entryIn(oldId);
  if (!old) return own;
  const isSame = async () => !(await differs(old, await remotes(), bindings, { mayBeAnotherFile: true }));
  const owner = await claim(old, id, isSame);
  return owner ? { id: oldId, key: hideSecrets(old.key, oldId), owner } : own;
}
