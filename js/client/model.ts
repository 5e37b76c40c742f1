// Builds the public `Model` object on an RPC client.

import { invalidArgument, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { onDemand } from "./on-demand.js";
import { openAiMethods } from "./openai.js";
import { askAboutPrompt, generate } from "./requests.js";
import { classify, score } from "./scores.js";
import { embed, rerank } from "./search.js";
import { openSession } from "./session.js";
import { createStream } from "./stream.js";
import type { LiveText, Model, ModelInfo } from "./types.js";

const rpcClients = new WeakMap<Model, RpcClient>();

/** Returns `undefined` for a `Model` that the package did not create. */
export function rpcClientOf(model: Model): RpcClient | undefined {
  return rpcClients.get(model);
}

/** The methods do not use `this`, so they work through a framework's reactive proxy, or when destructured. */
export function createModel(rpc: RpcClient, firstInfo: ModelInfo): Model {
  let info = Object.freeze(firstInfo);
  rpc.onInfo = (next) => {
    info = Object.freeze(next);
  };
  // Otherwise `listen` would miss what is said while its code is fetched. It reports any failure itself.
  if (info.inputs.includes("audio")) onDemand.speech().catch(() => undefined);
  let disposed: Promise<void> | undefined;
  const dispose = () => {
    disposed ??= rpc.dispose();
    return disposed;
  };

  const model: Model = {
    ...openAiMethods(rpc),
    get info() {
      return info;
    },
    generate: (input, options) => generate(rpc, input, options),
    stream: (input, options) => createStream((stream) => generate(rpc, input, options, stream)),
    session: (options) => openSession({ rpc, contextLength: info.contextLength }, options),
    embed: (texts, options) => embed(rpc, texts, options),
    rerank: (query, documents, options) => rerank(rpc, query, documents, options),
    transcribe: async (audio, options) => (await onDemand.speech()).transcribe(rpc, audio, options),
    listen: (audio, options) =>
      createStream<void, LiveText>(async (stream) =>
        (await onDemand.speech()).listen(rpc, audio, options, stream),
      ),
    async tokenize(text, options) {
      if (typeof text !== "string") throw invalidArgument("the text must be a string");
      return rpc.call("tokenize", { text, options: toJson(options) });
    },
    detokenize: async (tokens) => rpc.call("detokenize", toJson(tokens)),
    countTokens: (input, options) => askAboutPrompt(rpc, "countTokens", input, options),
    renderPrompt: (input, options) => askAboutPrompt(rpc, "renderPrompt", input, options),
    classify: (input, labels, options) => classify(rpc, input, labels, options),
    score: (input, continuations, options) => score(rpc, input, continuations, options),
    stats: () => rpc.call("stats", null),
    dispose,
    [ASYNC_DISPOSE]: dispose,
  };
  rpcClients.set(model, rpc);
  return model;
}
