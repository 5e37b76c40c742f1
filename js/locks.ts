// Web Locks that nobody waits for without end.
//
// A tab that the browser freezes keeps its locks and its open files, and goes on writing when it thaws, so its lock
// cannot safely be taken. A waiter waits as long as the holder has a heartbeat, and is otherwise told who is in the way.

import { MinnowError } from "./errors.js";
import type { Heartbeat } from "./heartbeat.js";
import { withAnySignal } from "./signals.js";
import { system } from "./system.js";

const POLL_MS = 1000;
/** Counted in polls, so that time in which the waiter was itself frozen does not count. */
const MAX_SILENT_POLLS = 20;

const held = new Set<Heartbeat>();
let lastBeatAt = 0;

/** Long work that never returns to the event loop calls this as it goes. */
export function showProgress(): void {
  if (performance.now() - lastBeatAt < POLL_MS) return;
  lastBeatAt = performance.now();
  for (const heartbeat of held) heartbeat.beat();
}

export interface LockRequest {
  name: string;
  /** What the lock guards, for an error. */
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
