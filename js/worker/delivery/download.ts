// Resumable downloads: fetches a model's shards, a few at a time, each with a range request from where it
// last stopped.

import { MinnowError } from "../../rpc/errors.js";
import { BLOCK_BYTES } from "../../storage/layout.js";
import type { Headers } from "../../wasm/plain.js";
import { type Bindings, loadCodeFor } from "../module.js";
import type { PartialShard } from "./partial-shard.js";
import type { ProgressCallback } from "./shard.js";
import { probe, type RemoteFile } from "./sources.js";
import { displayUrl, networkError, Transfer, withRetries } from "./transfer.js";

const MAX_CONCURRENT_SHARDS = 3;
/** The download fails if the files change on the server more often than this, per shard. */
const MAX_CHANGES = 3;

export interface Download {
  remotes: RemoteFile[];
  parts: PartialShard[];
  bindings: Bindings;
  report: ProgressCallback;
  onHeader: ((header: Headers) => void) | undefined;
  /** Called with how many more bytes will be stored, before they are fetched. */
  ensureQuota(bytes: number): Promise<void>;
}

class Downloader {
  readonly #job: Download;
  readonly #sizes: number[];
  readonly #loaded: number[];
  readonly #open = new Set<Transfer>();
  #changes = 0;
  #failure: { error: unknown } | undefined;
  /** Settles once the first shard's size is known, and there is room for them all. */
  #quotaChecked: Promise<void> | undefined;

  constructor(job: Download, sizes: number[]) {
    this.#job = job;
    this.#sizes = sizes;
    this.#loaded = sizes.map(() => 0);
  }

  /** Reports progress, which never decreases even if a shard restarts. */
  #reportProgress(index: number, offset: number): void {
    this.#loaded[index] = Math.max(this.#loaded[index] ?? 0, offset);
    const total = this.#sizes.reduce((sum, size, at) => sum + Math.max(size, this.#loaded[at] ?? 0), 0);
    this.#job.report(
      this.#loaded.reduce((sum, loaded) => sum + loaded),
      total,
    );
  }

  /** Opens a transfer that continues after the blocks that are still valid. */
  async #resume({ url, headers, sha256 }: RemoteFile, part: PartialShard): Promise<Transfer> {
    // With no known version, the download restarts, or it might join the halves of two versions. The last
    // block may be short, so it is fetched again.
    const isKnown = part.version !== undefined && (sha256 === undefined || part.version === sha256);
    const kept = isKnown ? Math.max(0, part.checksums.length - 1) * BLOCK_BYTES : 0;
    let transfer = await Transfer.open(url, headers, kept);
    const hasChanged = part.checksums.length > 0 && part.version !== (sha256 ?? transfer.version);
    if (hasChanged && ++this.#changes > MAX_CHANGES * this.#sizes.length) {
      transfer.close();
      throw new MinnowError("integrity", `${displayUrl(url)} keeps changing on the server; try again later`);
    }
    if (transfer.start !== 0 && (hasChanged || transfer.start !== kept)) {
      transfer.close();
      transfer = await Transfer.open(url, headers);
    }
    return transfer;
  }

  async #attempt(index: number, remote: RemoteFile, part: PartialShard): Promise<void> {
    if (this.#failure) return;
    const transfer = await this.#resume(remote, part);
    const headerValidator = new this.#job.bindings.Screen();
    this.#open.add(transfer);
    try {
      if (this.#failure) return;
      part.rewind(transfer.start / BLOCK_BYTES, remote.sha256 ?? transfer.version);
      this.#sizes[index] = transfer.size || remote.size;
      const stored = this.#job.parts.reduce((sum, { checksums }) => sum + checksums.length * BLOCK_BYTES, 0);
      if (index === 0)
        this.#quotaChecked ??= this.#job.ensureQuota(this.#sizes.reduce((sum, size) => sum + size) - stored);
      await this.#quotaChecked;
      this.#reportProgress(index, transfer.start);
      // An unsupported file is rejected by its header, before the rest is fetched.
      let isInHeader = transfer.start === 0;
      let end = transfer.start;
      for await (const block of transfer.blocks((offset) => this.#reportProgress(index, offset))) {
        if (remote.size > 0 && end + block.length > remote.size)
          throw new MinnowError(
            "integrity",
            `${displayUrl(remote.url)} is longer than the ${remote.size} bytes that it should be`,
          );
        if (isInHeader) {
          if (end === 0) await loadCodeFor(block);
          isInHeader = headerValidator.feed(block);
          if (!isInHeader) this.#job.onHeader?.(headerValidator.headers());
        }
        part.append(block, this.#job.bindings.checksum(block));
        end += block.length;
      }
      // A server may cap a range, and that looks like a clean end.
      if (transfer.start > 0 && end < transfer.size)
        throw networkError(remote.url, "the server sent only a part");
      this.#sizes[index] = end;
      this.#loaded[index] = end;
      this.#reportProgress(index, end);
    } finally {
      headerValidator.free();
      transfer.close();
      this.#open.delete(transfer);
    }
  }

  /** Returns only when nothing is writing any more. */
  async #fetchAll(): Promise<void> {
    const queue = this.#job.remotes.entries();
    const work = async () => {
      for (const [index, remote] of queue) {
        const part = this.#job.parts[index] as PartialShard;
        await withRetries(
          () => this.#attempt(index, remote, part),
          () => this.#loaded[index] ?? 0,
        ).catch((error: unknown) => {
          this.#failure ??= { error };
          for (const transfer of this.#open) transfer.close();
        });
      }
    };
    await Promise.all(Array.from({ length: MAX_CONCURRENT_SHARDS }, work));
    if (this.#failure) throw this.#failure.error;
  }

  async run(): Promise<void> {
    // If one shard changed, finished ones may have too. Checking again costs one block of each.
    for (let before = -1; before < this.#changes; ) {
      before = this.#changes;
      await this.#fetchAll();
      if (this.#sizes.length === 1) return;
    }
  }
}

export async function download(job: Download): Promise<void> {
  // Later shards' sizes serve only the totals, so a server need not answer.
  const sizeOf = (remote: RemoteFile, index: number) =>
    index === 0
      ? remote.size
      : probe(remote).then(
          ({ size }) => size,
          () => 0,
        );
  await new Downloader(job, await Promise.all(job.remotes.map(sizeOf))).run();
}
