// A worker that decodes, resamples and cuts one recording or live stream, with crates/wasm-audio.
//
// That work has state, so it is kept out of the model's worker, which may be in another tab and may be
// replaced. It also goes on while the model computes, and its memory is freed when it ends.

import { isNode } from "../node/builtins.js";
import { Connection } from "../rpc/connection.js";
import { MinnowError } from "../rpc/errors.js";
import type { AudioCall } from "../rpc/protocol.js";

const COPY_BYTES = 4 << 20;

/** A worker in Node cannot read a Blob synchronously, so it shares one copy of the bytes. */
async function toSharedBytes(file: Blob, signal: AbortSignal): Promise<Uint8Array> {
  const bytes = new Uint8Array(new SharedArrayBuffer(file.size));
  for (let at = 0; at < file.size && !signal.aborted; at += COPY_BYTES)
    bytes.set(new Uint8Array(await file.slice(at, at + COPY_BYTES).arrayBuffer()), at);
  return bytes;
}

/** A connection words its failures for a model's worker. */
function explain(error: unknown, { name }: AudioCall): unknown {
  if (!(error instanceof MinnowError)) return error;
  if (error.code === "backend-unavailable") {
    const message = `all audio but samples at 16 kHz needs a worker of its own (${error.message})`;
    return new MinnowError(error.code, message);
  }
  // The decoder panics on some damaged files, and a read throws if the file has been changed or deleted.
  const hasCrashed = error.code === "internal" || error.code === "out-of-memory";
  if (!hasCrashed || !(name === "open_file" || name === "decode")) return error;
  const message = "cannot decode the audio: the file is damaged, or can no longer be read";
  return new MinnowError("invalid-argument", message, { cause: error });
}

/** The worker starts at the first call. Each method is an export of the module, and samples are mono. */
export class AudioWorker {
  readonly signal: AbortSignal;
  readonly #assetsUrl: string | undefined;
  #connection: Connection | undefined;

  constructor(assetsUrl: string | undefined, signal: AbortSignal) {
    this.#assetsUrl = assetsUrl;
    this.signal = signal;
  }

  async #call(call: AudioCall): Promise<Float32Array> {
    const { signal } = this;
    signal.throwIfAborted();
    try {
      this.#connection ??= new Connection(this.#assetsUrl);
      return new Float32Array((await this.#connection.call("audio", call, { signal })).buffer);
    } catch (error) {
      signal.throwIfAborted();
      throw explain(error, call);
    }
  }

  /** Ends the worker. A later call starts another. */
  close(): void {
    this.#connection?.close(new MinnowError("disposed", "the audio has ended"));
    this.#connection = undefined;
  }

  /** It must be the worker's first call. Resolves to the file's length in seconds, if the file states it. */
  async openFile(blob: Blob): Promise<number | undefined> {
    const file = isNode() ? await toSharedBytes(blob, this.signal) : blob;
    const [seconds] = await this.#call({ name: "open_file", args: [blob.size], file });
    return seconds;
  }

  /** The file's next few seconds at 16 kHz, or nothing at its end. */
  decode(): Promise<Float32Array> {
    return this.#call({ name: "decode", args: [] });
  }

  /** For a file that has ended: rejects if it was cut short or damaged. */
  async ensureWhole(): Promise<void> {
    await this.#call({ name: "ensure_whole", args: [] });
  }

  resample(samples: Float32Array, sampleRate: number, isLast: boolean): Promise<Float32Array> {
    return this.#call({ name: "resample", args: [sampleRate, Number(isLast)], samples });
  }

  /** Takes live samples at 16 kHz, and resolves to the utterances that have ended. */
  async cut(samples: Float32Array, pauseSeconds: number, isLast: boolean): Promise<Float32Array[]> {
    const packed = await this.#call({ name: "cut", args: [pauseSeconds, Number(isLast)], samples });
    const utterances = [];
    for (let at = 0; at < packed.length; ) {
      const end = at + 1 + (packed[at] ?? 0);
      utterances.push(packed.subarray(at + 1, end));
      at = end;
    }
    return utterances;
  }

  /** The utterance that has not ended, which is empty if nobody is speaking. */
  currentUtterance(): Promise<Float32Array> {
    return this.#call({ name: "current_utterance", args: [] });
  }
}
