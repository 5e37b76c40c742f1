// The hooks that minnow-llm/otel implements. They receive only numbers and names, never text from a user or a
// model.

import { MinnowError } from "../rpc/errors.js";
import type { ModelInfo, Reply, Stats } from "./types.js";

export interface ModelIdentity {
  /** A channel's name, an `hf:` name, or the last part of a URL's path. */
  name: string;
  version?: string | undefined;
  /** Whether this version is a fallback for a newer one that failed to load. */
  isOlder: boolean;
  memoryLimit?: number | undefined;
}

export type Operation = "chat" | "text_completion" | "embeddings" | "rerank" | "transcription";

export type ReplyMetrics = Pick<Reply, "usage" | "timings" | "finishReason" | "speculation">;

/** Observes how one load or request ends. */
export interface OperationObserver<T> {
  succeeded(value: T): void;
  /** `type` is an error's code, or "aborted". */
  failed(type: string): void;
}

/** Observes one model, from the start of its load. */
export interface ModelObserver {
  loading: OperationObserver<{ info: ModelInfo; stats(): Promise<Stats> }>;
  request(operation: Operation): OperationObserver<ReplyMetrics | undefined> | undefined;
  deviceLost(): void;
  rebuilt(info: ModelInfo): void;
}

export interface Observer {
  observeModel(identity: ModelIdentity): ModelObserver;
  sentToServer(cause: string): void;
}

/** Set by `instrument` of minnow-llm/otel. */
export const telemetry: { observer?: Observer | undefined } = {};

/** Awaits `work`, and reports its result or its error to `outcome`. */
export async function observed<T, U>(
  outcome: OperationObserver<U> | undefined,
  work: Promise<T>,
  summary: (value: T) => U,
): Promise<T> {
  try {
    const value = await work;
    outcome?.succeeded(summary(value));
    return value;
  } catch (error) {
    outcome?.failed(error instanceof MinnowError ? error.code : "aborted");
    throw error;
  }
}
