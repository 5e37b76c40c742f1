// Leader election: waits for the group's lock, and runs an `Owner` for as long as this tab holds it.

import { heldLocks, holdLock } from "./locks.js";
import { Owner, type OwnerHooks } from "./owner.js";

export class Candidate {
  readonly #groupName: string;
  readonly #start: OwnerHooks["start"];
  readonly #onError: (error: unknown) => void;
  /** Aborting it releases this tab's locks, or leaves the queue for them. */
  #attempt: AbortController | undefined;
  #owner: Owner | undefined;

  /** `onError` is called if this tab is elected, and cannot load the model. */
  constructor(groupName: string, start: OwnerHooks["start"], onError: (error: unknown) => void) {
    this.#groupName = groupName;
    this.#start = start;
    this.#onError = onError;
  }

  /** Goes to the back of the queue or, with `steal`, takes over at once. */
  stand({ steal = false } = {}): void {
    this.withdraw();
    this.#attempt = new AbortController();
    const { signal } = this.#attempt;
    this.#own(signal, steal).catch((error: unknown) => signal.aborted || this.#onError(error));
  }

  withdraw(): void {
    this.#owner?.stop();
    this.#owner = undefined;
    this.#attempt?.abort();
  }

  /** Frees the model before the next owner may load it, so that there are never two copies. */
  async dispose(): Promise<void> {
    const [attempt, owner] = [this.#attempt, this.#owner];
    this.#attempt = undefined;
    if (owner) await owner.dispose();
    attempt?.abort();
  }

  async #own(signal: AbortSignal, steal: boolean): Promise<void> {
    const stepDown = () => this.#attempt?.signal === signal && !signal.aborted && this.stand();
    await holdLock(this.#groupName, signal, { steal, onStolen: stepDown });
    const terms = `${this.#groupName}/term/`;
    for (const name of await heldLocks())
      if (name.startsWith(terms) && !signal.aborted)
        await navigator.locks.request(name, { steal: true }, () => undefined);
    const term = terms + crypto.randomUUID();
    await holdLock(term, signal, { onStolen: stepDown });
    this.#owner = new Owner(this.#groupName, term, {
      start: this.#start,
      onLoadError: this.#onError,
      onCrash: stepDown,
    });
  }
}
