// The page's end of one model's workers. Every call settles, whatever happens to them.

import { MinnowError, messageOf } from "./errors.js";
import type { Watch } from "./observer.js";
import type { Call, FromWorker, Methods, SharedModule, ToWorker } from "./protocol.js";
import type { ModelInfo, Progress, ToolCallPiece } from "./types.js";

/** A helper that has not started by then is done without. */
const HELPER_START_MS = 15_000;

export interface Listeners {
  signal?: AbortSignal | undefined;
  onText?: ((text: string) => void) | undefined;
  onReasoning?: ((text: string) => void) | undefined;
  onToolCall?: ((piece: ToolCallPiece) => void) | undefined;
  onProgress?: ((progress: Progress) => void) | undefined;
}

interface Pending extends Listeners {
  resolve(value: unknown): void;
  reject(reason: unknown): void;
}

function startWorker(): Worker {
  // Bundlers look for exactly this expression.
  return new Worker(new URL("./worker/main.js", import.meta.url), { type: "module" });
}

function cannotStart(detail: string): MinnowError {
  return new MinnowError(
    "backend-unavailable",
    `Minnow's worker did not start (${detail}); serve the package's dist folder from the page's origin, with ` +
      "the page's Cross-Origin-Embedder-Policy",
  );
}

export class Connection {
  /** Hears when the model has been loaded again, after a lost device. */
  onInfo: ((info: ModelInfo) => void) | undefined;
  watch: Watch | undefined;
  readonly #engine: Worker;
  readonly #helpers = new Set<Worker>();
  readonly #pending = new Map<number, Pending>();
  #nextId = 0;
  /** Set once no more calls are taken. */
  #refusal: MinnowError | undefined;

  constructor() {
    try {
      this.#engine = startWorker();
    } catch (cause) {
      throw cannotStart(messageOf(cause));
    }
    this.#engine.onmessage = ({ data }: MessageEvent<FromWorker>) => this.#receive(data);
    this.#engine.onmessageerror = () => this.#crash("a message from the worker was lost");
    this.#engine.onerror = (event) => {
      event.preventDefault();
      this.close(cannotStart(event.message || "its script did not load"));
    };
  }

  call<M extends keyof Methods>(
    type: M,
    argument: Methods[M][0],
    listeners: Listeners = {},
  ): Promise<Methods[M][1]> {
    const { signal } = listeners;
    const id = this.#nextId++;
    const abort = () => {
      this.#send({ type: "cancel", id });
      this.#take(id)?.reject(signal?.reason);
    };
    return new Promise<Methods[M][1]>((resolve, reject) => {
      if (signal?.aborted) throw signal.reason;
      if (this.#refusal) throw this.#refusal;
      this.#send({ type, id, argument } as Call);
      this.#pending.set(id, { ...listeners, resolve, reject });
      signal?.addEventListener("abort", abort);
    }).finally(() => signal?.removeEventListener("abort", abort));
  }

  /** Lets the helpers leave first: a browser is slow to end a worker that is blocked. */
  async dispose(): Promise<void> {
    const reason = new MinnowError("disposed", "the model was disposed; load it again");
    this.#rejectAll(reason);
    const freed = this.call("dispose", null);
    this.#refusal = reason;
    // If the worker has crashed, it is gone already.
    await freed.catch(() => undefined);
    this.close(reason);
  }

  close(reason: MinnowError): void {
    this.#refusal ??= reason;
    for (const worker of [this.#engine, ...this.#helpers]) worker.terminate();
    this.#helpers.clear();
    this.#rejectAll(reason);
  }

  #rejectAll(reason: MinnowError): void {
    for (const id of this.#pending.keys()) this.#take(id)?.reject(reason);
  }

  #crash(detail: string): void {
    this.close(new MinnowError("internal", `the engine crashed (${detail}); load the model again`));
  }

  #send(message: ToWorker): void {
    this.#engine.postMessage(message);
  }

  #take(id: number): Pending | undefined {
    const pending = this.#pending.get(id);
    this.#pending.delete(id);
    return pending;
  }

  #receive(message: FromWorker): void {
    switch (message.type) {
      case "result":
        this.#take(message.id)?.resolve(message.value);
        break;
      case "error":
        this.#take(message.id)?.reject(new MinnowError(message.code, message.message));
        break;
      case "text":
        this.#pending.get(message.id)?.onText?.(message.text);
        break;
      case "reasoning":
        this.#pending.get(message.id)?.onReasoning?.(message.text);
        break;
      case "tool-call":
        this.#pending.get(message.id)?.onToolCall?.(message.piece);
        break;
      case "progress":
        this.#pending.get(message.id)?.onProgress?.(message.progress);
        break;
      case "info":
        this.onInfo?.(message.info);
        this.watch?.rebuilt(message.info);
        break;
      case "device-lost":
        this.watch?.deviceLost();
        break;
      case "start-helpers":
        void this.#startHelpers(message.count, message.shared);
        break;
      case "crashed":
        this.#crash(message.message);
        break;
      case "helping":
        break;
    }
  }

  /** They start from the page, because a worker's own children do not start while it computes. */
  async #startHelpers(count: number, shared: SharedModule): Promise<void> {
    if (this.#refusal) return;
    await Promise.allSettled(Array.from({ length: count }, () => this.#startHelper(shared)));
    this.#send({ type: "helpers-started", count: this.#helpers.size });
  }

  async #startHelper(shared: SharedModule): Promise<void> {
    const helper = startWorker();
    this.#helpers.add(helper);
    let timer: ReturnType<typeof setTimeout> | undefined;
    const started = await new Promise<boolean>((resolve) => {
      timer = setTimeout(() => resolve(false), HELPER_START_MS);
      helper.onmessage = ({ data }: MessageEvent<FromWorker>) => resolve(data.type === "helping");
      helper.onerror = (event) => {
        event.preventDefault();
        resolve(false);
      };
      helper.postMessage({ type: "help", shared } satisfies ToWorker);
    });
    clearTimeout(timer);
    if (started) {
      // The engine would wait for ever for the share of a helper that has crashed.
      helper.onmessage = ({ data }: MessageEvent<FromWorker>) => this.#receive(data);
    } else {
      helper.terminate();
      this.#helpers.delete(helper);
    }
  }
}

/** Has a worker of its own do one thing. */
export async function callOnce<M extends keyof Methods>(
  type: M,
  argument: Methods[M][0],
  listeners?: Listeners,
): Promise<Methods[M][1]> {
  const connection = new Connection();
  try {
    return await connection.call(type, argument, listeners);
  } finally {
    connection.close(new MinnowError("disposed", "the work is done"));
  }
}
