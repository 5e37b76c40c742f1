// Finds the folder of the store that a source's files are in, or are to go in.

import { type Entry, hiddenId, hideSecrets, readEntry } from "../../entries.js";
import { folderName } from "../../names.js";
import type { Delivery } from "../../protocol.js";
import { hasCode } from "../failure.js";
import type { Bindings } from "../module.js";
import { differs } from "./compare.js";
import { keyOf, type Remote, type RemoteFiles, urlsOf } from "./sources.js";

export interface Location extends Pick<Entry, "key" | "owner"> {
  id: string;
  /** The source is one that `store.list()` gave with its secrets hidden, so it cannot be fetched. */
  isHidden?: boolean;
}

/** Version 1 of the store left these out of every key, whether or not they were part of a signature. */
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
 * A folder of version 1 may have come from any of several URLs, and serves the one whose server has those files.
 * While no server answers, it serves the first that asks, and is asked about again at each load.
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

/** There is none for a source that is not stored. It takes no lock, and writes nothing. */
export async function locate(
  store: FileSystemDirectoryHandle,
  files: RemoteFiles,
  { cacheKey }: Delivery,
  remotes: () => Promise<Remote[]>,
  bindings: Bindings,
): Promise<Location | undefined> {
  const key = keyOf(files, cacheKey, bindings);
  if (!key) return undefined;
  const id = await folderName(key);
  const own = { id, key: hideSecrets(key, id) };
  const entryIn = (id: string) => store.getDirectoryHandle(id).then(readEntry, () => undefined);
  if (files.kind === "hub" || files.kind === "pinned" || cacheKey || (await entryIn(id))) return own;

  const urls = urlsOf(files, bindings);
  const listedId = hiddenId(key);
  const listed = listedId && (await entryIn(listedId));
  // The whole URL must match, or any address could name any stored model.
  if (listed && hideSecrets(listed.key, listedId).split("\n")[0] === urls[0])
    return { id: listedId, key: hideSecrets(listed.key, listedId), isHidden: true };

  const oldId = await folderName(urls.map(keyInVersion1).join("\n"));
  const old = await entryIn(oldId);
  if (!old) return own;
  const isSame = async () => !(await differs(old, await remotes(), bindings, { mayBeAnotherFile: true }));
  const owner = await claim(old, id, isSame);
  return owner ? { id: oldId, key: hideSecrets(old.key, oldId), owner } : own;
}
