import { invalid, toJson } from "./arguments.js";
import type { Caller } from "./caller.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { embed } from "./embed.js";
import { openAiShapes } from "./openai.js";
import { generate } from "./requests.js";
import { resolveSchemas } from "./schemas.js";
import { openSession } from "./session.js";
import { createStream } from "./stream.js";
import type { Model, ModelInfo } from "./types.js";

const callers = new WeakMap<Model, Caller>();

export function callerOf(model: Model): Caller | undefined {
  return callers.get(model);
}

/** Its methods do not use `this`, so they work through a framework's proxy, or on their own. */
export function createModel(caller: Caller, firstInfo: ModelInfo): Model {
  let info = Object.freeze(firstInfo);
  caller.onInfo = (next) => {
    info = Object.freeze(next);
  };
  let disposed: Promise<void> | undefined;
  const dispose = () => {
    disposed ??= caller.dispose();
    return disposed;
  };

  const model: Model = {
    ...openAiShapes(caller),
    get info() {
      return info;
    },
    generate: (input, options) => generate(caller, input, options),
    stream: (input, options) => createStream((stream) => generate(caller, input, options, stream)),
    session: (options) => openSession({ caller, contextLength: info.contextLength }, options),
    embed: (texts, options) => embed(caller, texts, options),
    async tokenize(text, options) {
      if (typeof text !== "string") throw invalid("the text must be a string");
      return caller.call("tokenize", { text, options: toJson(options) });
    },
    detokenize: async (tokens) => caller.call("detokenize", toJson(tokens)),
    countTokens: async (input, options) =>
      caller.call("countTokens", {
        input: toJson(input),
        options: toJson(options && resolveSchemas(options)[0]),
      }),
    stats: () => caller.call("stats", null),
    dispose,
    [ASYNC_DISPOSE]: dispose,
  };
  callers.set(model, caller);
  return model;
}
