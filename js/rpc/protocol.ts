// The RPC protocol between the page and its workers. Options travel as JSON, which the runtime validates.

import type {
  Classification,
  ContinuationScore,
  Inspection,
  ModelInfo,
  Progress,
  Reply,
  Segment,
  Stats,
  ToolCallPiece,
} from "../client/types.js";
import type { HistoryWrite } from "../storage/history-file.js";
import type { ErrorCode } from "./errors.js";
import type { WithImages } from "./images.js";

/** The size of wasm32's address space. */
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
  /** Set if this version is a fallback for a newer one, to the reason. */
  olderVersionReason: string | undefined;
}

export type SourceFiles =
  | { kind: "pinned"; pinned: PinnedFile[]; release: ReleaseLabel | undefined }
  | { kind: "hub"; name: string }
  | { kind: "url"; url: string }
  | { kind: "urls"; urls: string[] }
  | { kind: "blobs"; blobs: Blob[] };

/** Where a model, a draft model or a LoRA adapter comes from, and how to fetch and store it. */
export interface SourceConfig {
  files: SourceFiles;
  headers: [string, string][];
  cache: boolean;
  cacheKey: string | undefined;
  refresh: boolean;
}

export interface LoadRequest {
  model: SourceConfig;
  draft: SourceConfig | undefined;
  /** In the order of their names in `options`. */
  adapters: SourceConfig[];
  /** For an `hf:` model, `true` fetches its own at load, `false` never, and `undefined` with the first picture. */
  projector: SourceConfig | boolean | undefined;
  options: string;
  simd: ModelInfo["simd"];
  /** Whether to use a build with shared memory. */
  shared: boolean;
  /** Why `shared` is false, if the page does support shared memory. */
  unsharedReason?: string;
  defaultThreads: number;
  deviceBytes: number;
  /** Whether it replaces another tab's copy, and so must not move on to a newer stored version. */
  isTakeover?: boolean;
  /** The page's build of the package, if the app has copied the worker's files, which may then be stale. */
  expectedBuild?: string;
}

/** All that a worker needs, beside the request, to continue a reply that another began. */
export interface Checkpoint {
  /** Decides the ids in the reply: those of its tool calls, and OpenAI's. */
  seed: number;
  /** Milliseconds since 1970. */
  createdAt: number;
  tokens: number[];
}

/** The names of a small JSON file and of its backup, which is read if the first does not parse. */
export type RecordFiles = readonly [main: string, copy: string];

/** The endpoints of the OpenAI API that generate text. */
export type TextEndpoint = "chat" | "text" | "responses";

export type SearchEndpoint = "embeddings" | "rerank";

export type SpeechEndpoint = "transcriptions" | "translations";

export interface SpeechResponse {
  contentType: string;
  body: string;
}

/** Up to 30 seconds of audio to transcribe. */
export interface AudioWindow {
  /** Mono, at 16 kHz. */
  samples: Float32Array;
  isLast: boolean;
  options: string;
  /** The last window's `state` as JSON, or "null". */
  state: string;
}

export interface WindowResult {
  /** It is not trimmed, so that windows' texts can be joined. */
  text: string;
  language: string | null;
  /** Their times count from the start of the recording. Each also has the scores of OpenAI's `verbose_json`. */
  segments: Segment[];
  /** How many samples are done with. The next window starts after them. */
  advance: number;
  state: unknown;
}

/** A call to an export of crates/wasm-audio. */
export interface AudioCall {
  name: "window" | "resample" | "cut" | "current_utterance" | "open_file" | "decode" | "ensure_whole";
  args: number[];
  /** They must fill their buffer. */
  samples?: Float32Array;
  /** With the worker's first call, it picks the build that decodes. */
  file?: Blob | Uint8Array;
}

export interface HttpResponse {
  status: number;
  /** JSON. */
  body: string;
}

/** The argument of a call that builds a prompt. */
export interface PromptArgument extends WithImages {
  input: string;
  options: string;
}

/** Each method's argument and result. */
export interface RpcMethods {
  load: [LoadRequest, ModelInfo];
  inspect: [LoadRequest, Inspection];
  /** Returns the model's id in the store. */
  prefetch: [LoadRequest, string];
  fetchText: [{ url: string; headers: SourceConfig["headers"] }, string];
  writeRecord: [{ folder: string[]; names: RecordFiles; text: string }, null];
  /** Returns the `info` of a model that is already loaded, for an extension's clients. */
  attach: [null, ModelInfo];
  /** With an `endpoint`, `input` is a body in OpenAI's shape. */
  generate: [
    PromptArgument & {
      streams: boolean;
      checkpoint?: Checkpoint;
      endpoint?: TextEndpoint;
    },
    Reply,
  ];
  /**
   * Serves `rerank` if there is a `query`, with a vector of one score for each text, and otherwise `embed`.
   * `firstIndex` is the first text's place in the app's list, for errors.
   */
  pool: [{ query?: string; texts: string[]; options: string; firstIndex?: number }, number[][]];
  /** Answers the body of an HTTP request to a search model. */
  search: [{ endpoint: SearchEndpoint; body: string }, object];
  transcribe: [AudioWindow, WindowResult];
  /** Turns the text fields of a form in OpenAI's shape into a window's options. Both are JSON. */
  speechOptions: [{ endpoint: SpeechEndpoint; fields: string }, string];
  speechResponse: [{ endpoint: SpeechEndpoint; fields: string; transcript: string }, SpeechResponse];
  /** For a worker that has no model: see js/speech/audio-worker.ts. */
  audio: [AudioCall, Uint8Array<ArrayBuffer>];
  /** For `Model.fetch`: the endpoint that a request is for, or its response if it needs no model. */
  route: [
    { method: string; path: string; bodyBytes: number },
    TextEndpoint | SearchEndpoint | SpeechEndpoint | HttpResponse,
  ];
  errorResponse: [{ code: ErrorCode; message: string }, HttpResponse];
  tokenize: [{ text: string; options: string }, number[]];
  detokenize: [string, string];
  countTokens: [PromptArgument, number];
  renderPrompt: [PromptArgument, string];
  /** Whether a call with an image would first have to fetch or load the projector. */
  isProjectorPending: [null, boolean];
  /** Serves `classify` if the texts `areLabels`, and otherwise `score`. */
  score: [PromptArgument & { texts: string; areLabels: boolean }, Classification[] | ContinuationScore[]];
  writeHistory: [HistoryWrite, null];
  /** In this method and the next, the id is a saved session's folder name. */
  restoreCache: [string, null];
  saveCache: [PromptArgument & { id: string }, null];
  stats: [null, Stats];
  dispose: [null, null];
}

export type RpcRequest = {
  [M in keyof RpcMethods]: { type: M; id: number; argument: RpcMethods[M][0] };
}[keyof RpcMethods];

export interface SharedModule {
  module: WebAssembly.Module;
  memory: WebAssembly.Memory;
}

export type RpcCancel = { type: "cancel"; id: number };

export type ToWorker =
  | RpcRequest
  | RpcCancel
  | { type: "helpers-started"; count: number }
  | { type: "help"; shared: SharedModule };

export type RpcResponse =
  | { type: "result"; id: number; value: unknown }
  | { type: "openai"; id: number; value: unknown }
  | { type: "error"; id: number; code: ErrorCode; message: string }
  | { type: "text" | "reasoning"; id: number; text: string }
  | { type: "tool-call"; id: number; piece: ToolCallPiece }
  /** A reply's new tokens, if its request had a `checkpoint`. It follows the events that they gave. */
  | { type: "checkpoint"; id: number; tokens: number[] }
  | { type: "progress"; id: number; progress: Progress }
  | { type: "info"; info: ModelInfo };

export type FromWorker =
  | RpcResponse
  | { type: "start-helpers"; count: number; shared: SharedModule }
  | { type: "device-lost" }
  | { type: "helping" }
  | { type: "small-memory" }
  | { type: "crashed"; message: string; isOutOfMemory: boolean };
