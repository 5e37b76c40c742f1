// Gets a model's shards from the store or the network, and keeps only those that prove good.

import type { Entry } from "../../entries.js";
import type { Delivery } from "../../protocol.js";
import { hasCode } from "../failure.js";
import type { Bindings } from "../module.js";
import { inPlace } from "../scope.js";
import { damagedBlocks, readHeaders, verify } from "./checks.js";
import { download } from "./download.js";
import { MemoryPart, type Part, storing } from "./part.js";
import { repair } from "./repair.js";
import { blobShard, type Report, type Shard, storedShard } from "./shard.js";
import { Slot } from "./slot.js";
import { ensureOneEach, keyOf, probe, type Remote, resolve } from "./sources.js";

export interface Courier {
  bindings: Bindings;
  reporter(phase: "download" | "verify"): Report;
}

interface Order extends Courier {
  /** The caller's, or none. */
  digests: string[];
  refresh: boolean;
  remotes(): Promise<Remote[]>;
}

const DAMAGE = ["not-gguf", "corrupt-model", "integrity"];

/** A server that shows no version is judged by its sizes. */
export async function isStale({ sizes, shards }: Entry, remotes: Remote[]): Promise<boolean> {
  const current = await Promise.all(remotes.map(probe));
  const differs = current.some(({ version, size }, index) => {
    const stored = shards?.[index]?.version;
    return version && stored ? version !== stored : size > 0 && size !== sizes[index];
  });
  return differs || current.length !== sizes.length;
}

async function fetchShards(order: Order, slot?: Slot): Promise<Shard[]> {
  const [{ bindings, reporter }, remotes, parts] = [order, await order.remotes(), [] as Part[]];
  try {
    for (const index of remotes.keys())
      parts.push((await slot?.openPart(index, bindings.checksum)) ?? new MemoryPart());
    await download({
      remotes,
      parts,
      bindings,
      report: reporter("download"),
      makeRoom: async (bytes) => slot?.makeRoom(bytes),
    });
    const [shards, digests] = [parts.map((part) => part.finish()), remotes.map(({ sha256 }) => sha256)];
    (await readHeaders(shards, bindings)).free();
    await verify(shards, digests, bindings, reporter("verify"));
    const records = parts.map(({ version, checksums }, index) => ({
      version,
      sha256: digests[index],
      checksums: [...checksums],
    }));
    await slot?.commit(
      shards.map((shard) => shard.size),
      records,
    );
    return shards;
  } catch (error) {
    // After the server's failure, the next load goes on from here.
    if (!hasCode(error, "network", "http") || parts.every((part) => part.checksums.length === 0))
      await slot?.tidy();
    throw error;
  }
}

function matches(shards: Shard[], digests: (string | undefined)[], order: Order): Promise<boolean> {
  return verify(shards, digests, order.bindings, order.reporter("verify")).then(
    () => true,
    (error: unknown) => (hasCode(error, "integrity") ? false : Promise.reject(error)),
  );
}

/** The stored shards, repaired if need be. There are none if they must be downloaded anew. */
async function openStored(order: Order, slot: Slot, entry: Entry): Promise<Shard[] | undefined> {
  const [{ bindings, digests }, shards] = [order, [] as Shard[]];
  ensureOneEach(digests, entry.sizes.length);
  if (digests.some((digest, index) => digest !== (entry.shards?.[index]?.sha256 ?? digest))) return undefined;
  for (const [index, size] of entry.sizes.entries()) {
    const [file, checksums] = [await slot.openShard(index), entry.shards?.[index]?.checksums];
    if (file.getSize() > size) storing(() => file.truncate(size));
    const blocks = checksums ? await damagedBlocks(storedShard(file), checksums, bindings) : [];
    const remote = blocks.length > 0 ? (await order.remotes())[index] : undefined;
    const isSound =
      blocks.length === 0 ||
      (remote &&
        (await repair(file, blocks, checksums ?? [], remote, bindings)) &&
        // A checksum catches accidents, but a server could forge one.
        (await matches([storedShard(file)], [entry.shards?.[index]?.sha256], order)));
    if (!isSound || file.getSize() !== size) {
      await slot.remove();
      return undefined;
    }
    shards.push(storedShard(file));
  }
  const unchecked = digests.map((digest, index) => (entry.shards?.[index]?.sha256 ? undefined : digest));
  return (await matches(shards, unchecked, order)) ? shards : undefined;
}

/** If the server cannot be reached, or its new file is bad, the stored version stays. */
async function refresh(order: Order, slot: Slot, entry: Entry): Promise<void> {
  try {
    if (await isStale(entry, await order.remotes())) await fetchShards(order, slot);
  } catch (error) {
    if (!hasCode(error, "network", "http", "quota", "unsupported-model", ...DAMAGE)) throw error;
  }
}

async function useStore<T>(order: Order, slot: Slot, use: (shards: Shard[]) => Promise<T>): Promise<T> {
  if (slot.entry && order.refresh) await refresh(order, slot, slot.entry);
  try {
    const stored = slot.entry && (await openStored(order, slot, slot.entry));
    if (stored) return await use(stored);
  } catch (error) {
    if (!hasCode(error, ...DAMAGE)) throw error;
    await slot.remove();
  }
  const shards = await fetchShards(order, slot);
  try {
    return await use(shards);
  } catch (error) {
    // A good file stays when only the options or the device were at fault.
    if (hasCode(error, "unsupported-model", ...DAMAGE)) await slot.remove();
    throw error;
  }
}

/** Runs `use` on the shards, with their `id` in the store if they are there. It may run again, on a new download. */
export async function withShards<T>(
  { files: given, headers, cache, refresh }: Delivery,
  digests: string[],
  courier: Courier,
  use: (shards: Shard[], id?: string) => Promise<T>,
): Promise<T> {
  const files = inPlace(given, courier.bindings);
  if (files.kind === "blobs") {
    const shards = files.blobs.map(blobShard);
    ensureOneEach(digests, shards.length);
    await verify(shards, digests, courier.bindings, courier.reporter("verify"));
    return use(shards);
  }
  let resolved: Promise<Remote[]> | undefined;
  const remotes = () => {
    resolved ??= resolve(files, headers, digests, courier.bindings);
    return resolved;
  };
  const [order, key] = [{ ...courier, digests, refresh, remotes }, cache && keyOf(files, courier.bindings)];
  if (!key) return use(await fetchShards(order));
  return Slot.with(key, async (slot) =>
    slot ? useStore(order, slot, (shards) => use(shards, slot.id)) : use(await fetchShards(order)),
  );
}
