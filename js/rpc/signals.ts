// Cancellation: combines abort signals, waits for one, and queues work that can be aborted.

/**
 * Runs `work` with a signal that aborts when any of `signals` does.
 *
 * This stands in for `AbortSignal.any`, which needs Safari 17.4 or Firefox 124. Minnow needs only module
 * workers and WebAssembly SIMD, which Safari has had since 16.4.
 */
export async function withAnySignal<T>(
  signals: (AbortSignal | undefined)[],
  work: (signal: AbortSignal) => Promise<T>,
): Promise<T> {
  const controller = new AbortController();
  const check = () => {
    const aborted = signals.find((signal) => signal?.aborted);
    if (aborted) controller.abort(aborted.reason);
  };
  check();
  for (const signal of signals) signal?.addEventListener("abort", check);
  try {
    return await work(controller.signal);
  } finally {
    for (const signal of signals) signal?.removeEventListener("abort", check);
  }
}

/** Rejects with the signal's reason when it aborts. */
export function whenAborted(signal: AbortSignal): Promise<never> {
  return new Promise((_, reject) => {
    if (signal.aborted) reject(signal.reason);
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}

/** Runs a session's turns one after another. A turn that is aborted while it waits rejects at once. */
export class TurnQueue {
  #idle: Promise<unknown>;

  /** No turn starts before `ready` resolves. */
  constructor(ready: Promise<unknown> = Promise.resolve()) {
    this.#idle = ready;
  }

  /** Resolves when every turn that was queued so far has ended. */
  get idle(): Promise<unknown> {
    return this.#idle;
  }

  run<T>(signals: (AbortSignal | undefined)[], work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const earlier = this.#idle;
    const turn = withAnySignal(signals, async (signal) => {
      await Promise.race([whenAborted(signal), earlier]);
      return work(signal);
    });
    this.#idle = Promise.allSettled([earlier, turn]).then(() => undefined);
    return turn;
  }
}
