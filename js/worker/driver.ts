// The worker's main loop: steps the engine while it has work, and posts its output to the page. It runs in
// time slices, and yields to the event loop between them so that new requests and cancellations get in.

import type { ModelInfo, Progress, Reply } from "../client/types.js";
import type { AudioWindow, FromWorker, PromptArgument, RpcMethods } from "../rpc/protocol.js";
import { system } from "../storage/system.js";
import type { Engine } from "../wasm/plain.js";
import { callAudio } from "./audio.js";
import { Checkpoints } from "./checkpoints.js";
import { toMinnowError } from "./errors.js";
import { Grammars } from "./grammars.js";
import { ensureEachWithinLimit, ensureWithinLimit, trimOversizedInput, truncateText } from "./input-limit.js";
import type { Loaded } from "./loading.js";
import { scheduler } from "./platform.js";
import { Pictures, withOpenAiImages } from "./request-images.js";

/**
 * An incoming message waits at most about this long. Each yield leaves the helper threads idle for a moment.
 */
const TIME_SLICE_MS = 40;

/** After a step this long, the worker sleeps briefly so that the page can have a core. */
const LONG_STEP_MS = 5;
const PAUSE_MS = 0.02;

/** After this many GPU device losses with no output between them, no new device is requested. */
const MAX_DEVICE_LOSSES = 3;

type Message = Extract<FromWorker, { id: number }> | { type: "lost" } | { type: "copied"; id: number };

export class Driver {
  readonly engine: Engine;
  readonly memory: WebAssembly.Memory;
  readonly #loaded: Loaded;
  readonly #post: (message: FromWorker) => void;
  readonly #scheduleSlice: () => void;
  readonly #checkpoints: Checkpoints;
  readonly #streaming = new Set<number>();
  /** By request id: how many messages `trimOversizedInput` dropped before the engine saw the request. */
  readonly #dropped = new Map<number, number>();
  readonly #pictures: Pictures;
  /** The calls that wait for their pictures or audio, or for the grammar compiler. */
  readonly #waiting = new Set<number>();
  /** Set while the grammar compiler's module is being fetched. */
  #grammars: Promise<void> | undefined;
  readonly #kvTransfers = new Map<number, () => void>();
  /** A cell for `Atomics.wait`, if the threads occupy every core. */
  readonly #sleepCell: Int32Array | undefined;
  /** Whether a time slice is scheduled or running. */
  #isScheduled = false;
  #deviceLosses = 0;
  /** False from a device loss until the model has been reloaded. */
  #hasDevice = true;
  #isDisposed = false;

  constructor(loaded: Loaded, post: (message: FromWorker) => void, crash: (error: unknown) => void) {
    this.engine = loaded.engine;
    this.memory = loaded.memory;
    this.#loaded = loaded;
    this.#post = post;
    this.#checkpoints = new Checkpoints(this.engine, post);
    // Loading the projector may add to `fallbackReason`.
    this.#pictures = new Pictures(loaded, () => post({ type: "info", info: loaded.info() }));
    const { threads } = loaded.info();
    if (threads > 1 && threads >= system().hardwareConcurrency)
      this.#sleepCell = new Int32Array(new SharedArrayBuffer(4));
    this.#scheduleSlice = scheduler(() =>
      this.#runSlice().catch((error) => this.#isDisposed || crash(error)),
    );
  }

  info(): ModelInfo {
    return this.#loaded.info();
  }

  isProjectorPending(): boolean {
    return this.#loaded.isProjectorPending();
  }

  /** Resolves to `undefined` if the call is cancelled while it waits, or the model disposed. */
  async #wait<T>(id: number, work: (isWanted: () => boolean) => Promise<T>): Promise<T | undefined> {
    const isWanted = () => this.#waiting.has(id) && !this.#isDisposed;
    this.#waiting.add(id);
    try {
      const value = await work(isWanted);
      return isWanted() ? value : undefined;
    } finally {
      this.#waiting.delete(id);
    }
  }

  /**
   * Runs `use` once the call's images are ready, which with none is at once. `use` calls `stage` straight before
   * it gives the engine the input.
   */
  async withPictures<T>(
    id: number,
    request: PromptArgument,
    use: (stage: () => void) => T,
  ): Promise<Awaited<T> | undefined> {
    const report = (progress: Progress) => this.#post({ type: "progress", id, progress });
    const pictures = request.images?.length
      ? await this.#wait(id, (isWanted) => this.#pictures.prepare(request, isWanted, report))
      : [];
    if (!pictures) return undefined;
    return await use(() => {
      for (const picture of pictures) this.engine.addPicture(picture);
    });
  }

  /** Queues a generation request. If it needs the projector or the grammar compiler, that is fetched first. */
  start(id: number, given: RpcMethods["generate"][0]): Promise<void> {
    const request = given.endpoint ? withOpenAiImages(given) : given;
    return this.withPictures(id, request, (stage) => this.#start(id, request, stage));
  }

  async #start(id: number, request: RpcMethods["generate"][0], stage: () => void): Promise<void> {
    const [input, dropped] = trimOversizedInput(this.engine, request.input, request.options);
    stage();
    if (this.engine.start(id, input, request.options, request.endpoint)) {
      const replayed = request.checkpoint && this.#checkpoints.resume(id, request.checkpoint);
      if (dropped > 0) this.#dropped.set(id, dropped);
      if (request.streams) this.#streaming.add(id);
      if (replayed) this.#deliver(JSON.parse(replayed) as Message[]);
      return this.#wake();
    }
    this.#grammars ??= Grammars.load()
      .then((grammars) => void (this.#isDisposed || this.engine.useGrammars(grammars)))
      .finally(() => {
        this.#grammars = undefined;
      });
    const loading = this.#grammars;
    if (await this.#wait(id, () => loading.then(() => true))) return this.#start(id, request, stage);
  }

  /**
   * `begin` queues a save or a restore of a session's KV cache. Resolves when that has ended, even if it
   * failed.
   */
  transferKvCache(id: number, begin: (engine: Engine) => void): Promise<void> {
    if (this.#isDisposed) return Promise.resolve();
    begin(this.engine);
    this.#wake();
    return new Promise((resolve) => this.#kvTransfers.set(id, resolve));
  }

  pool(id: number, { query, texts, options, firstIndex }: RpcMethods["pool"][0]): void {
    const cut = (text: string) => truncateText(this.engine, text);
    this.engine.startPooling(id, query && cut(query), texts.map(cut), options, firstIndex);
    this.#wake();
  }

  search(id: number, { endpoint, body }: RpcMethods["search"][0]): void {
    ensureEachWithinLimit(this.engine, body);
    this.engine.startSearch(id, endpoint, body);
    this.#wake();
  }

  score(id: number, request: RpcMethods["score"][0]): Promise<void> {
    const { texts, options, areLabels } = request;
    ensureWithinLimit(this.engine, texts);
    const [input] = trimOversizedInput(this.engine, request.input, options);
    return this.withPictures(id, request, (stage) => {
      stage();
      this.engine.startScoring(id, input, texts, options, areLabels);
      this.#wake();
    });
  }

  async transcribe(id: number, { samples, isLast, options, state }: AudioWindow): Promise<void> {
    const args = [Number(isLast), this.engine.melBins()];
    ensureWithinLimit(this.engine, options);
    const window = await this.#wait(id, () => callAudio({ name: "window", args, samples }));
    if (!window) return;
    this.engine.startWindow(id, window, options, state);
    this.#wake();
  }

  #wake(): void {
    this.#loaded.waker.wake();
    this.#schedule();
  }

  cancel(id: number): void {
    this.engine.cancel(id);
    this.#streaming.delete(id);
    this.#dropped.delete(id);
    this.#waiting.delete(id);
    // The GPU work that the loop is waiting for may have been dropped.
    this.#loaded.waker.wake();
  }

  dispose(): void {
    this.#isDisposed = true;
    this.engine.dispose();
  }

  #schedule(): void {
    if (this.#isScheduled || this.engine.isIdle()) return;
    this.#isScheduled = true;
    this.#scheduleSlice();
  }

  async #runSlice(): Promise<void> {
    const end = performance.now() + TIME_SLICE_MS;
    while (!this.#isDisposed && !this.engine.isIdle() && performance.now() < end) {
      const began = performance.now();
      const messages = JSON.parse(this.engine.step()) as Message[];
      const hasPosted = this.#deliver(messages);
      this.#checkpoints.postNew();
      // Without this pause, the page waits for the operating system to schedule it, and text arrives
      // unevenly.
      if (hasPosted && this.#sleepCell && performance.now() - began > LONG_STEP_MS)
        Atomics.wait(this.#sleepCell, 0, 0, PAUSE_MS);
      if (messages.some((message) => message.type === "lost")) await this.#recover();
      else if (this.engine.isWaiting()) await this.#loaded.waker.wait();
    }
    this.#isScheduled = false;
    if (!this.#isDisposed) this.#schedule();
  }

  /** Posts the engine's messages to the page. Returns whether any was posted. */
  #deliver(messages: Message[]): boolean {
    let hasPosted = false;
    for (const message of messages) {
      if (message.type === "lost") continue;
      if (message.type === "copied") {
        this.#kvTransfers.get(message.id)?.();
        this.#kvTransfers.delete(message.id);
        continue;
      }
      this.#deviceLosses = 0;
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
        ++this.#deviceLosses < MAX_DEVICE_LOSSES ? undefined : "the GPU device is lost again and again",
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
