// Starts a worker: from the page's origin or another, under Trusted Types, or as a worker thread in Node.

import { isNode, node } from "../node/builtins.js";

export interface Thread {
  postMessage(message: unknown): void;
  terminate(): void;
  /** In Node, only a busy worker keeps the process alive. */
  setBusy(isBusy: boolean): void;
}

export interface ThreadListeners<Message> {
  onMessage(message: Message): void;
  onError(detail: string): void;
}

interface Policy {
  createScriptURL(url: string): string;
}

let policy: Policy | undefined;

/**
 * Returns the worker script's URL after bundling. Bundlers rewrite only the exact expression
 * `new Worker(new URL(…))`, so this runs it with a stub `Worker` that returns its arguments.
 */
function findScript(): [url: URL | string, options?: WorkerOptions] {
  const original = Object.getOwnPropertyDescriptor(globalThis, "Worker");
  function returnArguments(...given: unknown[]) {
    return given;
  }
  Object.defineProperty(globalThis, "Worker", { value: returnArguments, configurable: true });
  try {
    return new Worker(new URL("../worker/main.js", import.meta.url), { type: "module" }) as never;
  } finally {
    if (original) Object.defineProperty(globalThis, "Worker", original);
    else Reflect.deleteProperty(globalThis, "Worker");
  }
}

function construct(url: URL | string, options: WorkerOptions | undefined): Worker {
  try {
    return new Worker(url, options);
  } catch (error) {
    const { trustedTypes } = globalThis as {
      trustedTypes?: { createPolicy(name: string, rules: Policy): Policy };
    };
    if (!(error instanceof TypeError) || !trustedTypes) throw error;
    policy ??= trustedTypes.createPolicy("minnow", { createScriptURL: (given) => given });
    return new Worker(policy.createScriptURL(`${url}`), options);
  }
}

function inBrowser<Message>({ onMessage, onError }: ThreadListeners<Message>): Thread {
  const [script, options] = findScript();
  const url = new URL(script, location.href);
  // A worker must come from the page's origin, but it may then import from another.
  const loader =
    options?.type === "module" ? `import ${JSON.stringify(url)};` : `importScripts(${JSON.stringify(url)});`;
  const isForeign = /^https?:/.test(url.protocol) && url.origin !== location.origin;
  const blob = isForeign ? URL.createObjectURL(new Blob([loader], { type: "text/javascript" })) : undefined;
  const worker = construct(blob ?? script, options);
  worker.onmessage = ({ data }) => onMessage(data);
  worker.onmessageerror = () => onError("a message from it was lost");
  worker.onerror = (event) => {
    event.preventDefault();
    onError(event.message || "its script did not load");
  };
  return {
    postMessage: (message) => worker.postMessage(message),
    terminate() {
      worker.terminate();
      if (blob) URL.revokeObjectURL(blob);
    },
    setBusy() {},
  };
}

function inNode<Message>({ onMessage, onError }: ThreadListeners<Message>): Thread {
  const path = node().getBuiltinModule("node:url").fileURLToPath(`${findScript()[0]}`);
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

export function spawn<Message>(listeners: ThreadListeners<Message>): Thread {
  return isNode() ? inNode(listeners) : inBrowser(listeners);
}
