// Where minnow-llm/otel listens. It is told numbers and names, and nothing that a user or a model wrote.

import { MinnowError } from "./errors.js";
import type { ModelInfo, Reply, Stats } from "./types.js";

export interface Subject {
  /** A channel's name, an `hf:` name, or the last part of a URL's path. */
  name: string;
  version?: string | undefined;
  /** Whether it stands in for a newer version that did not load. */
  isOlder: boolean;
  memoryLimit?: number | undefined;
}

export type Operation = "chat" | "text_completion" | "embeddings";

export type Figures = Pick<Reply, "usage" | "timings" | "finishReason" | "speculation">;

/** Hears how one piece of work ends. */
export interface Outcome<T> {
  succeeded(value: T): void;
  /** With an error's code, or "aborted". */
  failed(type: string): void;
}

/** Follows one model, from the start of its load. */
export interface Watch {
  loading: Outcome<{ info: ModelInfo; stats(): Promise<Stats> }>;
  request(operation: Operation): Outcome<Figures | undefined> | undefined;
  deviceLost(): void;
  rebuilt(info: ModelInfo): void;
}

export interface Observer {
  watch(subject: Subject): Watch;
  sentToServer(cause: string): void;
}

export const telemetry: { observer?: Observer | undefined } = {};

export async function observed<T, U>(
  outcome: Outcome<U> | undefined,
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
