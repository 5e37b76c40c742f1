// What `load` takes, and what it reports about the loaded model.

import type { Model } from "./model.js";
import type { Tuning } from "./tuning.js";

/**
 * Where a model comes from: a URL (for a split model, that of any shard),
 * `hf:owner/repo[@revision][:QUANT or /file]`, a `Blob` or `File`, or a list of every shard's URL or blob. In
 * Node it may also be a path.
 */
export type Source = string | URL | Blob | readonly (string | URL)[] | readonly Blob[];

/** A source, or anything that loads a model, such as a channel of minnow-llm/updates. */
export type ModelSource = Source | { load(options: LoadOptions): Promise<Model> };

export interface Progress {
  phase: "download" | "verify" | "load";
  /** Bytes. */
  loaded: number;
  /** Bytes. It grows with `loaded` if the server sends no size. */
  total: number;
}

export interface LoadOptions {
  /**
   * The default, `"auto"`, uses a hardware GPU if one works, and otherwise the CPU. A named back end never
   * falls back.
   */
  backend?: "auto" | "cpu" | "webgpu";
  /** How many layers to offload to the GPU, counted from the last. Default: all that fit. */
  gpuLayers?: number;
  /** Default: the device's cores, up to 8. Without cross-origin isolation there is one thread. */
  threads?: number;
  /** The most tokens in a prompt and its reply together. Default: the model's, up to 4,096. */
  contextLength?: number;
  /** How many requests are batched together; the others wait. Default: 4. */
  maxConcurrent?: number;
  /**
   * A limit in bytes, applied to the CPU and to the GPU separately. To meet it, Minnow first shortens the
   * default context, and then splits the layers between them.
   */
  memoryLimit?: number;
  /** The KV cache's type. `"q8_0"` halves its memory for almost no loss of quality. Default: `"f16"`. */
  kvCache?: "f16" | "q8_0" | "q4_0";
  /**
   * Where speculative decoding gets its draft tokens: from this smaller model of the same family, or with
   * `"lookup"` from the context. `false` turns it off. Default: `"lookup"` on the CPU, unless the model is recurrent.
   */
  draft?: Source | false;
  /** LoRA adapters in GGUF, by name. A request selects one with `adapter`. */
  adapters?: Readonly<Record<string, Source>>;
  /**
   * A vision model's `mmproj` file, which lets it take images. An `hf:` name finds its own, and by default fetches
   * it with the first picture; `true` fetches it at load, and `false` never.
   */
  projector?: Source | boolean;
  /** A Jinja chat template that replaces the one in the file. */
  chatTemplate?: string;
  /** The file's expected SHA-256 in hex, or one for each shard. */
  sha256?: string | readonly string[];
  /** `false` keeps the model out of the origin's storage. */
  cache?: boolean;
  /** The name to store the model under, in place of its URL. Use it where the URL has a token that changes. */
  cacheKey?: string;
  /**
   * Checks the server for a newer file, which replaces the stored one once it has loaded. If it fails to
   * load, the stored one is used.
   */
  refresh?: boolean;
  /** HTTP headers for the download, such as `Authorization`. */
  headers?: Record<string, string> | Headers | [string, string][];
  /**
   * `true`: the origin's tabs that load the same source with the same options use one loaded model. If the tab
   * that owns it closes or freezes, another takes over, and running replies carry on.
   */
  shared?: boolean;
  /**
   * The URL of a copy of the package's `dist` folder, which holds the worker and the wasm files. It is needed
   * only where a bundler cannot place them.
   */
  assetsUrl?: string | URL;
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

export interface ModelInfo {
  architecture: string;
  parameters: number;
  /** Differs between files with other weights or adapters. It is no defence against tampering. */
  fingerprint: string;
  contextLength: number;
  /** What the model takes. `"image"` is listed even if the projector is still to be fetched. */
  inputs: ("text" | "image" | "audio")[];
  backend: "cpu" | "webgpu" | "hybrid";
  gpuLayers: number;
  threads: number;
  simd: "simd128" | "relaxed";
  /** The release's version, for a model from minnow-llm/updates. */
  version?: string;
  /** Why a fallback is in use, such as the CPU in place of the GPU, fewer threads, or an older version. */
  fallbackReason?: string;
  /** What was timed on this device, and what was chosen. Absent if there is no GPU to tune. */
  tuning?: Tuning;
}
