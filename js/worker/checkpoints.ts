// Makes a reply resumable in another worker. After each step it posts the reply's new tokens, and a request
// that comes with such tokens replays them before it samples more.

import type { Checkpoint, FromWorker } from "../rpc/protocol.js";
import type { Engine } from "../wasm/plain.js";

export class Checkpoints {
  readonly #engine: Engine;
  readonly #post: (message: FromWorker) => void;
  /** By request id: how many of the reply's tokens the page has. */
  readonly #counts = new Map<number, number>();

  constructor(engine: Engine, post: (message: FromWorker) => void) {
    this.#engine = engine;
    this.#post = post;
  }

  /** Call it straight after the request has started. Returns messages, as `Engine.step` does. */
  resume(id: number, { seed, createdAt, tokens }: Checkpoint): string {
    this.#engine.identify(id, seed, Math.floor(createdAt / 1000));
    this.#counts.set(id, tokens.length);
    return this.#engine.replay(id, seed, Uint32Array.from(tokens));
  }

  /** Call it once a step's messages have been posted, so that each checkpoint follows the events it covers. */
  postNew(): void {
    for (const [id, count] of this.#counts) {
      const tokens = this.#engine.generatedTokens(id, count);
      if (!tokens) this.#counts.delete(id);
      else if (tokens.length > 0) {
        this.#counts.set(id, count + tokens.length);
        this.#post({ type: "checkpoint", id, tokens: Array.from(tokens) });
      }
    }
  }
}
