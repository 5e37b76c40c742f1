// The offscreen document's side: an RPC server that shares one model between all the parts of the extension.

import { LazyModel } from "../client/lazy-model.js";
import { rpcClientOf } from "../client/model.js";
import { sendRequest } from "../client/requests.js";
import type { LoadOptions, ModelSource } from "../client/types.js";
import type { Listeners } from "../rpc/client.js";
import { type ErrorCode, MinnowError, messageOf } from "../rpc/errors.js";
import type { RpcCancel, RpcMethods, RpcRequest, RpcResponse } from "../rpc/protocol.js";
import { isDomException } from "../storage/opfs.js";
import { PORT_NAME } from "./client.js";

/** A content script shares a process with its page, so it gets nothing that reads or writes storage. */
const PUBLIC_METHODS: (keyof RpcMethods)[] = [
  ...(["attach", "generate", "embed", "textsToEmbed", "embeddingsReply"] as const),
  ...(["tokenize", "detokenize", "countTokens", "stats"] as const),
];
const EXTENSION_PAGE_METHODS: (keyof RpcMethods)[] = [
  ...PUBLIC_METHODS,
  "writeHistory",
  "restoreCache",
  "saveCache",
];

export interface Host {
  /** Frees the model. The next request loads it again. */
  unload(): Promise<void>;
}

function codeOf(error: unknown): ErrorCode {
  if (error instanceof MinnowError) return error.code;
  // `unload` aborts a load that is under way.
  return isDomException(error, "AbortError") ? "disposed" : "internal";
}

function serve(port: chrome.runtime.Port, lazy: LazyModel): void {
  const running = new Map<number, AbortController>();
  const allowed = port.sender?.url?.startsWith(chrome.runtime.getURL(""))
    ? EXTENSION_PAGE_METHODS
    : PUBLIC_METHODS;
  let lastSentInfo: unknown;
  const post = (answer: RpcResponse) => {
    try {
      port.postMessage(answer);
    } catch {
      // The client has gone, and `onDisconnect` is about to say so.
    }
  };

  async function run({ type, id, argument }: RpcRequest, signal: AbortSignal): Promise<unknown> {
    if (!allowed.includes(type))
      throw new MinnowError("invalid-argument", `this client may not call ${type}`);
    const listeners: Listeners = {
      signal,
      onText: (text) => post({ type: "text", id, text }),
      onReasoning: (text) => post({ type: "reasoning", id, text }),
      onToolCall: (piece) => post({ type: "tool-call", id, piece }),
      onOpenAi: (value) => post({ type: "openai", id, value }),
      onProgress: (progress) => post({ type: "progress", id, progress }),
    };
    const model = await lazy.get(listeners);
    const rpc = rpcClientOf(model);
    if (!rpc) throw new MinnowError("invalid-argument", "the host's loader must give a model from `load`");
    try {
      return await (type === "generate"
        ? sendRequest(rpc, argument, listeners)
        : rpc.call(type, argument, listeners));
    } finally {
      if (model.info !== lastSentInfo) post({ type: "info", info: model.info });
      lastSentInfo = model.info;
    }
  }

  port.onMessage.addListener((message: RpcRequest | RpcCancel) => {
    const { id } = message;
    if (message.type === "cancel") return running.get(id)?.abort();
    const controller = new AbortController();
    running.set(id, controller);
    const fail = (error: unknown) =>
      post({ type: "error", id, code: codeOf(error), message: messageOf(error) });
    void run(message, controller.signal)
      .then((value) => post({ type: "result", id, value }), fail)
      .finally(() => running.delete(id));
  });
  port.onDisconnect.addListener(() => {
    for (const controller of running.values()) controller.abort();
  });
}

/** Call it at the top of the offscreen document's script. The first client to connect starts the load. */
export function hostModel(source: ModelSource, options?: LoadOptions): Host {
  // A popup closes at any moment, and the download goes on without it.
  const lazy = new LazyModel(source, options, { outlivesCallers: true });
  chrome.runtime.onConnect.addListener((port) => {
    if (port.name === PORT_NAME) serve(port, lazy);
  });
  return { unload: () => lazy.unload() };
}
