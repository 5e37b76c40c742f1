// One request for some of a file, and the rule for trying again.

import { BLOCK_BYTES } from "../../entries.js";
import { MinnowError, messageOf, withoutQuery } from "../../errors.js";
import { referrerPolicyFor, withHubToken } from "./hub.js";

const PATIENCE_MS = 30_000;
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 30_000;
/** Failures in a row that bring nothing new. Their pauses add up to about eight seconds. */
const MAX_FAILURES = 6;
const MAX_TEXT_BLOCKS = 32;

export type Headers = [string, string][];
export type Block = Uint8Array<ArrayBuffer>;

/** A failure that may pass. */
class Setback extends MinnowError {
  /** How long the server asked to be left alone. */
  pauseMs = 0;
  /** How many failures it counts as. */
  weight = 1;
}

export function shown(url: string): string {
  return withoutQuery(url).slice(0, 300);
}

export function brokeOff(url: string, detail: string): Setback {
  return new Setback(
    "network",
    `cannot download ${shown(url)} (${detail}); check the connection, and that the server allows this origin`,
  );
}

/** `reached` says how far the work has ever come. Getting further makes up for the failures so far. */
export async function retrying<T>(attempt: () => Promise<T>, reached = () => 0): Promise<T> {
  for (let [failures, furthest] = [0, reached()]; ; ) {
    try {
      return await attempt();
    } catch (error) {
      if (!(error instanceof Setback)) throw error;
      failures = (reached() > furthest ? 0 : failures) + error.weight;
      furthest = Math.max(furthest, reached());
      if (failures >= MAX_FAILURES || error.pauseMs > LONGEST_PAUSE_MS) throw error;
      // At random, so that many pages do not come back at once.
      const backOff = FIRST_PAUSE_MS * 2 ** (failures - 1) * (0.75 + Math.random() / 2);
      await new Promise((resolve) => setTimeout(resolve, Math.max(error.pauseMs, backOff)));
    }
  }
}

function refusal(url: string, { status, headers }: Response): MinnowError {
  const said = `${shown(url)} answered ${status}`;
  if (status === 401 || status === 403)
    return new MinnowError("http", `${said}; check the name, and pass any token in headers`);
  if (![408, 425, 429].includes(status) && status < 500)
    return new MinnowError("http", `${said}; check the address`);
  const after = headers.get("retry-after") ?? "";
  const pauseMs = (/^\d+$/.test(after) ? 1000 * Number(after) : Date.parse(after) - Date.now()) || 0;
  return Object.assign(new Setback("http", `${said}; try again later`), { pauseMs });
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
  /** Of the whole file, or 0. It is only a hint, since a compressed body has another length. */
  size = 0;
  /** What changes when the file does, if the server shows any such thing. */
  version: string | undefined;
  readonly #url: string;
  readonly #controller = new AbortController();
  #body: Response["body"] = null;

  private constructor(url: string) {
    this.#url = url;
  }

  /** Asks for the file from `start` on, or only for its headers. */
  static async open(url: string, headers: Headers, start: number | "headers" = 0): Promise<Transfer> {
    const transfer = new Transfer(url);
    const response = await transfer.#fetch(withHubToken(url, headers), start);
    // The file has shrunk.
    if (response.status === 416 && start !== 0) return Transfer.open(url, headers);
    if (!response.ok) throw refusal(url, response);
    const header = (name: string) => response.headers.get(name) ?? undefined;
    // Another origin's range is hidden unless its server shows it.
    const [, first = start, whole] = /^bytes (\d+)-\d+\/(\d+)?/.exec(header("content-range") ?? "") ?? [];
    const length = Number(header("content-length")) || 0;
    transfer.start = response.status === 206 ? Number(first) || 0 : 0;
    transfer.size = Number(whole) || (length && transfer.start + length);
    // Compression weakens a tag, and a range is never compressed.
    transfer.version = header("etag")?.replace(/^W\//, "") ?? header("last-modified");
    transfer.#body = response.body;
    return transfer;
  }

  async #fetch(headers: Headers, start: number | "headers"): Promise<Response> {
    const range: Headers = start === 0 || start === "headers" ? [] : [["range", `bytes=${start}-`]];
    const send = (own: Headers, redirect: RequestRedirect) => {
      const [method, signal] = [start === "headers" ? "HEAD" : "GET", this.#controller.signal];
      // The browser's own cache would hold a second copy, and could bring back a damaged one.
      return this.#patiently(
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
    // A browser takes only this header off a request that is redirected to another origin.
    const guarded = headers.filter(([name]) => name === "authorization");
    if (guarded.length === headers.length) return send(headers, "follow");
    const response = await send(headers, "manual");
    // Node shows a redirect's status, and a browser hides it.
    const isRedirect = response.type === "opaqueredirect" || Math.floor(response.status / 100) === 3;
    return isRedirect ? send(guarded, "follow") : response;
  }

  async #patiently<T>(step: Promise<T>): Promise<T> {
    const timer = setTimeout(() => this.close(), PATIENCE_MS);
    try {
      return await step;
    } catch (cause) {
      if (!this.#controller.signal.aborted)
        throw brokeOff(this.#url, messageOf(cause).replaceAll(this.#url, shown(this.#url)));
      throw Object.assign(brokeOff(this.#url, `nothing came for ${PATIENCE_MS / 1000} seconds`), {
        weight: MAX_FAILURES / 2,
      });
    } finally {
      clearTimeout(timer);
    }
  }

  close(): void {
    this.#controller.abort();
  }

  /** Whole blocks, and then what is left. Each is valid until the next is asked for. `hear` gets each new offset. */
  async *blocks(hear?: (offset: number) => void): AsyncGenerator<Block> {
    const [read, block] = [this.#body && chunkReader(this.#body), new Uint8Array(BLOCK_BYTES)];
    let [offset, filled] = [this.start, 0];
    try {
      while (read) {
        const { done, value } = await this.#patiently(read());
        if (done) break;
        offset += value.length;
        hear?.(offset);
        for (let rest = value; rest.length > 0; ) {
          const taken = rest.subarray(0, BLOCK_BYTES - filled);
          block.set(taken, filled);
          [filled, rest] = [(filled + taken.length) % BLOCK_BYTES, rest.subarray(taken.length)];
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
  return retrying(async () => {
    const blocks = [];
    for await (const block of (await Transfer.open(url, headers)).blocks()) {
      if (blocks.push(block.slice()) > MAX_TEXT_BLOCKS)
        throw new MinnowError("http", `${shown(url)} is far too long for a list of files; check the address`);
    }
    return new Blob(blocks).text();
  });
}
