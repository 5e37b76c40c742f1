// Fetches a model's files, and gives up on a server that stalls.

import { MinnowError, messageOf } from "../errors.js";
import type { Bindings } from "./module.js";
import type { Shard, Sink } from "./shard.js";

const PATIENCE_MS = 30_000;
const CHUNK_BYTES = 2 << 20;

type Headers = [string, string][];
type Chunk = Uint8Array<ArrayBuffer>;

/** A query may hold a secret, and errors get logged. */
function shown(url: string): string {
  return url.replace(/\?.*/s, "").slice(0, 300);
}

/** Reuses one buffer where the browser can. New ones pile up faster than they are collected. */
function chunkReader(body: ReadableStream<Chunk>): () => Promise<ReadableStreamReadResult<Chunk>> {
  let reader: ReadableStreamBYOBReader;
  try {
    reader = body.getReader({ mode: "byob" });
  } catch {
    const plain = body.getReader();
    return () => plain.read();
  }
  let buffer = new ArrayBuffer(CHUNK_BYTES);
  return async () => {
    const next = await reader.read(new Uint8Array(buffer));
    buffer = next.value?.buffer ?? buffer;
    return next;
  };
}

class Transfer {
  readonly #url: string;
  readonly #controller = new AbortController();

  constructor(url: string) {
    this.#url = url;
  }

  async #patiently<T>(step: Promise<T>): Promise<T> {
    const timer = setTimeout(() => this.#controller.abort(), PATIENCE_MS);
    try {
      return await step;
    } catch (cause) {
      const detail = this.#controller.signal.aborted
        ? `nothing came for ${PATIENCE_MS / 1000} seconds`
        : messageOf(cause);
      throw new MinnowError(
        "network",
        `cannot download ${shown(this.#url)} (${detail}); check the connection, and that the server allows this origin`,
      );
    } finally {
      clearTimeout(timer);
    }
  }

  async open(headers: Headers, method = "GET"): Promise<Response> {
    // The browser's own cache would hold a second copy, and could bring back a damaged one.
    const response = await this.#patiently(
      fetch(this.#url, { method, headers, cache: "no-store", signal: this.#controller.signal }),
    );
    if (response.ok) return response;
    const advice =
      response.status === 401 || response.status === 403
        ? "check the name, and pass any token in headers"
        : "check the address";
    throw new MinnowError(
      "http",
      `${shown(this.#url)} answered ${response.status}; ${response.status >= 429 ? "try again later" : advice}`,
    );
  }

  /** A chunk is valid only until the next one is asked for. */
  async *chunks({ body }: Response): AsyncGenerator<Chunk> {
    const read = body && chunkReader(body);
    try {
      while (read) {
        const next = await this.#patiently(read());
        if (next.done) return;
        yield next.value;
      }
    } finally {
      this.#controller.abort();
    }
  }
}

function sizeOf(response: Response): number {
  return Number(response.headers.get("content-length")) || 0;
}

export async function fetchText(url: string, headers: Headers): Promise<string> {
  const transfer = new Transfer(url);
  const chunks = [];
  for await (const chunk of transfer.chunks(await transfer.open(headers))) chunks.push(chunk.slice());
  return new Blob(chunks).text();
}

export interface Download {
  urls: string[];
  headers: Headers;
  bindings: Bindings;
  createSink(index: number): Sink | Promise<Sink>;
  report(loaded: number, total: number): void;
}

/** A file that is not a model that Minnow runs is refused by its header, before the rest is fetched. */
export async function download({ urls, headers, bindings, createSink, report }: Download): Promise<Shard[]> {
  // Later shards' sizes serve only the progress total, so a server need not answer.
  const askSize = (url: string) => new Transfer(url).open(headers, "HEAD").then(sizeOf, () => 0);
  const sizes = [0, ...(await Promise.all(urls.slice(1).map(askSize)))];
  const shards: Shard[] = [];
  let loaded = 0;
  const progress = () =>
    report(
      loaded,
      Math.max(
        loaded,
        sizes.reduce((sum, size) => sum + size),
      ),
    );
  for (const [index, url] of urls.entries()) {
    const transfer = new Transfer(url);
    const response = await transfer.open(headers);
    sizes[index] = sizeOf(response);
    const sink = await createSink(index);
    const screen = new bindings.Screen();
    let isScreening = true;
    progress();
    for await (const chunk of transfer.chunks(response)) {
      if (isScreening) isScreening = screen.feed(chunk);
      sink.write(chunk);
      loaded += chunk.length;
      progress();
    }
    screen.free();
    const shard = sink.finish();
    shards.push(shard);
    sizes[index] = shard.size;
    progress();
  }
  return shards;
}
