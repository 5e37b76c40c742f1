// The app's rules for when a request may leave the device.

import { invalid, toHeaders, toUrl } from "../arguments.js";
import { type ErrorCode, MinnowError } from "../errors.js";
import type { LoadOptions } from "../types.js";
import type { Server } from "./server.js";

export type FallbackCause = "does-not-fit" | "prompt-too-long" | "too-slow" | "failed";

/** Each is off unless it is given. */
export interface FallbackPolicy {
  /** The model needs more memory or storage than there is. Then it is not downloaded. */
  doesNotFit?: boolean;
  /** The prompt overflows the context, or has more tokens than this. */
  promptTooLong?: boolean | number;
  tooSlow?: {
    /** The device has given nothing of a reply after this long. */
    firstTokenMs?: number;
    /** The device's last reply was slower than this. It gets another try after a minute. */
    tokensPerSecond?: number;
  };
  /** The load or a request failed, and not through the caller's mistake. */
  failed?: boolean;
}

export interface FallbackServer {
  /** The start of the API's paths, which usually ends in `/v1`. */
  url: string | URL;
  /** The server's name for its model. */
  model: string;
  headers?: LoadOptions["headers"];
  /** The longest silence. Default: 60,000. */
  timeoutMs?: number;
}

type Test = [expected: string, isValid: (value: unknown) => boolean];

/** A timer takes no more. */
const MAX_NUMBER = 2 ** 31 - 1;
const FLAG: Test = ["true or false", (value) => typeof value === "boolean"];
const NUMBER: Test = [
  `a number above 0, up to ${MAX_NUMBER}`,
  (value) => typeof value === "number" && value > 0 && value <= MAX_NUMBER,
];
const ANY: Test = ["", () => true];

function ensureShape(name: string, object: unknown, tests: Record<string, Test>): void {
  if (typeof object !== "object" || object === null) throw invalid(`${name} must be an object`);
  for (const [field, value] of Object.entries(object)) {
    if (!Object.hasOwn(tests, field))
      throw invalid(`unknown option "${name}.${field}"; the choices are ${Object.keys(tests).join(", ")}`);
    const [expected, isValid] = tests[field] as Test;
    if (value != null && !isValid(value)) throw invalid(`${name}.${field} must be ${expected}`);
  }
}

export function toPolicy(when: FallbackPolicy): FallbackPolicy {
  const promptTooLong: Test = ["true, false or a number", (value) => FLAG[1](value) || NUMBER[1](value)];
  ensureShape("when", when, { doesNotFit: FLAG, promptTooLong, tooSlow: ANY, failed: FLAG });
  ensureShape("when.tooSlow", when.tooSlow ?? {}, { firstTokenMs: NUMBER, tokensPerSecond: NUMBER });
  return { ...when, tooSlow: { ...when.tooSlow } };
}

export function toServer(server: FallbackServer): Server {
  ensureShape("server", server, { url: ANY, model: ANY, headers: ANY, timeoutMs: NUMBER });
  const { url, model, headers, timeoutMs } = server;
  if (!url || typeof model !== "string") throw invalid("server must have a url and a model");
  const own = toHeaders(headers).filter(([name]) => name !== "content-type");
  return {
    url: toUrl(url),
    model,
    headers: [...own, ["content-type", "application/json"]],
    timeoutMs: timeoutMs ?? 60_000,
  };
}

/** A server would only hide these. */
const MISTAKES: ErrorCode[] = ["invalid-argument", "schema", "template", "disposed"];

/** The rule that lets the server take over after this error, if one does. */
export function causeOf(error: unknown, when: FallbackPolicy): FallbackCause | undefined {
  if (!(error instanceof MinnowError) || MISTAKES.includes(error.code)) return undefined;
  if (error.code === "context-overflow") return when.promptTooLong ? "prompt-too-long" : undefined;
  if (when.doesNotFit && (error.code === "out-of-memory" || error.code === "quota")) return "does-not-fit";
  return when.failed ? "failed" : undefined;
}
