// Steps the engine while it has work, and returns to the event loop now and then so that messages get in.

import type { FromWorker, Methods } from "../protocol.js";
import { system } from "../system.js";
import type { ModelInfo, Reply } from "../types.js";
import type { Engine } from "../wasm/plain.js";
import { toMinnowError } from "./failure.js";
import { Grammars } from "./grammars.js";
import { recentInput, startOfText } from "./input-limit.js";
import type { Loaded } from "./loading.js";
import { scheduler } from "./scope.js";

/** A message waits about this long. Each return to the event loop leaves the helpers idle for a moment. */
const TURN_MS = 40;

/** A step this long is worth a pause, in which the page can have a core. */
const LONG_STEP_MS = 5;
const PAUSE_MS = 0.02;

/** A device that is lost this often without giving a token is not asked for again. */
const MAX_LOSSES = 3;

type Message = Extract<FromWorker, { id: number }> | { type: "lost" } | { type: "copied"; id: number };

export class Driver {
  readonly engine: Engine;
  readonly memory: WebAssembly.Memory;
  readonly #loaded: Loaded;
  readonly #post: (message: FromWorker) => void;
  readonly #takeTurnSoon: () => void;
  readonly #streaming = new Set<number>();
  /** How many messages a request lost before the engine saw it. */
  readonly #dropped = new Map<number, number>();
  readonly #awaitingGrammars = new Set<number>();
  /** While their module is being fetched. */
  #grammars: Promise<void> | undefined;
  readonly #copies = new Map<number, () => void>();
  /** Something to sleep on, if the threads fill every core. */
  readonly #sleepCell: Int32Array | undefined;
  /** Whether a turn is due, or under way. */
  #isScheduled = false;
  #losses = 0;
  /** Whether the last loss has been made good. */
  #hasDevice = true;
  #isDisposed = false;

  constructor(loaded: Loaded, post: (message: FromWorker) => void, crash: (error: unknown) => void) {
    this.engine = loaded.engine;
    this.memory = loaded.memory;
    this.#loaded = loaded;
    this.#post = post;
    const { threads } = loaded.info();
    if (threads > 1 && threads >= system().hardwareConcurrency)
      this.#sleepCell = new Int32Array(new SharedArrayBuffer(4));
    this.#takeTurnSoon = scheduler(() => this.#takeTurn().catch((error) => this.#isDisposed || crash(error)));
  }

  info(): ModelInfo {
    return this.#loaded.info();
  }

  async start(id: number, request: Methods["generate"][0]): Promise<void> {
    const [input, dropped] = recentInput(this.engine, request.input, request.options);
    if (this.engine.start(id, input, request.options, request.endpoint)) {
      if (dropped > 0) this.#dropped.set(id, dropped);
      if (request.streams) this.#streaming.add(id);
      return this.#wake();
    }
    this.#awaitingGrammars.add(id);
    this.#grammars ??= Grammars.load()
      .then((grammars) => void (this.#isDisposed || this.engine.useGrammars(grammars)))
      .finally(() => {
        this.#grammars = undefined;
      });
    let isWanted: boolean;
    try {
      await this.#grammars;
    } finally {
      isWanted = this.#awaitingGrammars.delete(id);
    }
    if (isWanted && !this.#isDisposed) return this.start(id, request);
  }

  /** `begin` queues the saving or restoring of a cache. Resolves when that has ended, well or not. */
  copy(id: number, begin: (engine: Engine) => void): Promise<void> {
    if (this.#isDisposed) return Promise.resolve();
    begin(this.engine);
    this.#wake();
    return new Promise((resolve) => this.#copies.set(id, resolve));
  }

  embed(id: number, { text, options }: Methods["embed"][0]): void {
    this.engine.startEmbedding(id, startOfText(this.engine, text), options);
    this.#wake();
  }

  #wake(): void {
    this.#loaded.bell.ring();
    this.#schedule();
  }

  cancel(id: number): void {
    this.engine.cancel(id);
    this.#streaming.delete(id);
    this.#dropped.delete(id);
    this.#awaitingGrammars.delete(id);
    // The work that the turn is waiting for may have been dropped.
    this.#loaded.bell.ring();
  }

  dispose(): void {
    this.#isDisposed = true;
    this.engine.dispose();
  }

  #schedule(): void {
    if (this.#isScheduled || this.engine.isIdle()) return;
    this.#isScheduled = true;
    this.#takeTurnSoon();
  }

  async #takeTurn(): Promise<void> {
    const end = performance.now() + TURN_MS;
    while (!this.#isDisposed && !this.engine.isIdle() && performance.now() < end) {
      const began = performance.now();
      const messages = JSON.parse(this.engine.step()) as Message[];
      // Otherwise the page waits for the system's next time slice, and text arrives unevenly.
      if (this.#deliver(messages) && this.#sleepCell && performance.now() - began > LONG_STEP_MS)
        Atomics.wait(this.#sleepCell, 0, 0, PAUSE_MS);
      if (messages.some((message) => message.type === "lost")) await this.#recover();
      else if (this.engine.isWaiting()) await this.#loaded.bell.next();
    }
    this.#isScheduled = false;
    if (!this.#isDisposed) this.#schedule();
  }

  /** Returns whether the page got any. */
  #deliver(messages: Message[]): boolean {
    let hasPosted = false;
    for (const message of messages) {
      if (message.type === "lost") continue;
      if (message.type === "copied") {
        this.#copies.get(message.id)?.();
        this.#copies.delete(message.id);
        continue;
      }
      this.#losses = 0;
      if (message.type === "result" || message.type === "error") this.#end(message);
      else if (("text" in message && message.text === "") || !this.#streaming.has(message.id)) continue;
      this.#post(message);
      hasPosted = true;
    }
    return hasPosted;
  }

  #end(message: Extract<Message, { type: "result" | "error" }>): void {
    const dropped = this.#dropped.get(message.id);
    if (dropped && message.type === "result") {
      const reply = message.value as Reply;
      reply.droppedMessages = dropped + (reply.droppedMessages ?? 0);
    }
    this.#dropped.delete(message.id);
    this.#streaming.delete(message.id);
  }

  async #recover(): Promise<void> {
    if (this.#hasDevice) this.#post({ type: "device-lost" });
    this.#hasDevice = false;
    try {
      await this.#loaded.rebuild(
        ++this.#losses < MAX_LOSSES ? undefined : "the GPU device is lost again and again",
      );
      this.#hasDevice = true;
      this.#post({ type: "info", info: this.#loaded.info() });
    } catch (thrown) {
      const error = toMinnowError(thrown);
      if (!error) throw thrown;
      this.#deliver(JSON.parse(this.engine.abandon(error.message)) as Message[]);
    }
  }
}
