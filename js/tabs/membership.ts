// One tab's place in a group: it finds the owner, keeps a link to it, and notices if it falls silent.

import type { RpcCancel, RpcRequest } from "../rpc/protocol.js";
import { heldLocks, holdLock } from "./locks.js";
import { type Channel, type FromOwner, type GroupMessage, openChannel } from "./protocol.js";

const POLL_MS = 1000;
/** Counted in polls, so that time in which this tab was itself frozen does not count. */
const MAX_SILENT_POLLS = 5;

export interface MembershipListeners {
  /** Each new owner's first message is `connected`. */
  onMessage(message: FromOwner): void;
  /** The owner holds its lock but does not answer, so it is frozen. */
  onSilence(): void;
  onError(error: unknown): void;
}

interface Link {
  term: string;
  connected: AbortController;
  /** Set once the owner is listening. */
  channel?: Channel<RpcRequest | RpcCancel>;
}

export class Membership {
  readonly #groupName: string;
  readonly #listeners: MembershipListeners;
  readonly #joined = new AbortController();
  readonly #group: Channel<GroupMessage>;
  #link: Link | undefined;
  #pollTimer: ReturnType<typeof setInterval> | undefined;
  #isWaiting = false;
  /** It outlasts an aborted call, so that an app that gives up on each call quickly still notices a freeze. */
  #isAnswerDue = false;
  #silentPolls = 0;

  constructor(groupName: string, listeners: MembershipListeners) {
    this.#groupName = groupName;
    this.#listeners = listeners;
    this.#group = openChannel<GroupMessage>(groupName, this.#joined.signal, (message) => {
      if (message.type === "owner") this.#follow(message.term).catch(listeners.onError);
    });
    this.#group.post({ type: "who-owns" });
  }

  /** The channel to the owner, if there is one. */
  get owner(): Link["channel"] {
    return this.#link?.channel;
  }

  /** Only a tab that is waiting for an answer polls the owner, so idle tabs have no timers. */
  setWaiting(isWaiting: boolean): void {
    this.#isWaiting = isWaiting;
    if (!isWaiting) return;
    this.#isAnswerDue = true;
    this.#pollTimer ??= setInterval(() => this.#poll(), POLL_MS);
  }

  /** The owner then aborts this tab's calls. */
  leave(): void {
    this.#stopPolling();
    this.#joined.abort();
    this.#link?.connected.abort();
  }

  #stopPolling(): void {
    clearInterval(this.#pollTimer);
    this.#pollTimer = undefined;
  }

  #poll(): void {
    if (!this.#isWaiting && !this.#isAnswerDue) {
      this.#stopPolling();
      return;
    }
    this.#group.post({ type: "who-owns" });
    if (++this.#silentPolls <= MAX_SILENT_POLLS) return;
    this.#silentPolls = 0;
    this.#listeners.onSilence();
  }

  #heardOwner(): void {
    this.#isAnswerDue = false;
    this.#silentPolls = 0;
  }

  async #follow(term: string): Promise<void> {
    const isCurrent = term === this.#link?.term || (await heldLocks()).includes(term);
    if (!isCurrent || this.#joined.signal.aborted) return;
    this.#heardOwner();
    if (term === this.#link?.term) return;
    this.#link?.connected.abort();
    const link: Link = { term, connected: new AbortController() };
    this.#link = link;
    const { signal } = link.connected;
    const name = `${this.#groupName}/link/${crypto.randomUUID()}`;
    const channel = openChannel<RpcRequest | RpcCancel, FromOwner>(name, signal, (message) => {
      link.channel = channel;
      this.#heardOwner();
      this.#listeners.onMessage(message);
    });
    await holdLock(name, signal).then(
      () => this.#group.post({ type: "connect", term, link: name }),
      (error: unknown) => signal.aborted || Promise.reject(error),
    );
  }
}
