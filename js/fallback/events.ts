// Posts a request, and parses the server-sent events (SSE) of its response.

import { MinnowError, messageOf, withoutQuery } from "../rpc/errors.js";

export interface Post {
  url: string;
  headers: [string, string][];
  body: string;
  /** The longest wait for the next bytes. */
  timeoutMs: number;
  signal: AbortSignal | undefined;
}

const MAX_DETAIL_LENGTH = 300;
/** Far above any real event. It bounds what a broken server can make the page hold. */
const MAX_EVENT_LENGTH = 1 << 24;

/** Builds an error from a server's error body. Servers differ in where they put the message and the code. */
export function serverError(summary: string, body: unknown): MinnowError {
  const { error = body } = (body ?? {}) as { error?: unknown };
  const { message = error, type, code } = (error ?? {}) as Record<string, unknown>;
  const detail = typeof message === "string" ? message.slice(0, MAX_DETAIL_LENGTH) : "";
  const isOverflow = /context.(size|length)/i.test(`${type} ${code} ${detail}`);
  return new MinnowError(
    isOverflow ? "context-overflow" : "http",
    detail ? `${summary}: ${detail}` : summary,
  );
}

/** Yields each event's data. */
export async function* postForEvents({
  url,
  headers,
  body,
  timeoutMs,
  signal,
}: Post): AsyncGenerator<string> {
  const controller = new AbortController();
  const displayUrl = withoutQuery(url);
  const abort = () => controller.abort();
  async function withTimeout<T>(step: Promise<T>): Promise<T> {
    const timer = setTimeout(abort, timeoutMs);
    try {
      return await step;
    } catch (cause) {
      signal?.throwIfAborted();
      const detail = controller.signal.aborted ? `nothing came for ${timeoutMs} ms` : messageOf(cause);
      throw new MinnowError(
        "network",
        `no answer from ${displayUrl} (${detail}); check that it allows this origin`,
      );
    } finally {
      clearTimeout(timer);
    }
  }

  signal?.throwIfAborted();
  signal?.addEventListener("abort", abort);
  try {
    // A redirect would take the prompt to a server that the app did not name.
    const init = { method: "POST", headers, body, redirect: "error", signal: controller.signal } as const;
    const response = await withTimeout(fetch(url, init));
    if (!response.ok)
      throw serverError(
        `${displayUrl} answered ${response.status}`,
        await withTimeout(response.json().catch(() => null)),
      );
    if (!response.body || !response.headers.get("content-type")?.includes("text/event-stream"))
      throw new MinnowError(
        "http",
        `${displayUrl} did not answer with a stream of events; check the address`,
      );
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    let data = "";
    for (let next = await withTimeout(reader.read()); !next.done; next = await withTimeout(reader.read())) {
      // A carriage return at the very end may be the first half of a CRLF.
      const lines = (rest + next.value).split(/\r\n|\r(?!$)|\n/);
      rest = lines.pop() ?? "";
      for (const line of lines) {
        if (line.startsWith("data:")) data += `${line.slice(5)}\n`;
        if (line !== "") continue;
        signal?.throwIfAborted();
        if (data.trim() !== "") yield data.trim();
        data = "";
      }
      if (rest.length + data.length > MAX_EVENT_LENGTH)
        throw new MinnowError("http", `${displayUrl} sent an endless event`);
    }
  } finally {
    signal?.removeEventListener("abort", abort);
    abort();
  }
}
