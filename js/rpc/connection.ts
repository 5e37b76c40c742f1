// The RPC client for one model's workers: the engine's worker, and the helper threads of its thread pool.
// Every call settles, even if a worker crashes.

import { type Listeners, RpcClient } from "./client.js";
import { MinnowError, messageOf } from "./errors.js";
import type { FromWorker, RpcMethods, SharedModule, ToWorker } from "./protocol.js";
import { spawn, type Thread } from "./spawn.js";

/** A helper thread that has not started by then is given up, and the pool runs with fewer threads. */
const HELPER_START_MS = 15_000;

function cannotStart(detail: string): MinnowError {
  return new MinnowError("backend-unavailable", `Minnow's worker did not start: ${detail}`);
}

export class Connection extends RpcClient {
  /** Called once a crash has closed the connection. */
  onCrash: ((error: MinnowError) => void) | undefined;
  readonly #engine: Thread;
  readonly #helpers = new Set<Thread>();
  #hasAnswered = false;
  /** Whether the browser's shared memory has a lower maximum size than an unshared one. */
  hasSmallMemory = false;

  constructor(assetsUrl: string | undefined) {
    super();
    this.assetsUrl = assetsUrl;
    try {
      this.#engine = spawn<FromWorker>(assetsUrl, {
        onMessage: (message) => this.#receive(message),
        onError: (detail) => (this.#hasAnswered ? this.#crash(detail) : this.close(cannotStart(detail))),
      });
    } catch (cause) {
      throw cannotStart(messageOf(cause));
    }
  }

  /** Lets the helper threads exit first, since a browser is slow to terminate a worker that is blocked. */
  async dispose(): Promise<void> {
    const reason = new MinnowError("disposed", "the model was disposed; load it again");
    this.rejectAll(reason);
    const freed = this.call("dispose", null);
    this.closedError = reason;
    // If the worker has crashed, it is gone already.
    await freed.catch(() => undefined);
    this.close(reason);
  }

  close(reason: MinnowError): void {
    this.closedError ??= reason;
    for (const worker of [this.#engine, ...this.#helpers]) worker.terminate();
    this.#helpers.clear();
    this.rejectAll(reason);
  }

  #crash(detail: string, isOutOfMemory = false): void {
    const error = isOutOfMemory
      ? new MinnowError(
          "out-of-memory",
          "the engine ran out of memory, and has stopped; load a smaller model or context",
        )
      : new MinnowError("internal", `the engine crashed (${detail}); load the model again`);
    this.close(error);
    this.onCrash?.(error);
  }

  protected send(message: ToWorker): void {
    this.#engine.postMessage(message);
  }

  protected override setBusy(isBusy: boolean): void {
    this.#engine.setBusy(isBusy);
  }

  #receive(message: FromWorker): void {
    this.#hasAnswered = true;
    if (message.type === "start-helpers") void this.#startHelpers(message.count, message.shared);
    else if (message.type === "crashed") this.#crash(message.message, message.isOutOfMemory);
    else if (message.type === "small-memory") this.hasSmallMemory = true;
    else if (message.type === "device-lost") this.observer?.deviceLost();
    else if (message.type !== "helping") this.handleResponse(message);
  }

  /**
   * The page starts the helper threads, because a worker's own child workers do not start while it computes.
   */
  async #startHelpers(count: number, shared: SharedModule): Promise<void> {
    if (this.closedError) return;
    await Promise.allSettled(Array.from({ length: count }, () => this.#startHelper(shared)));
    this.send({ type: "helpers-started", count: this.#helpers.size });
  }

  #startHelper(shared: SharedModule): Promise<void> {
    return new Promise((resolve) => {
      let hasStarted: boolean | undefined;
      const settle = (outcome: boolean) => {
        hasStarted ??= outcome;
        clearTimeout(timer);
        if (!hasStarted && this.#helpers.delete(helper)) helper.terminate();
        resolve();
      };
      const helper = spawn<FromWorker>(this.assetsUrl, {
        // A helper's crash is fatal, since the engine would wait for ever for that helper's work.
        onMessage: (message) => (hasStarted ? this.#receive(message) : settle(message.type === "helping")),
        onError: (detail) => (hasStarted ? this.#crash(detail) : settle(false)),
      });
      const timer = setTimeout(settle, HELPER_START_MS, false);
      this.#helpers.add(helper);
      helper.postMessage({ type: "help", shared } satisfies ToWorker);
    });
  }
}

/** Starts a worker, makes one call, and terminates it. */
export async function callOnce<M extends keyof RpcMethods>(
  type: M,
  argument: RpcMethods[M][0],
  { assetsUrl, ...listeners }: Listeners & { assetsUrl?: string | undefined } = {},
): Promise<RpcMethods[M][1]> {
  const connection = new Connection(assetsUrl);
  try {
    return await connection.call(type, argument, listeners);
  } finally {
    connection.close(new MinnowError("disposed", "the work is done"));
  }
}
