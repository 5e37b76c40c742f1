// A liveness signal from the holder of a lock to those who wait for it. See locks.ts.

/** Each holder and each waiter creates its own. */
export interface Heartbeat {
  /** Call it on acquiring the lock. */
  start(): void;
  /** Sends a beat now, for a holder that is too busy to return to its event loop. */
  beat(): void;
  /** Whether a beat has arrived since the last call. */
  poll(): boolean;
  close(): void;
}

/**
 * Uses a `BroadcastChannel`. The holder replies to polls and keeps no timer, since a hidden tab's timers may
 * fire only once a minute.
 */
export function browserHeartbeat(name: string): Heartbeat {
  const channel = new BroadcastChannel(name);
  const beat = () => channel.postMessage("alive");
  let isHolder = false;
  let wasHeard = false;
  channel.onmessage = ({ data }) => {
    if (data === "alive") wasHeard = true;
    else if (isHolder) beat();
  };
  return {
    start() {
      isHolder = true;
      beat();
    },
    beat,
    poll() {
      const answer = wasHeard;
      wasHeard = false;
      channel.postMessage("anyone?");
      return answer;
    },
    close: () => channel.close(),
  };
}
