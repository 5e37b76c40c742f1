// `shared: true`: the RPC client of a model that the origin's tabs share. It forwards every method to the
// owner, whichever tab that is. protocol.ts describes how the tabs cooperate.

import type { ModelInfo } from "../client/types.js";
import { type Listeners, RpcClient } from "../rpc/client.js";
import type { Connection } from "../rpc/connection.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { LoadRequest, RpcCancel, RpcRequest } from "../rpc/protocol.js";
import { Candidate } from "./candidate.js";
import { groupName } from "./group-name.js";
import { heldLocks } from "./locks.js";
import { Membership } from "./membership.js";
import type { FromOwner } from "./protocol.js";
import { type CallResponse, ResumableCall } from "./resumable-call.js";

/** A call that has been in this many crashes may be their cause, and is not made again. */
const MAX_CRASHES = 2;

/** Loads the model in this tab. */
type Start = (request: LoadRequest, listeners: Listeners) => Promise<[Connection, ModelInfo]>;

/** Running replies and open sessions need the same weights and the same context length as before. */
function forTakeover(request: LoadRequest, { contextLength }: ModelInfo): LoadRequest {
  return {
    ...request,
    isTakeover: true,
    options: JSON.stringify({ ...JSON.parse(request.options), contextLength }),
  };
}

class SharedModelClient extends RpcClient {
  readonly #groupName: string;
  readonly #candidate: Candidate;
  readonly #calls = new Map<number, ResumableCall>();
  readonly #open = new AbortController();
  /** Unset while the tab is frozen or in the back/forward cache. */
  #membership: Membership | undefined;
  /** Set once `load` has resolved. */
  #firstInfo: ModelInfo | undefined;

  constructor(groupName: string, request: LoadRequest, start: Start) {
    super();
    this.#groupName = groupName;
    this.#candidate = new Candidate(
      groupName,
      (listeners) => start(this.#firstInfo ? forTakeover(request, this.#firstInfo) : request, listeners),
      (error) => this.#fail(error),
    );
    // These are sent to the document, and need not bubble.
    const options = { capture: true, signal: this.#open.signal };
    for (const type of ["freeze", "pagehide"]) addEventListener(type, () => this.#suspend(), options);
    for (const type of ["resume", "pageshow"]) addEventListener(type, () => this.#join(), options);
    this.#join();
  }

  /** Resolves once the owner has loaded the model. */
  async attach(listeners: Listeners): Promise<ModelInfo> {
    this.#firstInfo = await this.call("attach", null, listeners);
    return this.#firstInfo;
  }

  dispose(): Promise<void> {
    return this.#close(new MinnowError("disposed", "the model was disposed; load it again"));
  }

  protected send(message: RpcRequest | RpcCancel): void {
    const owner = this.#membership?.owner;
    if (message.type === "cancel") {
      this.#calls.delete(message.id);
      owner?.post(message);
      return;
    }
    const call = new ResumableCall(message);
    this.#calls.set(message.id, call);
    owner?.post(call.begin());
  }

  protected override setBusy(isBusy: boolean): void {
    this.#membership?.setWaiting(isBusy);
  }

  #join(): void {
    if (this.#membership) return;
    this.#membership = new Membership(this.#groupName, {
      onMessage: (message) => this.#receive(message),
      onSilence: () => this.#candidate.stand({ steal: true }),
      onError: (error) => this.#fail(error),
    });
    this.#membership.setWaiting(this.#calls.size > 0);
    this.#candidate.stand();
  }

  #leave(): void {
    this.#membership?.leave();
    this.#membership = undefined;
  }

  /** A tab that is about to freeze hands the model over, so that the others need not wait to notice. */
  #suspend(): void {
    this.#leave();
    this.#candidate.withdraw();
  }

  /** The cause may be this tab's alone, such as its headers, so the next tab makes its own attempt. */
  #fail(error: unknown): void {
    void this.#close(error instanceof MinnowError ? error : new MinnowError("internal", messageOf(error)));
  }

  async #close(reason: MinnowError): Promise<void> {
    if (this.closedError) return;
    this.closedError = reason;
    this.#open.abort();
    this.#leave();
    this.#calls.clear();
    this.rejectAll(reason);
    await this.#candidate.dispose();
  }

  #receive(message: FromOwner): void {
    switch (message.type) {
      case "connected":
        for (const call of this.#calls.values()) this.#membership?.owner?.post(call.begin());
        return;
      case "crashed":
        for (const [id, call] of this.#calls)
          if (++call.crashes >= MAX_CRASHES) this.#deliver({ ...message, type: "error", id });
        return;
      case "info":
        // An owner sends this before any result.
        if (this.#firstInfo && message.info.fingerprint !== this.#firstInfo.fingerprint)
          this.#fail(new MinnowError("disposed", "the model's file has changed; load it again"));
        else this.handleResponse(message);
        return;
      default:
        this.#deliver(message);
    }
  }

  #deliver(response: CallResponse): void {
    const ready = this.#calls.get(response.id)?.receive(response) ?? [];
    if (response.type === "result" || response.type === "error") this.#calls.delete(response.id);
    for (const message of ready) this.handleResponse(message);
  }
}

/** Joins the tabs that use this model. Where a page cannot reach other tabs, it loads a copy of its own. */
export async function startShared(
  request: LoadRequest,
  listeners: Listeners,
  start: Start,
): Promise<[RpcClient, ModelInfo]> {
  // An insecure context has no locks, and a sandboxed frame may not use them.
  if (!(await heldLocks().catch(() => undefined))) {
    const [connection, info] = await start(request, listeners);
    const reasons = [info.fallbackReason, "The page cannot use Web Locks, so the model is not shared."];
    return [connection, { ...info, fallbackReason: reasons.filter(Boolean).join(" ") }];
  }
  const name = await groupName(request, listeners);
  listeners.signal?.throwIfAborted();
  const client = new SharedModelClient(name, request, start);
  try {
    return [client, await client.attach(listeners)];
  } catch (error) {
    await client.dispose();
    throw error;
  }
}
