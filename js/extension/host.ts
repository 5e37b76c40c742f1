// The offscreen document's side: an RPC server that shares one model between all the parts of the extension.

import { LazyModel } from "../client/lazy-model.js";
import { rpcClientOf } from "../client/model.js";
import { sendRequest } from "../client/requests.js";
import type { LoadOptions, ModelSource } from "../client/types.js";
import { MinnowError } from "../rpc/errors.js";
import { fromDataUrl } from "../rpc/images.js";
import type { RpcCancel, RpcMethods, RpcRequest, RpcResponse } from "../rpc/protocol.js";
import { RpcServer, type ServedCall } from "../rpc/server.js";
import { PORT_NAME } from "./client.js";

/** A content script shares a process with its page, so it gets nothing that reads or writes storage. */
const PUBLIC_METHODS: (keyof RpcMethods)[] = [
  ...(["attach", "generate", "pool", "search", "route", "errorResponse"] as const),
  ...(["tokenize", "detokenize", "countTokens", "renderPrompt", "score", "stats"] as const),
  ...(["isProjectorPending", "transcribe", "speechOptions", "speechResponse"] as const),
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

function serve(port: chrome.runtime.Port, lazy: LazyModel): void {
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

  async function run(
    { type, argument }: RpcRequest,
    { listeners, onProgress }: ServedCall,
  ): Promise<unknown> {
    if (!allowed.includes(type))
      throw new MinnowError("invalid-argument", `this client may not call ${type}`);
    const model = await lazy.get({ signal: listeners.signal, onProgress });
    const rpc = rpcClientOf(model);
    if (!rpc) throw new MinnowError("invalid-argument", "the host's loader must give a model from `load`");
    try {
      if (type === "transcribe") {
        const samples = new Float32Array(await fromDataUrl(`${argument.samples}`).arrayBuffer());
        return await rpc.call(type, { ...argument, samples }, listeners);
      }
      return await (type === "generate"
        ? sendRequest(rpc, argument, listeners)
        : rpc.call(type, argument, listeners));
    } finally {
      if (model.info !== lastSentInfo) post({ type: "info", info: model.info });
      lastSentInfo = model.info;
    }
  }

  const server = new RpcServer(post, run);
  port.onMessage.addListener((message: RpcRequest | RpcCancel) => server.receive(message));
  port.onDisconnect.addListener(() => server.close());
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
