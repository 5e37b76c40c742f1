// How the holder of a lock shows those who wait for it that it is still running.

/** Each holder and each waiter has one of its own. */
export interface Heartbeat {
  /** Its owner now holds the lock. */
  start(): void;
  /** For a holder that is too busy to return to its event loop. */
  beat(): void;
  /** Whether a holder has been heard since the last call. */
  poll(): boolean;
  close(): void;
}

/** The holder answers when it is asked, since a hidden tab's timers may fire only once a minute. */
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
