// A model that is loaded when it is first wanted, for the entry points that are handed a source.

import type { Listeners } from "./caller.js";
import { load } from "./load.js";
import { callerOf } from "./model.js";
import { whenAborted } from "./signals.js";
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
  readonly #hearers = new Set<(progress: Progress) => void>();
  #loading: { promise: Promise<Model>; controller: AbortController } | undefined;
  #model: Model | undefined;
  #waiting: number;

  constructor(source: ModelSource | Model, options: LoadOptions = {}, { outlivesCallers = false } = {}) {
    this.#waiting = outlivesCallers ? 1 : 0;
    this.#source = source;
    this.#options = options;
  }

  get state(): "loaded" | "loading" | "absent" {
    if (isModel(this.#source) || (this.#model && !callerOf(this.#model)?.refusal)) return "loaded";
    return this.#loading ? "loading" : "absent";
  }

  #start(source: ModelSource) {
    const controller = new AbortController();
    const onProgress = (progress: Progress) => {
      for (const hear of [...this.#hearers, this.#options.onProgress]) hear?.(progress);
    };
    const options = { ...this.#options, signal: controller.signal, onProgress };
    const loading = { controller, promise: hasLoader(source) ? source.load(options) : load(source, options) };
    const end = (model?: Model) => {
      if (this.#loading === loading) [this.#loading, this.#model] = [undefined, model];
      else void model?.dispose();
    };
    loading.promise.then(end, () => end());
    return loading;
  }

  /** Callers share one load, which stops when all have left. After a failure or a crash, the next one tries again. */
  async get({ signal, onProgress }: Pick<Listeners, "signal" | "onProgress"> = {}): Promise<Model> {
    signal?.throwIfAborted();
    if (isModel(this.#source)) return this.#source;
    if (this.#model && this.state === "loaded") return this.#model;
    this.#loading ??= this.#start(this.#source);
    if (onProgress) this.#hearers.add(onProgress);
    this.#waiting++;
    try {
      return await Promise.race([this.#loading.promise, ...(signal ? [whenAborted(signal)] : [])]);
    } finally {
      if (onProgress) this.#hearers.delete(onProgress);
      if (--this.#waiting === 0) this.#stopLoading();
    }
  }

  #stopLoading(): void {
    this.#loading?.controller.abort();
    this.#loading = undefined;
  }

  /** Frees the model, unless it came loaded. The next `get` loads it again. */
  async unload(): Promise<void> {
    const model = this.#model;
    this.#model = undefined;
    this.#stopLoading();
    await model?.dispose();
  }
}
