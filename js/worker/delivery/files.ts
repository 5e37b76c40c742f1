// Gets a model's shards from the store or the network, and keeps only those that prove good.

import type { Entry } from "../../entries.js";
import { MinnowError, messageOf } from "../../errors.js";
import type { Delivery } from "../../protocol.js";
import { hasCode } from "../failure.js";
import type { Bindings } from "../module.js";
import { inPlace } from "../scope.js";
import { damagedBlocks, readHeaders, verify } from "./checks.js";
import { differs } from "./compare.js";
import { download } from "./download.js";
import { locate } from "./locate.js";
import { MemoryPart, type Part, storing } from "./part.js";
import { repair } from "./repair.js";
import type { Replacements } from "./replacements.js";
import { blobShard, type Report, type Shard, storedShard } from "./shard.js";
import { openStore, Slot } from "./slot.js";
import { ensureOneEach, type Remote, resolve } from "./sources.js";

export interface Courier {
  bindings: Bindings;
  reporter(phase: "download" | "verify"): Report;
  /** Without it, a newer version is only stored, for a later load to try. */
  replacements?: Replacements;
}

interface Order extends Courier {
  /** The caller's, or none. */
  digests: string[];
  refresh: boolean;
  remotes(): Promise<Remote[]>;
}

export interface Provenance {
  /** In the store, if the shards are there. */
  id?: string;
  /** The stored version, if the shards are a newer one that must prove no worse. */
  replaced?: Shard[];
}

type Use<T> = (shards: Shard[], provenance: Provenance) => Promise<T>;

const DAMAGE = ["not-gguf", "corrupt-model", "integrity"];
/** The file is to blame for these, and not the options or the device. */
const BAD_FILE = ["unsupported-model", "template", ...DAMAGE];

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

/** The shards of the slot's `entry` or `next`, repaired if need be. There are none if they must be downloaded anew. */
async function openStored(order: Order, slot: Slot, entry: Entry): Promise<Shard[] | undefined> {
  const [{ bindings, digests }, shards] = [order, [] as Shard[]];
  ensureOneEach(digests, entry.sizes.length);
  if (digests.some((digest, index) => digest !== (entry.shards?.[index]?.sha256 ?? digest))) return undefined;
  for (const [index, size] of entry.sizes.entries()) {
    const [file, checksums] = [await slot.openShard(entry, index), entry.shards?.[index]?.checksums];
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
      await (entry === slot.next ? slot.discardNext() : slot.remove());
      return undefined;
    }
    shards.push(storedShard(file));
  }
  const unchecked = digests.map((digest, index) => (entry.shards?.[index]?.sha256 ? undefined : digest));
  return (await matches(shards, unchecked, order)) ? shards : undefined;
}

/** Makes the server's version the slot's `next`. If the server cannot be reached, or its file is bad, nothing changes. */
async function refresh(order: Order, slot: Slot, entry: Entry): Promise<void> {
  const isStale = async (stored: Entry) => differs(stored, await order.remotes(), order.bindings);
  try {
    if (slot.next && !(await isStale(slot.next))) await slot.setNext({ ...slot.next, isTried: false });
    else if (await isStale(entry)) await fetchShards(order, slot);
    else await slot.discardNext();
  } catch (error) {
    if (!hasCode(error, "network", "http", "quota", ...BAD_FILE)) throw error;
    order.replacements?.reasons.push(`The stored file is used, since refresh failed (${messageOf(error)}).`);
  }
}

/** A good file stays when only the options or the device were at fault. */
async function useNew<T>(order: Order, slot: Slot, use: () => Promise<T>): Promise<T> {
  if (slot.next) await order.replacements?.add(slot, slot.next);
  try {
    return await use();
  } catch (error) {
    if (hasCode(error, ...BAD_FILE)) await (slot.next ? slot.discardNext() : slot.remove());
    throw error;
  }
}

async function useStore<T>(order: Order, slot: Slot, use: Use<T>): Promise<T> {
  const { id } = slot;
  const { replacements } = order;
  // A digest says exactly which version is wanted.
  const isPinned = order.digests.length > 0;
  if (slot.entry && order.refresh && !isPinned) await refresh(order, slot, slot.entry);
  const { entry, next } = slot;
  if (entry && next && !next.isTried && !isPinned && replacements?.takesOptional) {
    replacements.hasOptional = true;
    const shards = await openStored(order, slot, next);
    const openOld = async (index: number) => storedShard(await slot.openShard(entry, index));
    const replaced = await Promise.all([...entry.sizes.keys()].map(openOld));
    if (shards) return useNew(order, slot, () => use(shards, { id, replaced }));
  }
  try {
    const stored = slot.entry && (await openStored(order, slot, slot.entry));
    if (stored) return await use(stored, { id });
  } catch (error) {
    if (!hasCode(error, ...DAMAGE)) throw error;
    await slot.remove();
  }
  const shards =
    (slot.next && (await openStored(order, slot, slot.next))) ?? (await fetchShards(order, slot));
  return useNew(order, slot, () => use(shards, { id }));
}

/** Runs `use` on a model's shards. It may run again, on a new download. */
export async function withShards<T>(
  delivery: Delivery,
  digests: string[],
  courier: Courier,
  use: Use<T>,
): Promise<T> {
  const { bindings } = courier;
  const files = inPlace(delivery.files, bindings);
  if (files.kind === "blobs") {
    const shards = files.blobs.map(blobShard);
    ensureOneEach(digests, shards.length);
    await verify(shards, digests, bindings, courier.reporter("verify"));
    return use(shards, {});
  }
  let resolved: Promise<Remote[]> | undefined;
  const remotes = () => {
    resolved ??= resolve(files, delivery.headers, digests, bindings);
    return resolved;
  };
  const order: Order = { ...courier, digests, refresh: delivery.refresh, remotes };
  const store = delivery.cache ? await openStore(true) : undefined;
  const location = store && (await locate(store, files, delivery, remotes, bindings));
  if (!store || !location) return use(await fetchShards(order), {});
  if (location.isHidden)
    order.remotes = () =>
      Promise.reject(new MinnowError("http", "this address has its secrets hidden; load the whole one"));
  return Slot.with(store, location, (slot) => useStore(order, slot, use));
}
