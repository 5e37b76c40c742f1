// One HTTP range request, read in fixed-size blocks, and retries with exponential backoff.

import { MinnowError, messageOf, withoutQuery } from "../../rpc/errors.js";
import { BLOCK_BYTES } from "../../storage/layout.js";
import { referrerPolicyFor, withHubToken } from "./hub.js";

const IDLE_TIMEOUT_MS = 30_000;
const FIRST_BACKOFF_MS = 250;
const MAX_BACKOFF_MS = 30_000;
/** Consecutive failures with no progress. Their delays add up to about eight seconds. */
const MAX_FAILURES = 6;
const MAX_TEXT_BLOCKS = 32;

export type Headers = [string, string][];
export type Block = Uint8Array<ArrayBuffer>;

/** A transient failure. */
class RetryableError extends MinnowError {
  /** The server's Retry-After. */
  retryAfterMs = 0;
  /** How many failures it counts as. */
  weight = 1;
}

export function displayUrl(url: string): string {
  return withoutQuery(url).slice(0, 300);
}

export function networkError(url: string, detail: string): RetryableError {
  return new RetryableError(
    "network",
    `cannot download ${displayUrl(url)} (${detail}); check the connection, and that the server allows this origin`,
  );
}

/**
 * Retries `attempt` after transient failures. `reached` measures its progress, and any new progress resets
 * the count of failures.
 */
export async function withRetries<T>(attempt: () => Promise<T>, reached = () => 0): Promise<T> {
  let failures = 0;
  let furthest = reached();
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (!(error instanceof RetryableError)) throw error;
      failures = (reached() > furthest ? 0 : failures) + error.weight;
      furthest = Math.max(furthest, reached());
      if (failures >= MAX_FAILURES || error.retryAfterMs > MAX_BACKOFF_MS) throw error;
      // Jitter, so that many pages do not retry at once.
      const backOff = FIRST_BACKOFF_MS * 2 ** (failures - 1) * (0.75 + Math.random() / 2);
      await new Promise((resolve) => setTimeout(resolve, Math.max(error.retryAfterMs, backOff)));
    }
  }
}

function httpError(url: string, { status, headers }: Response): MinnowError {
  const summary = `${displayUrl(url)} answered ${status}`;
  if (status === 401 || status === 403)
    return new MinnowError("http", `${summary}; check the name, and pass any token in headers`);
  if (![408, 425, 429].includes(status) && status < 500)
    return new MinnowError("http", `${summary}; check the address`);
  const after = headers.get("retry-after") ?? "";
  const retryAfterMs = (/^\d+$/.test(after) ? 1000 * Number(after) : Date.parse(after) - Date.now()) || 0;
  return Object.assign(new RetryableError("http", `${summary}; try again later`), { retryAfterMs });
}

/** Reuses one buffer where the browser can. New ones pile up faster than they are collected. */
function chunkReader(body: ReadableStream<Block>): () => Promise<ReadableStreamReadResult<Block>> {
  let reader: ReadableStreamBYOBReader;
  try {
    reader = body.getReader({ mode: "byob" });
  } catch {
    const plain = body.getReader();
    return () => plain.read();
  }
  let buffer = new ArrayBuffer(BLOCK_BYTES);
  return async () => {
    const next = await reader.read(new Uint8Array(buffer));
    buffer = next.value?.buffer ?? buffer;
    return next;
  };
}

export class Transfer {
  /** Where the body starts in the file. A server may ignore a range. */
  start = 0;
  /**
   * The whole file's size, or 0 if unknown. It is only a hint, since a compressed body has another length.
   */
  size = 0;
  /** The ETag, or else the Last-Modified date, if the server exposes either. */
  version: string | undefined;
  readonly #url: string;
  readonly #controller = new AbortController();
  /** Kept whole, since Node ends an unread body when its response is garbage collected. */
  #response: Response | undefined;

  private constructor(url: string) {
    this.#url = url;
  }

  /** Asks for the file from `start` on, or only for its headers. */
  static async open(url: string, headers: Headers, start: number | "headers" = 0): Promise<Transfer> {
    const transfer = new Transfer(url);
    const response = await transfer.#fetch(withHubToken(url, headers), start);
    // The file has shrunk.
    if (response.status === 416 && start !== 0) return Transfer.open(url, headers);
    if (!response.ok) throw httpError(url, response);
    const header = (name: string) => response.headers.get(name) ?? undefined;
    // Across origins, Content-Range is hidden unless the server exposes it.
    const [, first = start, whole] = /^bytes (\d+)-\d+\/(\d+)?/.exec(header("content-range") ?? "") ?? [];
    const length = Number(header("content-length")) || 0;
    transfer.start = response.status === 206 ? Number(first) || 0 : 0;
    transfer.size = Number(whole) || (length && transfer.start + length);
    // Compression makes an ETag weak, and a range is never compressed, so the `W/` prefix is ignored.
    transfer.version = header("etag")?.replace(/^W\//, "") ?? header("last-modified");
    transfer.#response = response;
    return transfer;
  }

  async #fetch(headers: Headers, start: number | "headers"): Promise<Response> {
    const range: Headers = start === 0 || start === "headers" ? [] : [["range", `bytes=${start}-`]];
    const send = (own: Headers, redirect: RequestRedirect) => {
      const method = start === "headers" ? "HEAD" : "GET";
      const signal = this.#controller.signal;
      // The browser's own cache would hold a second copy, and could bring back a damaged one.
      return this.#withTimeout(
        fetch(this.#url, {
          method,
          headers: [...own, ...range],
          cache: "no-store",
          redirect,
          referrerPolicy: referrerPolicyFor(this.#url),
          signal,
        }),
      );
    };
    // On a redirect to another origin, a browser strips only Authorization. So a request with other headers
    // does not follow redirects, and if it meets one, it is sent again without them.
    const redirectSafe = headers.filter(([name]) => name === "authorization");
    if (redirectSafe.length === headers.length) return send(headers, "follow");
    const response = await send(headers, "manual");
    // Node shows a redirect's status, and a browser hides it.
    const isRedirect = response.type === "opaqueredirect" || Math.floor(response.status / 100) === 3;
    return isRedirect ? send(redirectSafe, "follow") : response;
  }

  async #withTimeout<T>(step: Promise<T>): Promise<T> {
    const timer = setTimeout(() => this.close(), IDLE_TIMEOUT_MS);
    try {
      return await step;
    } catch (cause) {
      if (!this.#controller.signal.aborted)
        throw networkError(this.#url, messageOf(cause).replaceAll(this.#url, displayUrl(this.#url)));
      throw Object.assign(networkError(this.#url, `nothing came for ${IDLE_TIMEOUT_MS / 1000} seconds`), {
        weight: MAX_FAILURES / 2,
      });
    } finally {
      clearTimeout(timer);
    }
  }

  close(): void {
    this.#controller.abort();
  }

  /**
   * Yields full blocks, and then the remainder. Each is valid only until the next. `onProgress` gets each new
   * offset.
   */
  async *blocks(onProgress?: (offset: number) => void): AsyncGenerator<Block> {
    const body = this.#response?.body;
    const read = body && chunkReader(body);
    const block = new Uint8Array(BLOCK_BYTES);
    let offset = this.start;
    let filled = 0;
    try {
      while (read) {
        const { done, value } = await this.#withTimeout(read());
        if (done) break;
        offset += value.length;
        onProgress?.(offset);
        for (let rest = value; rest.length > 0; ) {
          const taken = rest.subarray(0, BLOCK_BYTES - filled);
          block.set(taken, filled);
          filled = (filled + taken.length) % BLOCK_BYTES;
          rest = rest.subarray(taken.length);
          if (filled === 0) yield block;
        }
      }
      if (filled > 0) yield block.subarray(0, filled);
    } finally {
      this.close();
    }
  }
}

export function fetchText(url: string, headers: Headers): Promise<string> {
  return withRetries(async () => {
    const blocks = [];
    for await (const block of (await Transfer.open(url, headers)).blocks()) {
      if (blocks.push(block.slice()) > MAX_TEXT_BLOCKS)
        throw new MinnowError(
          "http",
          `${displayUrl(url)} is far too long for a list of files; check the address`,
        );
    }
    return new Blob(blocks).text();
  });
}
