// Steps the engine while it has work, and returns to the event loop now and then so that messages get in.

import type { FromWorker, Methods } from "../protocol.js";
import type { Engine } from "../wasm/plain.js";

/** A message waits about this long. Each return to the event loop leaves the helpers idle for a moment. */
const TURN_MS = 40;

export class Driver {
  readonly engine: Engine;
  readonly memory: WebAssembly.Memory;
  readonly #post: (message: FromWorker) => void;
  /** Unlike a timer, a message to oneself is never delayed or throttled. */
  readonly #wakeUp = new MessageChannel();
  readonly #streaming = new Set<number>();
  #isScheduled = false;

  constructor(
    engine: Engine,
    memory: WebAssembly.Memory,
    post: (message: FromWorker) => void,
    crash: (error: unknown) => void,
  ) {
    this.engine = engine;
    this.memory = memory;
    this.#post = post;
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
    for (const message of JSON.parse(this.engine.step()) as Extract<FromWorker, { id: number }>[]) {
      if (message.type !== "text") this.#streaming.delete(message.id);
      else if (message.text === "" || !this.#streaming.has(message.id)) continue;
      this.#post(message);
    }
  }
}
