// State outside React, for `useSyncExternalStore`.

/**
 * It holds resources only while it has subscribers, and a server has none. It releases them a little late,
 * because StrictMode and hot reload unsubscribe and then subscribe again.
 */
export abstract class Store<State> {
  /** Whether it is between `start` and `release`. */
  protected isActive = false;
  readonly #initial: State;
  #state: State;
  readonly #listeners = new Set<() => void>();
  readonly #releaseDelayMs: number;
  #releaseTimer: ReturnType<typeof setTimeout> | undefined;

  constructor(initial: State, releaseDelayMs = 0) {
    this.#initial = initial;
    this.#state = initial;
    this.#releaseDelayMs = releaseDelayMs;
  }

  protected abstract start(): void;
  protected abstract release(): void;

  readonly getSnapshot = (): State => this.#state;
  readonly getServerSnapshot = (): State => this.#initial;

  readonly subscribe = (listener: () => void): (() => void) => {
    clearTimeout(this.#releaseTimer);
    this.#listeners.add(listener);
    if (!this.isActive) {
      this.isActive = true;
      this.start();
    }
    return () => {
      this.#listeners.delete(listener);
      if (this.#listeners.size > 0) return;
      this.#releaseTimer = setTimeout(() => {
        this.isActive = false;
        this.release();
      }, this.#releaseDelayMs);
    };
  };

  protected publish(state: State): void {
    this.#state = state;
    for (const listener of this.#listeners) listener();
  }
}

export function toError(thrown: unknown): Error {
  return thrown instanceof Error ? thrown : new Error(String(thrown), { cause: thrown });
}
