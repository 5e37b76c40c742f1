// A `Model` whose RPC calls go through a `chrome.runtime` port to the offscreen document.

import * as imageFiles from "../client/image-files.js";
import { createModel } from "../client/model.js";
import { onDemand } from "../client/on-demand.js";
import type { LoadOptions, Model } from "../client/types.js";
import { splitOptions } from "../rpc/arguments.js";
import { RpcClient } from "../rpc/client.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { WithImages } from "../rpc/images.js";
import type { RpcCancel, RpcRequest, RpcResponse } from "../rpc/protocol.js";
import * as speech from "../speech/index.js";
import * as historyImages from "../storage/history-images.js";
import { ensureHost } from "./offscreen.js";

onDemand.imageFiles = async () => imageFiles;
onDemand.historyImages = async () => historyImages;
onDemand.speech = async () => speech;

export const PORT_NAME = "minnow-llm/1";

/**
 * Chrome stops a service worker after 30 seconds with no event or API call, and a long prefill can be silent
 * for longer.
 */
const KEEP_ALIVE_MS = 20_000;

/** A port carries only JSON, so images and samples cross it as data URLs. */
async function asJson(message: RpcRequest | RpcCancel): Promise<object> {
  if (message.type === "transcribe") {
    const samples = await imageFiles.toDataUrl(new Blob([message.argument.samples as BlobPart]));
    return { ...message, argument: { ...message.argument, samples } };
  }
  const argument = ("argument" in message && message.argument) as WithImages | null;
  if (!argument?.images?.length) return message;
  const images = [];
  for (const { id, image } of argument.images)
    images.push({ id, image: typeof image === "string" ? image : await imageFiles.toDataUrl(image) });
  return { ...message, argument: { ...argument, images } };
}

class PortRpcClient extends RpcClient {
  /** It is opened by the first call, and again by the first after it closes. */
  #port: Promise<chrome.runtime.Port> | undefined;
  /** Settles when the last message has been posted. A cancellation must not overtake its request. */
  #posted: Promise<unknown> | undefined;
  #keepAlive: ReturnType<typeof setInterval> | undefined;

  async #open(): Promise<chrome.runtime.Port> {
    await ensureHost();
    const port = chrome.runtime.connect({ name: PORT_NAME });
    port.onMessage.addListener((message: RpcResponse) => this.handleResponse(message));
    port.onDisconnect.addListener(() =>
      this.#handleDisconnect(chrome.runtime.lastError?.message ?? "it was closed"),
    );
    return port;
  }

  #handleDisconnect(cause: unknown): void {
    this.#port = undefined;
    const message = `the offscreen document is gone (${messageOf(cause)}); try again, and check that it calls hostModel`;
    this.rejectAll(cause instanceof MinnowError ? cause : new MinnowError("backend-unavailable", message));
  }

  protected send(message: RpcRequest | RpcCancel): void {
    this.#port ??= this.#open();
    const opening = this.#port;
    this.#posted = Promise.all([opening, asJson(message), this.#posted])
      .then(([port, json]) => port.postMessage(json))
      .catch((cause: unknown) => this.#port === opening && this.#handleDisconnect(cause));
  }

  protected override setBusy(isBusy: boolean): void {
    if (!isBusy) clearInterval(this.#keepAlive);
    const needsTimer = isBusy && typeof document === "undefined";
    this.#keepAlive = needsTimer
      ? (this.#keepAlive ?? setInterval(() => chrome.runtime.getPlatformInfo(), KEEP_ALIVE_MS))
      : undefined;
  }

  async dispose(): Promise<void> {
    this.closedError = new MinnowError("disposed", "the model was disposed; connect again");
    this.rejectAll(this.closedError);
    await this.#port?.then((port) => port.disconnect()).catch(() => undefined);
  }
}

/** Resolves once the host has loaded its model. Disposing of the result ends only this client's requests. */
export async function connectModel(options?: Pick<LoadOptions, "signal" | "onProgress">): Promise<Model> {
  const [signal, { onProgress }] = splitOptions(options);
  if (typeof chrome === "undefined" || !chrome.runtime?.id)
    throw new MinnowError(
      "backend-unavailable",
      "connectModel works only in an extension; elsewhere, use load",
    );
  const rpc = new PortRpcClient();
  if (!location.href.startsWith(chrome.runtime.getURL("")))
    rpc.noPersistenceReason = "a content script has its page's storage, and not the extension's";
  try {
    return createModel(rpc, await rpc.call("attach", null, { signal, onProgress }));
  } catch (error) {
    void rpc.dispose();
    throw error;
  }
}
