// Gets a model's shards from the store or the network, and keeps only those that prove good.

import type { Delivery } from "../protocol.js";
import { download, fetchText } from "./download.js";
import { toMinnowError } from "./failure.js";
import type { Bindings } from "./module.js";
import { blobShard, blobSink, type Shard } from "./shard.js";
import { Slot } from "./store.js";

function isDamage(thrown: unknown): boolean {
  return ["not-gguf", "corrupt-model", "integrity"].includes(toMinnowError(thrown)?.code ?? "");
}

/** Runs `use` on the shards. If it finds a stored copy damaged, it runs again on a new download. */
export async function withShards<T>(
  { files, headers, cache }: Delivery,
  bindings: Bindings,
  report: (loaded: number, total: number) => void,
  use: (shards: Shard[]) => Promise<T>,
): Promise<T> {
  if (files.kind === "blobs") return use(files.blobs.map(blobShard));
  const names =
    files.kind === "hub" ? [files.name] : files.kind === "url" ? bindings.shardUrls(files.url) : files.urls;

  async function fetchShards(slot?: Slot): Promise<Shard[]> {
    const urls =
      files.kind === "hub"
        ? bindings.hubShardUrls(files.name, await fetchText(bindings.hubListingUrl(files.name), headers))
        : names;
    return download({
      urls,
      headers,
      bindings,
      report,
      createSink: (index) => slot?.createSink(String(index)) ?? blobSink(),
    });
  }

  // Other schemes are on the device already.
  if (!cache || !names.every((name) => /^(hf|https?):/.test(name))) return use(await fetchShards());
  return Slot.with(names.join("\n"), async (slot) => {
    if (!slot) return use(await fetchShards());
    const stored = await slot.open();
    try {
      if (stored) return await use(stored);
    } catch (error) {
      if (!isDamage(error)) throw error;
    }
    await slot.remove();
    await slot.sweep();
    let isWhole = false;
    try {
      const shards = await fetchShards(slot);
      await slot.commit(shards);
      isWhole = true;
      return await use(shards);
    } catch (error) {
      // A good file stays when only the options or the device were at fault.
      if (!isWhole || isDamage(error) || toMinnowError(error)?.code === "unsupported-model")
        await slot.remove();
      throw error;
    }
  });
}
