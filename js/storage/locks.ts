// Web Locks that time out if the holder stops responding.
//
// A tab that the browser freezes keeps its locks and its open files, and continues writing when it resumes,
// so its lock cannot safely be stolen. A waiter waits as long as the holder has a heartbeat, and otherwise
// fails with `busy`.

import { MinnowError } from "../rpc/errors.js";
import { withAnySignal } from "../rpc/signals.js";
import type { Heartbeat } from "./heartbeat.js";
import { system } from "./system.js";

const POLL_MS = 1000;
/** Counted in polls, so that time in which the waiter was itself frozen does not count. */
const MAX_SILENT_POLLS = 20;

const held = new Set<Heartbeat>();
let lastBeatAt = 0;

/** Sends a heartbeat for every held lock. Long synchronous work must call this as it goes. */
export function sendHeartbeats(): void {
  if (performance.now() - lastBeatAt < POLL_MS) return;
  lastBeatAt = performance.now();
  for (const heartbeat of held) heartbeat.beat();
}

export interface LockRequest {
  name: string;
  /** What the lock guards, for error messages. */
  what: string;
  signal?: AbortSignal | undefined;
  /** Rejects with `busy` at once if it is held. */
  ifAvailable?: boolean;
}

export async function withLock<T>(
  { name, what, signal, ifAvailable }: LockRequest,
  work: () => Promise<T>,
): Promise<T> {
  const { locks, heartbeatFor } = system();
  const heartbeat = await heartbeatFor(name);
  const silence = new AbortController();
  let silentPolls = 0;
  const timer = setInterval(() => {
    silentPolls = heartbeat.poll() ? 0 : silentPolls + 1;
    if (silentPolls < MAX_SILENT_POLLS) return;
    const message = `another tab or process holds ${what}, and has not answered for ${MAX_SILENT_POLLS} seconds; it may be frozen, so resume it or close it`;
    silence.abort(new MinnowError("busy", message));
  }, POLL_MS);
  const hold = (lock: Lock | null) => {
    clearInterval(timer);
    if (!lock) throw new MinnowError("busy", `${what} is in use`);
    heartbeat.start();
    held.add(heartbeat);
    return work();
  };
  try {
    return await withAnySignal([signal, silence.signal], (signal) =>
      locks.request(name, ifAvailable ? { ifAvailable } : { signal }, hold).catch((error: unknown) => {
        // Some browsers reject with an `AbortError` of their own.
        throw signal.aborted && !held.has(heartbeat) ? signal.reason : error;
      }),
    );
  } finally {
    clearInterval(timer);
    held.delete(heartbeat);
    heartbeat.close();
  }
}
