// The app's rules for when a request may leave the device, and the checks on those options.

import type { LoadOptions } from "../client/types.js";
import { invalidArgument, toHeaders, toUrl, unknownOption } from "../rpc/arguments.js";
import { type ErrorCode, MinnowError } from "../rpc/errors.js";
import type { Server } from "./server.js";

export type FallbackCause = "does-not-fit" | "prompt-too-long" | "too-slow" | "failed";

/** When to use the server. Each rule is off unless it is set. */
export interface FallbackPolicy {
  /** The model needs more memory or storage than there is. Then it is not downloaded. */
  doesNotFit?: boolean;
  /** The prompt overflows the context, or has more tokens than this. */
  promptTooLong?: boolean | number;
  tooSlow?: {
    /** The device has produced no output after this long. */
    firstTokenMs?: number;
    /** The device's last reply was slower than this. It gets another try after a minute. */
    tokensPerSecond?: number;
  };
  /** The load or a request failed, and not through the caller's mistake. */
  failed?: boolean;
}

export interface FallbackServer {
  /** The API's base URL, which usually ends in `/v1`. */
  url: string | URL;
  /** The server's name for its model. */
  model: string;
  headers?: LoadOptions["headers"];
  /** The longest wait for the server's next bytes, in milliseconds. Default: 60,000. */
  timeoutMs?: number;
}

type Validator = [expected: string, isValid: (value: unknown) => boolean];

/** The longest delay that `setTimeout` takes. */
const MAX_NUMBER = 2 ** 31 - 1;
const FLAG: Validator = ["true or false", (value) => typeof value === "boolean"];
const NUMBER: Validator = [
  `a number above 0, up to ${MAX_NUMBER}`,
  (value) => typeof value === "number" && value > 0 && value <= MAX_NUMBER,
];
const ANY: Validator = ["", () => true];

function checkFields(name: string, object: unknown, validators: Record<string, Validator>): void {
  if (typeof object !== "object" || object === null) throw invalidArgument(`${name} must be an object`);
  for (const [field, value] of Object.entries(object)) {
    if (!Object.hasOwn(validators, field)) throw unknownOption(`${name}.${field}`, Object.keys(validators));
    const [expected, isValid] = validators[field] as Validator;
    if (value != null && !isValid(value)) throw invalidArgument(`${name}.${field} must be ${expected}`);
  }
}

export function toPolicy(when: FallbackPolicy): FallbackPolicy {
  const promptTooLong: Validator = ["true, false or a number", (value) => FLAG[1](value) || NUMBER[1](value)];
  checkFields("when", when, { doesNotFit: FLAG, promptTooLong, tooSlow: ANY, failed: FLAG });
  checkFields("when.tooSlow", when.tooSlow ?? {}, { firstTokenMs: NUMBER, tokensPerSecond: NUMBER });
  return { ...when, tooSlow: { ...when.tooSlow } };
}

export function toServer(server: FallbackServer): Server {
  checkFields("server", server, { url: ANY, model: ANY, headers: ANY, timeoutMs: NUMBER });
  const { url, model, headers, timeoutMs } = server;
  if (!url || typeof model !== "string") throw invalidArgument("server must have a url and a model");
  const own = toHeaders(headers).filter(([name]) => name !== "content-type");
  return {
    url: toUrl(url),
    model,
    headers: [...own, ["content-type", "application/json"]],
    timeoutMs: timeoutMs ?? 60_000,
  };
}

/** The app's own mistakes. Falling back would only hide them. */
const CALLER_ERRORS: ErrorCode[] = ["invalid-argument", "schema", "template", "disposed"];

/** The rule that lets the server take over after this error, if one does. */
export function causeOf(error: unknown, when: FallbackPolicy): FallbackCause | undefined {
  if (!(error instanceof MinnowError) || CALLER_ERRORS.includes(error.code)) return undefined;
  if (error.code === "context-overflow") return when.promptTooLong ? "prompt-too-long" : undefined;
  if (when.doesNotFit && (error.code === "out-of-memory" || error.code === "quota")) return "does-not-fit";
  return when.failed ? "failed" : undefined;
}
