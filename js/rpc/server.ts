// The server side of the RPC protocol, for a page that shares its model with clients elsewhere.

import type { Progress } from "../client/types.js";
import { isDomException } from "../storage/opfs.js";
import type { Listeners } from "./client.js";
import { type ErrorCode, MinnowError, messageOf } from "./errors.js";
import type { RpcCancel, RpcRequest, RpcResponse } from "./protocol.js";

export interface ServedCall {
  /** For the call that does the work. They pass on its events, and abort it when the client does. */
  listeners: Listeners & { signal: AbortSignal };
  /** Reports the load that the call is waiting for. */
  onProgress(progress: Progress): void;
}

type Handler = (request: RpcRequest, call: ServedCall) => Promise<unknown>;

function codeOf(error: unknown): ErrorCode {
  if (error instanceof MinnowError) return error.code;
  // Unloading a model aborts a load that is under way.
  return isDomException(error, "AbortError") ? "disposed" : "internal";
}

/** Serves one client. */
export class RpcServer {
  readonly #post: (message: RpcResponse) => void;
  readonly #handle: Handler;
  readonly #running = new Map<number, AbortController>();

  constructor(post: (message: RpcResponse) => void, handle: Handler) {
    this.#post = post;
    this.#handle = handle;
  }

  receive(message: RpcRequest | RpcCancel): void {
    if (message.type === "cancel") this.#running.get(message.id)?.abort();
    else void this.#run(message);
  }

  /** Aborts the client's calls, and posts nothing more. */
  close(): void {
    for (const controller of this.#running.values()) controller.abort();
  }

  async #run(request: RpcRequest): Promise<void> {
    const { id } = request;
    const controller = new AbortController();
    const { signal } = controller;
    const post = (message: RpcResponse) => signal.aborted || this.#post(message);
    this.#running.set(id, controller);
    try {
      const value = await this.#handle(request, {
        listeners: { signal, onEvent: (event) => post({ ...event, id }) },
        onProgress: (progress) => post({ type: "progress", id, progress }),
      });
      post({ type: "result", id, value });
    } catch (error) {
      post({ type: "error", id, code: codeOf(error), message: messageOf(error) });
    } finally {
      this.#running.delete(id);
    }
  }
}
