// `useSessions`: `sessions.list()`, kept current.

import { useSyncExternalStore } from "react";
import type { SavedSession } from "../client/types.js";
import { sessions } from "../storage/saved-sessions.js";
import { Store, toError } from "./store.js";

export interface SessionsState {
  /** The most recently saved comes first. */
  list: readonly SavedSession[];
  status: "loading" | "ready" | "error";
  error?: Error;
}

class SessionsStore extends Store<SessionsState> {
  #latestRead = 0;

  readonly #read = async () => {
    const read = ++this.#latestRead;
    const state = await sessions.list().then(
      (list): SessionsState => ({ list, status: "ready" }),
      (thrown: unknown): SessionsState => ({ list: [], status: "error", error: toError(thrown) }),
    );
    if (read === this.#latestRead) this.publish(state);
  };

  protected start(): void {
    sessions.addEventListener("change", this.#read);
    void this.#read();
  }

  protected release(): void {
    sessions.removeEventListener("change", this.#read);
  }
}

const store = new SessionsStore({ list: [], status: "loading" });

/** The origin's saved sessions, as any tab changes them. It needs no model. */
export function useSessions(): SessionsState {
  return useSyncExternalStore(store.subscribe, store.getSnapshot, store.getServerSnapshot);
}
