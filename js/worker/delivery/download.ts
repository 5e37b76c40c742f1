// Fetches a model's shards, a few at a time, each from where it last stopped.

import { BLOCK_BYTES } from "../../entries.js";
import { MinnowError } from "../../errors.js";
import type { Bindings } from "../module.js";
import type { Part } from "./part.js";
import type { Report } from "./shard.js";
import { probe, type Remote } from "./sources.js";
import { brokeOff, retrying, shown, Transfer } from "./transfer.js";

const SHARDS_AT_ONCE = 3;
/** A file that changes this often during one download will not hold still. */
const MAX_CHANGES = 3;

export interface Download {
  remotes: Remote[];
  parts: Part[];
  bindings: Bindings;
  report: Report;
  /** Hears how many more bytes will be stored, before they are fetched. */
  makeRoom(bytes: number): Promise<void>;
}

class Fetcher {
  readonly #job: Download;
  readonly #sizes: number[];
  readonly #loaded: number[];
  readonly #open = new Set<Transfer>();
  #changes = 0;
  #failure: { error: unknown } | undefined;
  /** Settles once the first shard's size is known, and there is room for them all. */
  #room: Promise<void> | undefined;

  constructor(job: Download, sizes: number[]) {
    this.#job = job;
    this.#sizes = sizes;
    this.#loaded = sizes.map(() => 0);
  }

  /** It never goes back, though a shard may. */
  #hear(index: number, offset: number): void {
    this.#loaded[index] = Math.max(this.#loaded[index] ?? 0, offset);
    const total = this.#sizes.reduce((sum, size, at) => sum + Math.max(size, this.#loaded[at] ?? 0), 0);
    this.#job.report(
      this.#loaded.reduce((sum, loaded) => sum + loaded),
      total,
    );
  }

  /** Opens a transfer that goes on from what the part may keep. */
  async #resume({ url, headers, sha256 }: Remote, part: Part): Promise<Transfer> {
    // With nothing to tell two versions apart, their halves could be joined. The last block may be short.
    const isKnown = part.version !== undefined && (sha256 === undefined || part.version === sha256);
    const kept = isKnown ? Math.max(0, part.checksums.length - 1) * BLOCK_BYTES : 0;
    let transfer = await Transfer.open(url, headers, kept);
    const hasChanged = part.checksums.length > 0 && part.version !== (sha256 ?? transfer.version);
    if (hasChanged && ++this.#changes > MAX_CHANGES * this.#sizes.length) {
      transfer.close();
      throw new MinnowError("integrity", `${shown(url)} keeps changing on the server; try again later`);
    }
    if (transfer.start !== 0 && (hasChanged || transfer.start !== kept)) {
      transfer.close();
      transfer = await Transfer.open(url, headers);
    }
    return transfer;
  }

  async #attempt(index: number, remote: Remote, part: Part): Promise<void> {
    if (this.#failure) return;
    const transfer = await this.#resume(remote, part);
    const screen = new this.#job.bindings.Screen();
    this.#open.add(transfer);
    try {
      if (this.#failure) return;
      part.rewind(transfer.start / BLOCK_BYTES, remote.sha256 ?? transfer.version);
      this.#sizes[index] = transfer.size || remote.size;
      const stored = this.#job.parts.reduce((sum, { checksums }) => sum + checksums.length * BLOCK_BYTES, 0);
      if (index === 0)
        this.#room ??= this.#job.makeRoom(this.#sizes.reduce((sum, size) => sum + size) - stored);
      await this.#room;
      this.#hear(index, transfer.start);
      // A file that is not a model that Minnow runs is refused by its header, before the rest is fetched.
      let [isScreening, end] = [transfer.start === 0, transfer.start];
      for await (const block of transfer.blocks((offset) => this.#hear(index, offset))) {
        if (remote.size > 0 && end + block.length > remote.size)
          throw new MinnowError(
            "integrity",
            `${shown(remote.url)} is longer than the ${remote.size} bytes that it should be`,
          );
        if (isScreening) isScreening = screen.feed(block);
        part.append(block, this.#job.bindings.checksum(block));
        end += block.length;
      }
      // A server may cap a range, and that looks like a clean end.
      if (transfer.start > 0 && end < transfer.size)
        throw brokeOff(remote.url, "the server sent only a part");
      this.#sizes[index] = end;
      this.#loaded[index] = end;
      this.#hear(index, end);
    } finally {
      screen.free();
      transfer.close();
      this.#open.delete(transfer);
    }
  }

  /** Returns only when nothing is writing any more. */
  async #fetchAll(): Promise<void> {
    const queue = this.#job.remotes.entries();
    const work = async () => {
      for (const [index, remote] of queue) {
        const part = this.#job.parts[index] as Part;
        await retrying(
          () => this.#attempt(index, remote, part),
          () => this.#loaded[index] ?? 0,
        ).catch((error: unknown) => {
          this.#failure ??= { error };
          for (const transfer of this.#open) transfer.close();
        });
      }
    };
    await Promise.all(Array.from({ length: SHARDS_AT_ONCE }, work));
    if (this.#failure) throw this.#failure.error;
  }

  async run(): Promise<void> {
    // If one shard changed, those that had finished may have too. Asking again costs a block of each.
    for (let before = -1; before < this.#changes; ) {
      before = this.#changes;
      await this.#fetchAll();
      if (this.#sizes.length === 1) return;
    }
  }
}

export async function download(job: Download): Promise<void> {
  // Later shards' sizes serve only the totals, so a server need not answer.
  const sizeOf = (remote: Remote, index: number) =>
    index === 0
      ? remote.size
      : probe(remote).then(
          ({ size }) => size,
          () => 0,
        );
  await new Fetcher(job, await Promise.all(job.remotes.map(sizeOf))).run();
}
