// Reads rows of a table that stays in the model's file, for crates/wasm/src/rows.rs.

import { messageOf } from "../rpc/errors.js";
import type { Keep, KeptRange } from "./delivery/shard.js";
import type { GpuWaker } from "./gpu.js";

class TableRows {
  readonly #table: Promise<KeptRange>;
  readonly #rowBytes: number;
  readonly #waker: GpuWaker;
  /** The latest read. Its outcome is the bytes, or why there are none. */
  #read: { outcome?: Uint8Array | string } = {};

  constructor(table: Promise<KeptRange>, rowBytes: number, waker: GpuWaker) {
    this.#table = table;
    this.#rowBytes = rowBytes;
    this.#waker = waker;
    // Each read reports a failure.
    table.catch(() => undefined);
  }

  /** `rows` is a view of wasm memory, which is valid only during the call. */
  start(rows: Uint32Array): void {
    this.#read = {};
    const read = this.#read;
    void this.#readRows([...rows])
      .catch(messageOf)
      .then((outcome) => {
        read.outcome = outcome;
        this.#waker.wake();
      });
  }

  async #readRows(rows: number[]): Promise<Uint8Array> {
    const table = await this.#table;
    const size = this.#rowBytes;
    const bytes = new Uint8Array(rows.length * size);
    await Promise.all(
      rows.map((row, at) => table.read(bytes.subarray(at * size, (at + 1) * size), row * size)),
    );
    return bytes;
  }

  /** Returns `undefined` until the read has ended. */
  take(): Uint8Array | undefined {
    const { outcome } = this.#read;
    if (typeof outcome === "string") throw outcome;
    return outcome;
  }

  close(): void {
    this.#table.then((table) => table.close()).catch(() => undefined);
  }
}

/** What the loader opens a table with. Its warm-up waits for the first read, so that happens under the model's lock. */
export function tablesIn(keep: Keep, waker: GpuWaker) {
  return {
    open: (shard: number, offset: number, rowBytes: number, rows: number) =>
      new TableRows(keep(shard, offset, offset + rows * rowBytes), rowBytes, waker),
  };
}
