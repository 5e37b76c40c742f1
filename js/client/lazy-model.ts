// Loads a model on first use, for the adapters that take a source in place of a loaded model.

import type { Listeners } from "../rpc/client.js";
import { whenAborted } from "../rpc/signals.js";
import { load } from "./load.js";
import { rpcClientOf } from "./model.js";
import type { LoadOptions, Model, ModelSource, Progress } from "./types.js";

export function isModel(source: ModelSource | Model): source is Model {
  return typeof source === "object" && source !== null && "generate" in source;
}

export function hasLoader(source: ModelSource): source is Extract<ModelSource, { load: unknown }> {
  return typeof source === "object" && source !== null && "load" in source;
}

export class LazyModel {
  readonly #source: ModelSource | Model;
  readonly #options: LoadOptions;
  readonly #progressListeners = new Set<(progress: Progress) => void>();
  #loading: { promise: Promise<Model>; controller: AbortController } | undefined;
  #model: Model | undefined;
  #waiting: number;

  /** With `outlivesCallers`, a load continues even when every caller has aborted. */
  constructor(source: ModelSource | Model, options: LoadOptions = {}, { outlivesCallers = false } = {}) {
    this.#waiting = outlivesCallers ? 1 : 0;
    this.#source = source;
    this.#options = options;
  }

  get state(): "loaded" | "loading" | "absent" {
    if (isModel(this.#source) || (this.#model && !rpcClientOf(this.#model)?.closedError)) return "loaded";
    return this.#loading ? "loading" : "absent";
  }

  #start(source: ModelSource) {
    const controller = new AbortController();
    const onProgress = (progress: Progress) => {
      for (const listener of [...this.#progressListeners, this.#options.onProgress]) listener?.(progress);
    };
    const options = { ...this.#options, signal: controller.signal, onProgress };
    const loading = { controller, promise: hasLoader(source) ? source.load(options) : load(source, options) };
    const end = (model?: Model) => {
      if (this.#loading !== loading) return void model?.dispose();
      this.#loading = undefined;
      this.#model = model;
    };
    loading.promise.then(end, () => end());
    return loading;
  }

  /**
   * Concurrent callers share one load, which is cancelled when all have aborted. After a failure or a crash,
   * the next call loads again.
   */
  async get({ signal, onProgress }: Pick<Listeners, "signal" | "onProgress"> = {}): Promise<Model> {
    signal?.throwIfAborted();
    if (isModel(this.#source)) return this.#source;
    if (this.#model && this.state === "loaded") return this.#model;
    this.#loading ??= this.#start(this.#source);
    if (onProgress) this.#progressListeners.add(onProgress);
    this.#waiting++;
    try {
      return await Promise.race([this.#loading.promise, ...(signal ? [whenAborted(signal)] : [])]);
    } finally {
      if (onProgress) this.#progressListeners.delete(onProgress);
      if (--this.#waiting === 0) this.#stopLoading();
    }
  }

  #stopLoading(): void {
    this.#loading?.controller.abort();
    this.#loading = undefined;
  }

  /** Frees the model, unless it was passed in already loaded. The next `get` loads it again. */
  async unload(): Promise<void> {
    const model = this.#model;
    this.#model = undefined;
    this.#stopLoading();
    await model?.dispose();
  }
}
