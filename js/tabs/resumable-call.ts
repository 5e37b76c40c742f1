// One call to the owner, which is made again to each new owner until it ends.
//
// Most methods are simply repeated. A reply goes on from its last checkpoint: the new owner replays those
// tokens, which give the same events again, and the ones that the app already has are skipped.

import type { Checkpoint, RpcRequest, RpcResponse } from "../rpc/protocol.js";

export type CallResponse = Exclude<RpcResponse, { type: "info" }>;

export class ResumableCall {
  /** How many engines have crashed while they ran it. */
  crashes = 0;
  readonly #request: RpcRequest;
  readonly #checkpoint: Checkpoint | undefined;
  /** The events since the last checkpoint. The next owner may sample other tokens, so the app must wait. */
  #held: CallResponse[] = [];
  #delivered = 0;
  #toSkip = 0;

  constructor(request: RpcRequest) {
    this.#request = request;
    if (request.type !== "generate") return;
    const seed = Math.floor(Math.random() * 2 ** 53);
    this.#checkpoint = { seed, createdAt: Date.now(), tokens: [] };
    this.#request = { ...request, argument: { ...request.argument, checkpoint: this.#checkpoint } };
  }

  /** Returns the request to send to a new owner. */
  begin(): RpcRequest {
    this.#held = [];
    this.#toSkip = this.#delivered;
    return this.#request;
  }

  /** Returns the responses that the app can have now. */
  receive(response: CallResponse): CallResponse[] {
    // Progress is no part of the reply. It comes before any checkpoint, and each owner reports its own.
    if (!this.#checkpoint || response.type === "progress") return [response];
    if (response.type === "result" || response.type === "error") return [...this.#held, response];
    if (response.type === "checkpoint") {
      this.#checkpoint.tokens.push(...response.tokens);
      this.#delivered += this.#held.length;
      return this.#held.splice(0);
    }
    if (this.#toSkip > 0) this.#toSkip--;
    else this.#held.push(response);
    return [];
  }
}
