import { invalid, splitOptions, toJson } from "./arguments.js";
import type { Connection } from "./connection.js";
import { embed } from "./embed.js";
import { createStream } from "./stream.js";
import type { GenerateOptions, Input, Model, ModelInfo, Reply } from "./types.js";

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

  async function generate(
    input: Input,
    options: GenerateOptions | undefined,
    stream?: { onText: (text: string) => void; controller: AbortController },
  ): Promise<Reply> {
    const [signal, rest] = splitOptions(options);
    const argument = { input: toJson(input), options: toJson(rest), streams: stream !== undefined };
    if (!stream) return connection.call("generate", argument, { signal });
    const abort = () => stream.controller.abort(signal?.reason);
    if (signal?.aborted) abort();
    signal?.addEventListener("abort", abort);
    try {
      return await connection.call("generate", argument, {
        signal: stream.controller.signal,
        onText: stream.onText,
      });
    } finally {
      signal?.removeEventListener("abort", abort);
    }
  }

  return {
    get info() {
      return info;
    },
    generate: (input, options) => generate(input, options),
    stream: (input, options) =>
      createStream((onText, controller) => generate(input, options, { onText, controller })),
    embed: (texts, options) => embed(connection, texts, options),
    async tokenize(text, options) {
      if (typeof text !== "string") throw invalid("the text must be a string");
      return connection.call("tokenize", { text, options: toJson(options) });
    },
    detokenize: async (tokens) => connection.call("detokenize", toJson(tokens)),
    countTokens: async (input) => connection.call("countTokens", toJson(input)),
    stats: () => connection.call("stats", null),
    dispose,
    // Where a browser lacks the symbol, compilers that lower `await using` look for this one.
    [(Symbol.asyncDispose ?? Symbol.for("Symbol.asyncDispose")) as typeof Symbol.asyncDispose]: dispose,
  };
}
