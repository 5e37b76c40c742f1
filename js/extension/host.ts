// The offscreen document's side: one model, for every part of the extension that connects.

import type { Listeners } from "../caller.js";
import { type ErrorCode, MinnowError, messageOf } from "../errors.js";
import { LazyModel } from "../lazy.js";
import { callerOf } from "../model.js";
import { isNamed } from "../opfs.js";
import type { Answer, Call, Cancel, Methods } from "../protocol.js";
import { sendRequest } from "../requests.js";
import type { LoadOptions, ModelSource } from "../types.js";
import { PORT_NAME } from "./client.js";

/** A content script shares a process with its page, so it gets nothing that reads or writes storage. */
const FOR_ALL: (keyof Methods)[] = [
  ...(["attach", "generate", "embed", "textsToEmbed", "embeddingsReply"] as const),
  ...(["tokenize", "detokenize", "countTokens", "stats"] as const),
];
const FOR_OWN_PAGES: (keyof Methods)[] = [...FOR_ALL, "appendHistory", "restoreCache", "saveCache"];

export interface Host {
  /** Frees the model. The next request loads it again. */
  unload(): Promise<void>;
}

function codeOf(error: unknown): ErrorCode {
  if (error instanceof MinnowError) return error.code;
  // `unload` aborts a load that is under way.
  return isNamed(error, "AbortError") ? "disposed" : "internal";
}

function serve(port: chrome.runtime.Port, lazy: LazyModel): void {
  const running = new Map<number, AbortController>();
  const allowed = port.sender?.url?.startsWith(chrome.runtime.getURL("")) ? FOR_OWN_PAGES : FOR_ALL;
  let toldInfo: unknown;
  const post = (answer: Answer) => {
    try {
      port.postMessage(answer);
    } catch {
      // The client has gone, and `onDisconnect` is about to say so.
    }
  };

  async function run({ type, id, argument }: Call, signal: AbortSignal): Promise<unknown> {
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
    const caller = callerOf(model);
    if (!caller) throw new MinnowError("invalid-argument", "the host's loader must give a model from `load`");
    try {
      return await (type === "generate"
        ? sendRequest(caller, argument, listeners)
        : caller.call(type, argument, listeners));
    } finally {
      if (model.info !== toldInfo) post({ type: "info", info: model.info });
      toldInfo = model.info;
    }
  }

  port.onMessage.addListener((message: Call | Cancel) => {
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
