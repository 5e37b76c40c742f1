// Web Locks that are held until a signal aborts, and not for the length of a callback.

import { whenAborted } from "../rpc/signals.js";

interface HoldOptions {
  /** Takes the lock from its holder at once. */
  steal?: boolean;
  /** Called if another tab steals the lock. */
  onStolen?: () => void;
}

/** Resolves once the lock is held, or rejects if `signal` aborts first. */
export async function holdLock(name: string, signal: AbortSignal, options: HoldOptions = {}): Promise<void> {
  const { steal, onStolen } = options;
  await new Promise<void>((resolve, reject) => {
    const hold = () => {
      resolve();
      return whenAborted(signal).catch(() => undefined);
    };
    navigator.locks.request(name, steal ? { steal } : { signal }, hold).catch((error: unknown) => {
      if (!signal.aborted && (error as Error).name === "AbortError") onStolen?.();
      reject(error);
    });
  });
  signal.throwIfAborted();
}

export async function heldLocks(): Promise<string[]> {
  const { held = [] } = await navigator.locks.query();
  return held.map(({ name = "" }) => name);
}
