// Joins abort signals, and waits for one.

/** Runs `work` with a signal that aborts when any of `signals` does. */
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

export function whenAborted(signal: AbortSignal): Promise<never> {
  return new Promise((_, reject) => {
    if (signal.aborted) reject(signal.reason);
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}
