// The error type that the page, the worker and the runtime share.

/** The kind of a failure. docs/api.md says what causes each. */
export type ErrorCode =
  | "network"
  | "http"
  | "not-gguf"
  | "corrupt-model"
  | "unsupported-model"
  | "integrity"
  | "signature"
  | "quota"
  | "out-of-memory"
  | "backend-unavailable"
  | "device-lost"
  | "context-overflow"
  | "template"
  | "schema"
  | "invalid-argument"
  | "busy"
  | "disposed"
  | "internal";

/**
 * The type of every failure except an abort, which rejects with its signal's reason. Branch on `code`; the
 * message gives the cause and a remedy.
 */
export class MinnowError extends Error {
  override readonly name = "MinnowError";
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: { cause?: unknown }) {
    super(message, options);
    this.code = code;
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Strips the query and any credentials from a URL, for an error or a log. Either may be a secret. */
export function withoutQuery(url: string): string {
  return url.replace(/[?#].*/s, "").replace(/^([^/]*\/\/)[^/]*@/, "$1");
}
