// Starts a worker: from the page's origin or another, from the copy that is embedded in a bundle, under
// Trusted Types, or as a worker thread in Node.

import { isNode, node } from "../node/builtins.js";
import { messageOf } from "./errors.js";
import { COPY_ASSETS, StartWatcher } from "./start-failure.js";
import { findScript, type WorkerScript } from "./worker-script.js";

export interface Thread {
  postMessage(message: unknown): void;
  terminate(): void;
  /** In Node, only a busy worker keeps the process alive. */
  setBusy(isBusy: boolean): void;
}

export interface ThreadListeners<Message> {
  onMessage(message: Message): void;
  /** Before the worker's first message, `detail` says why it did not start, and what to do. */
  onError(detail: string): void;
}

interface Policy {
  createScriptURL(url: string): string;
}

let policy: Policy | undefined;

function construct({ url, options }: WorkerScript): Worker {
  try {
    return new Worker(url, options);
  } catch (error) {
    const { trustedTypes } = globalThis as {
      trustedTypes?: { createPolicy(name: string, rules: Policy): Policy };
    };
    if (!(error instanceof TypeError) || !trustedTypes) throw error;
    try {
      policy ??= trustedTypes.createPolicy("minnow", { createScriptURL: (given) => given });
    } catch {
      throw new Error('the page\'s Content-Security-Policy must allow "minnow" in trusted-types');
    }
    return new Worker(policy.createScriptURL(`${url}`), options);
  }
}

/** Blob URLs, by their script's text. All of a page's workers share one. */
const blobUrls = new Map<string, string>();

function constructFromText(text: string, options: WorkerOptions | undefined): Worker {
  const url = blobUrls.get(text) ?? URL.createObjectURL(new Blob([text], { type: "text/javascript" }));
  blobUrls.set(text, url);
  return construct({ url, options });
}

async function createWorker(script: WorkerScript | undefined): Promise<Worker> {
  if (!script) {
    const { readEmbedded, serveEmbedded } = await import("../embedded/page.js");
    return serveEmbedded(constructFromText(await readEmbedded("worker/main.js"), { type: "module" }));
  }
  const url = new URL(script.url, location.href);
  if (!/^https?:/.test(url.protocol) || url.origin === location.origin) return construct(script);
  // A worker must come from the page's origin, but it may then import from another.
  const quoted = JSON.stringify(url);
  const loader = script.options?.type === "module" ? `import ${quoted};` : `importScripts(${quoted});`;
  return constructFromText(loader, script.options);
}

function inBrowser<Message>(
  { onMessage, onError }: ThreadListeners<Message>,
  script: WorkerScript | undefined,
): Thread {
  const watcher = new StartWatcher();
  let hasAnswered = false;
  const fail = (message: string) => {
    if (hasAnswered) onError(message || "it failed");
    else void watcher.explain(script && new URL(script.url, location.href), message).then(onError);
  };
  const creating = createWorker(script).then(
    (worker) => {
      worker.onmessage = ({ data }) => {
        hasAnswered = true;
        watcher.stop();
        onMessage(data);
      };
      worker.onmessageerror = () => fail("a message from it was lost");
      worker.onerror = (event) => {
        event.preventDefault();
        fail(event.message);
      };
      return worker;
    },
    (error: unknown) => void fail(messageOf(error)),
  );
  return {
    postMessage(message) {
      creating.then((worker) => worker?.postMessage(message)).catch((error) => fail(messageOf(error)));
    },
    terminate() {
      watcher.stop();
      void creating.then((worker) => worker?.terminate());
    },
    setBusy() {},
  };
}

function inNode<Message>(
  { onMessage, onError }: ThreadListeners<Message>,
  script: WorkerScript | undefined,
): Thread {
  const advice = `keep minnow-llm out of the server's bundle, as Next's serverExternalPackages does, or ${COPY_ASSETS}`;
  if (!script) throw new Error(`a bundler has left its files behind; ${advice}`);
  const path = node().getBuiltinModule("node:url").fileURLToPath(`${script.url}`);
  if (!node().getBuiltinModule("node:fs").existsSync(path)) throw new Error(`${path} is missing; ${advice}`);
  // The program's own flags, such as --input-type, may not suit a file.
  const worker = new (node().getBuiltinModule("node:worker_threads").Worker)(path, { execArgv: [] });
  worker.on("message", onMessage).on("error", (error) => onError(error.message));
  worker
    .on("messageerror", () => onError("a message from it was lost"))
    .on("exit", () => onError("it ended"));
  worker.unref();
  return {
    postMessage: (message) => worker.postMessage(message),
    terminate: () => void worker.terminate(),
    setBusy: (isBusy) => (isBusy ? worker.ref() : worker.unref()),
  };
}

export function spawn<Message>(assetsUrl: string | undefined, listeners: ThreadListeners<Message>): Thread {
  return (isNode() ? inNode : inBrowser)(listeners, findScript(assetsUrl));
}
