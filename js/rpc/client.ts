// The client side of the RPC protocol: matches responses to requests by id, routes streamed events to their
// listeners, and cancels on abort. Subclasses supply the transport, which is a worker, another tab, or an
// extension's port.

import type { ModelObserver } from "../client/observer.js";
import type { ModelInfo, Progress, ToolCallPiece } from "../client/types.js";
import { MinnowError } from "./errors.js";
import type { RpcCancel, RpcMethods, RpcRequest, RpcResponse } from "./protocol.js";

export interface Listeners {
  signal?: AbortSignal | undefined;
  onText?: ((text: string) => void) | undefined;
  onReasoning?: ((text: string) => void) | undefined;
  onToolCall?: ((piece: ToolCallPiece) => void) | undefined;
  /** Gets a completion in OpenAI's shape, or each of its chunks. */
  onOpenAi?: ((value: unknown) => void) | undefined;
  onProgress?: ((progress: Progress) => void) | undefined;
  /** Gets each of the call's events as it came, for a server that passes them on to a client of its own. */
  onEvent?: ((event: RpcEvent) => void) | undefined;
}

/** Any message about a call, other than its result or its error. */
export type RpcEvent = Exclude<RpcResponse, { type: "result" | "error" | "info" }>;

interface Pending extends Listeners {
  resolve(value: unknown): void;
  reject(reason: unknown): void;
}

function dispatch(event: RpcEvent, listeners: Listeners): void {
  listeners.onEvent?.(event);
  if (event.type === "text") listeners.onText?.(event.text);
  else if (event.type === "reasoning") listeners.onReasoning?.(event.text);
  else if (event.type === "tool-call") listeners.onToolCall?.(event.piece);
  else if (event.type === "openai") listeners.onOpenAi?.(event.value);
  else if (event.type === "progress") listeners.onProgress?.(event.progress);
}

export abstract class RpcClient {
  /** Called when the model has been reloaded, as after a lost GPU device. */
  onInfo: ((info: ModelInfo) => void) | undefined;
  observer: ModelObserver | undefined;
  /** Where the workers that prepare audio come from. */
  assetsUrl: string | undefined;
  /** Set if saved sessions are unavailable in this context, to the reason. */
  noPersistenceReason: string | undefined;
  /** Set once the client is closed. Every later call rejects with it. */
  closedError: MinnowError | undefined;
  readonly #pending = new Map<number, Pending>();
  #nextId = 0;

  abstract dispose(): Promise<void>;
  protected abstract send(message: RpcRequest | RpcCancel): void;
  /** Called with whether any call is waiting for its response. */
  protected setBusy(_isBusy: boolean): void {}

  call<M extends keyof RpcMethods>(
    type: M,
    argument: RpcMethods[M][0],
    listeners: Listeners = {},
  ): Promise<RpcMethods[M][1]> {
    const { signal } = listeners;
    const id = this.#nextId++;
    const abort = () => {
      this.send({ type: "cancel", id });
      this.#take(id)?.reject(signal?.reason);
    };
    return new Promise<RpcMethods[M][1]>((resolve, reject) => {
      if (signal?.aborted) throw signal.reason;
      if (this.closedError) throw this.closedError;
      this.send({ type, id, argument } as RpcRequest);
      this.#pending.set(id, { ...listeners, resolve, reject });
      this.setBusy(true);
      signal?.addEventListener("abort", abort);
    }).finally(() => signal?.removeEventListener("abort", abort));
  }

  protected rejectAll(reason: MinnowError): void {
    for (const id of this.#pending.keys()) this.#take(id)?.reject(reason);
  }

  #take(id: number): Pending | undefined {
    const pending = this.#pending.get(id);
    if (this.#pending.delete(id)) this.setBusy(this.#pending.size > 0);
    return pending;
  }

  protected handleResponse(message: RpcResponse): void {
    if (message.type === "info") {
      this.onInfo?.(message.info);
      this.observer?.rebuilt(message.info);
      return;
    }
    const pending = this.#pending.get(message.id);
    try {
      if (message.type === "result") this.#take(message.id)?.resolve(message.value);
      else if (message.type === "error")
        this.#take(message.id)?.reject(new MinnowError(message.code, message.message));
      else if (pending) dispatch(message, pending);
    } catch (thrown) {
      // Reported as uncaught, as an event listener's error is. The call goes on.
      queueMicrotask(() => {
        throw thrown;
      });
    }
  }
}
