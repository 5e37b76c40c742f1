// `useModel`: loads a model for as long as any component asks for it.

import { useCallback, useMemo, useSyncExternalStore } from "react";
import { LazyModel } from "../client/lazy-model.js";
import type { LoadOptions, Model, ModelSource, Progress } from "../client/types.js";
import { Store, toError } from "./store.js";

/** The hook cancels the load itself, and returns its progress. */
export type UseModelOptions = Omit<LoadOptions, "signal" | "onProgress">;

type LoadState =
  | { status: "idle"; model?: undefined; progress?: undefined; error?: undefined }
  | { status: "loading"; model?: undefined; progress?: Progress; error?: undefined }
  | { status: "ready"; model: Model; progress?: undefined; error?: undefined }
  | { status: "error"; model?: undefined; progress?: undefined; error: Error };

export type ModelState = LoadState & {
  /** Loads the model again, as after an error or a crash. */
  reload(): void;
};

const IDLE: LoadState = { status: "idle" };
const LOADING: LoadState = { status: "loading" };

/** Long enough for the next route to mount, and for a stopped reply to be saved. */
const UNLOAD_DELAY_MS = 1000;

const stores = new Map<string, ModelStore>();

class ModelStore extends Store<LoadState> {
  readonly #key: string;
  readonly #lazy: LazyModel;
  #attempt = new AbortController();

  constructor(key: string, lazy: LazyModel) {
    super(LOADING, UNLOAD_DELAY_MS);
    this.#key = key;
    this.#lazy = lazy;
  }

  protected start(): void {
    this.#attempt = new AbortController();
    const { signal } = this.#attempt;
    const publish = (state: LoadState) => signal.aborted || this.publish(state);
    this.#lazy.get({ signal, onProgress: (progress) => publish({ status: "loading", progress }) }).then(
      (model) => publish({ status: "ready", model }),
      (thrown: unknown) => publish({ status: "error", error: toError(thrown) }),
    );
  }

  #unload(): void {
    this.#attempt.abort();
    void this.#lazy.unload();
  }

  protected release(): void {
    stores.delete(this.#key);
    this.#unload();
  }

  reload(): void {
    if (this.getSnapshot().status === "loading") return;
    this.#unload();
    this.publish(LOADING);
    this.start();
  }
}

const identities = new WeakMap<object, number>();
let nextIdentity = 0;

/** Data is compared by value, so it can be written inline. Blobs, functions and the like go by identity. */
function toKey(value: unknown): unknown {
  if (Object(value) !== value || value instanceof URL) return `${typeof value} ${String(value)}`;
  const object = value as object;
  if (Symbol.iterator in object) return Array.from(object as Iterable<unknown>, toKey);
  if (Object.getPrototypeOf(object) === Object.prototype) {
    const entries = Object.entries(object).filter(([, item]) => item !== undefined);
    return entries.sort(([first], [second]) => (first < second ? -1 : 1)).map(toKey);
  }
  if (!identities.has(object)) identities.set(object, nextIdentity++);
  return identities.get(object);
}

/**
 * Loads a model, with the arguments of `load`. Components that pass equal arguments share one model, which is
 * disposed soon after the last of them unmounts. With no source, nothing is loaded.
 */
export function useModel(
  source: ModelSource | null | undefined | false,
  options?: UseModelOptions,
): ModelState {
  // An inline `onProgress` from untyped code must not make a new key at each render.
  const key = source ? JSON.stringify(toKey([source, { ...options, onProgress: undefined }])) : "";
  // biome-ignore lint/correctness/useExhaustiveDependencies: the key stands for the source and the options.
  const subscribe = useCallback(
    (listener: () => void) => {
      if (!source) return () => {};
      const store = stores.get(key) ?? new ModelStore(key, new LazyModel(source, options));
      stores.set(key, store);
      return store.subscribe(listener);
    },
    [key],
  );
  const initial = source ? LOADING : IDLE;
  const state = useSyncExternalStore(
    subscribe,
    () => stores.get(key)?.getSnapshot() ?? initial,
    () => initial,
  );
  const reload = useCallback(() => stores.get(key)?.reload(), [key]);
  return useMemo(() => ({ ...state, reload }), [state, reload]);
}
