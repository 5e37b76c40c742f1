// Calls to an engine that is somewhere else: in a worker, or in another page of an extension.

import { MinnowError } from "./errors.js";
import type { Watch } from "./observer.js";
import type { Answer, Call, Cancel, Methods } from "./protocol.js";
import type { ModelInfo, Progress, ToolCallPiece } from "./types.js";

export interface Listeners {
  signal?: AbortSignal | undefined;
  onText?: ((text: string) => void) | undefined;
  onReasoning?: ((text: string) => void) | undefined;
  onToolCall?: ((piece: ToolCallPiece) => void) | undefined;
  /** Gets a completion in OpenAI's shape, or each of its chunks. */
  onOpenAi?: ((value: unknown) => void) | undefined;
  onProgress?: ((progress: Progress) => void) | undefined;
}

interface Pending extends Listeners {
  resolve(value: unknown): void;
  reject(reason: unknown): void;
}

export abstract class Caller {
  /** Hears when the model has been loaded again, as after a lost device. */
  onInfo: ((info: ModelInfo) => void) | undefined;
  watch: Watch | undefined;
  /** Why saved sessions cannot be used from here, if they cannot. */
  whyNotSaving: string | undefined;
  /** Set once no more calls are taken. */
  refusal: MinnowError | undefined;
  readonly #pending = new Map<number, Pending>();
  #nextId = 0;

  abstract dispose(): Promise<void>;
  protected abstract send(message: Call | Cancel): void;
  /** Hears whether any call is waiting for its answer. */
  protected setBusy(_isBusy: boolean): void {}

  call<M extends keyof Methods>(
    type: M,
    argument: Methods[M][0],
    listeners: Listeners = {},
  ): Promise<Methods[M][1]> {
    const { signal } = listeners;
    const id = this.#nextId++;
    const abort = () => {
      this.send({ type: "cancel", id });
      this.#take(id)?.reject(signal?.reason);
    };
    return new Promise<Methods[M][1]>((resolve, reject) => {
      if (signal?.aborted) throw signal.reason;
      if (this.refusal) throw this.refusal;
      this.send({ type, id, argument } as Call);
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

  protected hear(message: Answer): void {
    if (message.type === "info") {
      this.onInfo?.(message.info);
      this.watch?.rebuilt(message.info);
      return;
    }
    const pending = this.#pending.get(message.id);
    try {
      if (message.type === "result") this.#take(message.id)?.resolve(message.value);
      else if (message.type === "error")
        this.#take(message.id)?.reject(new MinnowError(message.code, message.message));
      else if (message.type === "progress") pending?.onProgress?.(message.progress);
      else if (message.type === "tool-call") pending?.onToolCall?.(message.piece);
      else if (message.type === "openai") pending?.onOpenAi?.(message.value);
      else (message.type === "text" ? pending?.onText : pending?.onReasoning)?.(message.text);
    } catch (thrown) {
      // Reported as uncaught, as an event listener's error is. The call goes on.
      queueMicrotask(() => {
        throw thrown;
      });
    }
  }
}
