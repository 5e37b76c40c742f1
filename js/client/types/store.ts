// The types of `inspect` and `store`.

import type { LoadOptions, Source } from "./load.js";

export interface Inspection {
  architecture: string;
  /** The bytes that are still to be downloaded. */
  downloadBytes: number;
  /** The bytes that are already stored. */
  cachedBytes: number;
  /** The memory for the weights, a full KV cache and compute buffers. */
  memoryBytes: number;
  /** The size of the projector's file, if there is one. The three figures above include the projector. */
  projectorBytes?: number;
  contextLength: number;
  /** The back end that `load` would try first. */
  backend: "cpu" | "webgpu";
  /**
   * Whether the model fits `memoryLimit`, WebAssembly's address space and the storage quota. Browsers do not
   * report free memory, so that is not checked.
   */
  fits: boolean;
  /** Why the model does not fit. */
  reason?: string;
  /** Whether the server has another version of a stored model. Absent if the server does not answer. */
  isStale?: boolean;
}

export interface StoredModel {
  id: string;
  /**
   * The `hf:` name, the `cacheKey`, `sha256:…` for a file from a manifest, or the first URL with any secrets
   * hidden, which `load` also accepts. An unfinished download may lack it, and has no `storedAt`.
   */
  source?: string;
  bytes: number;
  /** Milliseconds since 1970. */
  storedAt?: number;
  isComplete: boolean;
}

export interface Store {
  list(): Promise<StoredModel[]>;
  /** Downloads a model without loading it, and asks the browser to keep the origin's storage. */
  prefetch(source: Source, options?: LoadOptions): Promise<StoredModel>;
  /** Resolves to whether the model was stored. A model that is loaded keeps running. */
  remove(id: string): Promise<boolean>;
  usage(): Promise<{ modelBytes: number; originBytes: number; quotaBytes: number; isPersistent: boolean }>;
}
