// The messages between the page and its workers. Options travel as JSON, which the engine checks.

import type { ErrorCode } from "./errors.js";
import type { Inspection, ModelInfo, Progress, Reply, Stats, ToolCallPiece } from "./types.js";

/** The page reads a saved session's history, and the worker does the rest. */
export const SESSIONS_FOLDER = "sessions-v1";
export const HISTORY_FILE = "history.jsonl";
export const CACHE_FILE = "cache";

/** All that WebAssembly can address. */
export const WASM_BYTES = 2 ** 32;

/** A file that a signed manifest names. */
export interface PinnedFile {
  url: string;
  sha256: string;
  bytes: number;
}

export interface ReleaseLabel {
  name: string;
  version: string;
  /** If it stands in for a newer version. */
  whyOlder: string | undefined;
}

export type Files =
  | { kind: "pinned"; pinned: PinnedFile[]; release: ReleaseLabel | undefined }
  | { kind: "hub"; name: string }
  | { kind: "url"; url: string }
  | { kind: "urls"; urls: string[] }
  | { kind: "blobs"; blobs: Blob[] };

/** Where one model or adapter comes from. */
export interface Delivery {
  files: Files;
  headers: [string, string][];
  cache: boolean;
  cacheKey: string | undefined;
  refresh: boolean;
}

export interface LoadRequest {
  model: Delivery;
  draft: Delivery | undefined;
  /** In the order of their names in `options`. */
  adapters: Delivery[];
  options: string;
  simd: ModelInfo["simd"];
  /** Whether to use a build with shared memory. */
  shared: boolean;
  /** Why not, if the page could have. */
  whyNotShared?: string;
  defaultThreads: number;
}

/** A small JSON file, and the copy that is read if that does not parse. */
export type RecordFiles = readonly [main: string, copy: string];

/** Each method's argument and result. */
export interface Methods {
  load: [LoadRequest, ModelInfo];
  inspect: [LoadRequest, Inspection];
  /** Gives the id in the store. */
  prefetch: [LoadRequest, string];
  fetchText: [{ url: string; headers: Delivery["headers"] }, string];
  writeRecord: [{ folder: string[]; names: RecordFiles; text: string }, null];
  attach: [null, ModelInfo];
  /** With an `endpoint`, `input` is a body in OpenAI's shape. */
  generate: [{ input: string; options: string; streams: boolean; endpoint?: "chat" | "text" }, Reply];
  embed: [{ text: string; options: string }, number[]];
  textsToEmbed: [string, string[]];
  embeddingsReply: [{ body: string; joined: number[] }, object];
  tokenize: [{ text: string; options: string }, number[]];
  detokenize: [string, string];
  countTokens: [{ input: string; options: string }, number];
  /** These three take the name of a session's folder. This one replaces all of its history's file from byte `at` on. */
  appendHistory: [{ id: string; at: number; text: string }, null];
  restoreCache: [string, null];
  saveCache: [{ id: string; input: string; options: string }, null];
  stats: [null, Stats];
  dispose: [null, null];
}

export type Call = { [M in keyof Methods]: { type: M; id: number; argument: Methods[M][0] } }[keyof Methods];

export interface SharedModule {
  module: WebAssembly.Module;
  memory: WebAssembly.Memory;
}

export type Cancel = { type: "cancel"; id: number };

export type ToWorker =
  Call | Cancel | { type: "helpers-started"; count: number } | { type: "help"; shared: SharedModule };

export type Answer =
  | { type: "result"; id: number; value: unknown }
  | { type: "openai"; id: number; value: unknown }
  | { type: "error"; id: number; code: ErrorCode; message: string }
  | { type: "text" | "reasoning"; id: number; text: string }
  | { type: "tool-call"; id: number; piece: ToolCallPiece }
  | { type: "progress"; id: number; progress: Progress }
  | { type: "info"; info: ModelInfo };

export type FromWorker =
  | Answer
  | { type: "start-helpers"; count: number; shared: SharedModule }
  | { type: "device-lost" }
  | { type: "helping" }
  | { type: "small-memory" }
  | { type: "crashed"; message: string; isOutOfMemory: boolean };
