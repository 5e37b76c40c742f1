import { invalid, toJson } from "./arguments.js";
import type { Connection } from "./connection.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { embed } from "./embed.js";
import { generate } from "./requests.js";
import { openSession } from "./session.js";
import { createStream } from "./stream.js";
import type { Model, ModelInfo } from "./types.js";

/** Its methods do not use `this`, so they work through a framework's proxy, or on their own. */
export function createModel(connection: Connection, firstInfo: ModelInfo): Model {
  let info = Object.freeze(firstInfo);
  connection.onInfo = (next) => {
    info = Object.freeze(next);
  };
  let disposed: Promise<void> | undefined;
  const dispose = () => {
    disposed ??= connection.dispose();
    return disposed;
  };

  return {
    get info() {
      return info;
    },
    generate: (input, options) => generate(connection, input, options),
    stream: (input, options) => createStream((stream) => generate(connection, input, options, stream)),
    session: (options) => openSession(connection, options),
    embed: (texts, options) => embed(connection, texts, options),
    async tokenize(text, options) {
      if (typeof text !== "string") throw invalid("the text must be a string");
      return connection.call("tokenize", { text, options: toJson(options) });
    },
    detokenize: async (tokens) => connection.call("detokenize", toJson(tokens)),
    countTokens: async (input, options) =>
      connection.call("countTokens", { input: toJson(input), options: toJson(options) }),
    stats: () => connection.call("stats", null),
    dispose,
    [ASYNC_DISPOSE]: dispose,
  };
}
