// Steps the engine while it has work, and returns to the event loop now and then so that messages get in.

import type { FromWorker, Methods } from "../protocol.js";
import type { Engine } from "../wasm/plain.js";
import type { Loaded } from "./loading.js";

/** A message waits about this long. Each return to the event loop leaves the helpers idle for a moment. */
const TURN_MS = 40;

/** A step this long is worth a pause, in which the page can have a core. */
const LONG_STEP_MS = 5;
const PAUSE_MS = 0.02;

export class Driver {
  readonly engine: Engine;
  readonly memory: WebAssembly.Memory;
  readonly #post: (message: FromWorker) => void;
  /** Unlike a timer, a message to oneself is never delayed or throttled. */
  readonly #wakeUp = new MessageChannel();
  readonly #streaming = new Set<number>();
  /** Something to sleep on, if the threads fill every core. */
  readonly #sleepCell: Int32Array | undefined;
  #isScheduled = false;

  constructor(
    { engine, memory, info }: Loaded,
    post: (message: FromWorker) => void,
    crash: (error: unknown) => void,
  ) {
    this.engine = engine;
    this.memory = memory;
    this.#post = post;
    if (info.threads > 1 && info.threads >= navigator.hardwareConcurrency)
      this.#sleepCell = new Int32Array(new SharedArrayBuffer(4));
    this.#wakeUp.port1.onmessage = () => {
      try {
        this.#takeTurn();
      } catch (error) {
        crash(error);
      }
    };
  }

  start(id: number, { input, options, streams }: Methods["generate"][0]): void {
    this.engine.start(id, input, options);
    if (streams) this.#streaming.add(id);
    this.#schedule();
  }

  cancel(id: number): void {
    this.engine.cancel(id);
    this.#streaming.delete(id);
  }

  dispose(): void {
    this.#wakeUp.port1.onmessage = null;
    this.engine.dispose();
  }

  #schedule(): void {
    if (this.#isScheduled || this.engine.isIdle()) return;
    this.#isScheduled = true;
    this.#wakeUp.port2.postMessage(null);
  }

  #takeTurn(): void {
    this.#isScheduled = false;
    const end = performance.now() + TURN_MS;
    do this.#step();
    while (!this.engine.isIdle() && performance.now() < end);
    this.#schedule();
  }

  #step(): void {
    const began = performance.now();
    let hasPosted = false;
    for (const message of JSON.parse(this.engine.step()) as Extract<FromWorker, { id: number }>[]) {
      if (message.type !== "text") this.#streaming.delete(message.id);
      else if (message.text === "" || !this.#streaming.has(message.id)) continue;
      this.#post(message);
      hasPosted = true;
    }
    // Otherwise the page waits for the system's next time slice, and text arrives unevenly.
    if (this.#sleepCell && hasPosted && performance.now() - began > LONG_STEP_MS)
      Atomics.wait(this.#sleepCell, 0, 0, PAUSE_MS);
  }
}
