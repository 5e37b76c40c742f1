// Prepares the app's arguments for the worker.
//
// Options cross as JSON, and the runtime (crates/runtime) validates them. This module checks only what JSON
// cannot carry, such as signals, blobs and headers, and the options that only JavaScript reads.

import { isNode, node } from "../node/builtins.js";
import { MinnowError, messageOf, withoutQuery } from "./errors.js";
import type { PinnedFile, ReleaseLabel, SourceFiles } from "./protocol.js";

export function invalidArgument(message: string): MinnowError {
  return new MinnowError("invalid-argument", message);
}

/** The error for an option that does not exist, in the runtime's words. */
export function unknownOption(name: string, choices: readonly string[]): MinnowError {
  return invalidArgument(`unknown option "${name}"; the choices are ${choices.join(", ")}`);
}

/** For options that only JavaScript reads, and that the runtime therefore cannot check. */
export function ensureKnownOptions(options: object, choices: readonly string[]): void {
  const unknown = Object.keys(options).find((name) => !choices.includes(name));
  if (unknown) throw unknownOption(unknown, choices);
}

const LONE_SURROGATE = /\p{Surrogate}/gu;

/**
 * A `JSON.stringify` replacer that keeps invalid values visible to the runtime's checks. Plain JSON would
 * drop a function, and turn NaN into null.
 */
function losslessReplacer(_key: string, value: unknown): unknown {
  if (typeof value === "string") return value.replace(LONE_SURROGATE, "\ufffd");
  if (typeof value === "number") return Number.isFinite(value) ? value : String(value);
  if (typeof value === "bigint") return Number(value);
  if (typeof value === "function" || typeof value === "symbol") return { [typeof value]: true };
  if (value instanceof Map) return Object.fromEntries(value);
  return ArrayBuffer.isView(value) ? Array.from(value as unknown as ArrayLike<number>) : value;
}

export function toJson(value: unknown): string {
  try {
    return JSON.stringify(value ?? null, losslessReplacer);
  } catch (cause) {
    throw invalidArgument(`an argument is not plain data: ${messageOf(cause)}`);
  }
}

/** Separates the signal from the other options. */
export function splitOptions<T extends { signal?: AbortSignal }>(
  options: T | undefined,
): [AbortSignal | undefined, Partial<Omit<T, "signal">>] {
  if (options === undefined || options === null) return [undefined, {}];
  if (typeof options !== "object" || Array.isArray(options))
    throw invalidArgument("the options must be an object");
  const { signal, ...rest } = options;
  // Not `instanceof`, since the signal may come from another frame.
  if (signal != null && typeof signal.addEventListener !== "function")
    throw invalidArgument("signal must be an AbortSignal");
  return [signal ?? undefined, rest];
}

export function toHeaders(headers: HeadersInit | undefined): [string, string][] {
  try {
    return [...new Headers(headers ?? {})];
  } catch {
    // The browser's message may quote a token.
    throw invalidArgument(
      "headers are not valid: a name or a value has a character that HTTP does not allow",
    );
  }
}

function isBlob(value: unknown): value is Blob {
  return /^\[object (Blob|File)]$/.test(Object.prototype.toString.call(value));
}

/** Makes a source an absolute URL. This happens in the page, because the worker has another base URL. */
export function toUrl(source: unknown): string {
  if (!(source instanceof URL || (typeof source === "string" && source.trim() !== ""))) {
    throw invalidArgument("the source must be a URL, an hf: name, a Blob, or a list of URLs or of Blobs");
  }
  // One letter before a colon is a Windows drive.
  if (isNode() && typeof source === "string" && !/^[a-z][a-z\d+.-]+:/i.test(source))
    return node().getBuiltinModule("node:url").pathToFileURL(source).href;
  let url: URL;
  try {
    url = new URL(source, globalThis.document?.baseURI ?? globalThis.location?.href);
  } catch {
    throw invalidArgument(`"${withoutQuery(`${source}`)}" is not a valid URL`);
  }
  if (url.protocol === "hf:")
    throw invalidArgument("an hf: name stands for all of a model's shards; pass it alone");
  // `fetch` would refuse it too, with the whole URL in its message.
  if (url.username || url.password)
    throw invalidArgument("a URL cannot have a user name or password; pass them in headers");
  url.hash = "";
  return url.href;
}

/** A source whose files have known digests, from a signed manifest. Only minnow-llm/updates creates one. */
export class PinnedSource {
  readonly files: SourceFiles;

  constructor(pinned: PinnedFile[], release?: ReleaseLabel) {
    this.files = { kind: "pinned", pinned, release };
  }
}

export function toFiles(source: unknown): SourceFiles {
  if (source instanceof PinnedSource) return source.files;
  if (typeof source === "string" && source.startsWith("hf:")) return { kind: "hub", name: source };
  if (isBlob(source)) return { kind: "blobs", blobs: [source] };
  const isList = Array.isArray(source) || (typeof FileList !== "undefined" && source instanceof FileList);
  if (!isList) return { kind: "url", url: toUrl(source) };
  const shards: unknown[] = Array.from(source);
  if (shards.length === 0) throw invalidArgument("the list of shards is empty");
  if (shards.length === 1) return toFiles(shards[0]);
  return shards.every(isBlob) ? { kind: "blobs", blobs: shards } : { kind: "urls", urls: shards.map(toUrl) };
}
