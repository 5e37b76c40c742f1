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

/** Every failure but an abort. Branch on `code`; the message names the cause and the way out. */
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

/** A query or a password may be a secret, so an address loses both before it goes into an error or a log. */
export function withoutQuery(url: string): string {
  return url.replace(/[?#].*/s, "").replace(/^([^/]*\/\/)[^/]*@/, "$1");
}
