// Hosts the grammar compiler (llguidance, for constrained decoding), which is a wasm module of its own. The
// engine calls the public methods by name. After a trap, the instance is replaced.

import { messageOf } from "../rpc/errors.js";
import { compile } from "./module.js";

type MatcherCall = "allows" | "accept" | "release";
type JsonCall = "observe" | "validate";
type Call = MatcherCall | JsonCall | "learn" | "compile" | "mask" | "forced";

/** A negative result is a failure, whose message is in the buffer. */
type Exports = Record<Call, (id: number, argument: number) => number> & {
  memory: WebAssembly.Memory;
  resize(bytes: number): void;
  address(): number;
  length(): number;
};

export class Grammars {
  needsVocabulary = true;
  readonly #module: WebAssembly.Module;
  #instance: Exports | undefined;
  #nextId = 0;

  private constructor(module: WebAssembly.Module) {
    this.#module = module;
  }

  static async load(): Promise<Grammars> {
    return new Grammars(await compile(new URL("../wasm/grammar.wasm", import.meta.url)));
  }

  get #exports(): Exports {
    const imports = { env: { now: () => performance.now() } };
    this.#instance ??= new WebAssembly.Instance(this.#module, imports).exports as Exports;
    return this.#instance;
  }

  #buffer(): Uint8Array {
    const { memory, address, length } = this.#exports;
    return new Uint8Array(memory.buffer, address() >>> 0, length());
  }

  #call(name: Call, id: number, argument: number, input?: Uint8Array): number {
    let result: number;
    try {
      if (input) {
        this.#exports.resize(input.length);
        this.#buffer().set(input);
      }
      result = this.#exports[name](id, argument);
    } catch (trap) {
      this.#instance = undefined;
      this.needsVocabulary = true;
      throw new Error(`the schema, regex or grammar is too large or too complex (${messageOf(trap)})`);
    }
    if (result < 0) throw new Error(new TextDecoder().decode(this.#buffer()));
    return result;
  }

  learn(vocabulary: Uint8Array): void {
    this.#call("learn", 0, 0, vocabulary);
    this.needsVocabulary = false;
  }

  compile(grammar: string): number {
    const id = this.#nextId++;
    this.#call("compile", id, 0, new TextEncoder().encode(grammar));
    return id;
  }

  ask(name: MatcherCall, id: number, token: number): number {
    return this.#call(name, id, token);
  }

  tell(name: JsonCall, id: number, schema: number, json: string): void {
    this.#call(name, id, schema, new TextEncoder().encode(json));
  }

  forcedText(id: number): string {
    this.#call("forced", id, 0);
    return new TextDecoder().decode(this.#buffer());
  }

  mask(id: number): Uint32Array {
    this.#call("mask", id, 0);
    return new Uint32Array(this.#buffer().slice().buffer);
  }
}
