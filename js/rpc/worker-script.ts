// Finds the worker's script, wherever a bundler or the app has put it.

import { invalidArgument, toUrl } from "./arguments.js";

declare const __webpack_require__: unknown;

export interface WorkerScript {
  /** Under Trusted Types, a bundler may give a `TrustedScriptURL`. */
  url: URL | string;
  options: WorkerOptions | undefined;
}

const SCRIPT_IN_DIST = "worker/main.js";

/** Checks the option `assetsUrl`, and makes it an absolute URL that ends with a slash. */
export function toAssetsUrl(option: unknown): string | undefined {
  if (option == null) return undefined;
  const isUrl = option instanceof URL || (typeof option === "string" && option.trim() !== "");
  if (!isUrl || /^(hf|data|blob):/i.test(`${option}`))
    throw invalidArgument("assetsUrl must be the URL of a copy of the package's dist folder");
  const url = new URL(toUrl(option));
  if (!url.pathname.endsWith("/")) url.pathname += "/";
  return url.href;
}

/**
 * Bundlers rewrite only the exact expression `new Worker(new URL(…))`, so this runs it with a stub `Worker`
 * that returns its arguments.
 */
function bundledScript(): WorkerScript {
  const original = Object.getOwnPropertyDescriptor(globalThis, "Worker");
  function returnArguments(url: WorkerScript["url"], options: WorkerScript["options"]): WorkerScript {
    return { url, options };
  }
  Object.defineProperty(globalThis, "Worker", { value: returnArguments, configurable: true });
  try {
    return new Worker(new URL("../worker/main.js", import.meta.url), { type: "module" }) as never;
  } finally {
    if (original) Object.defineProperty(globalThis, "Worker", original);
    else Reflect.deleteProperty(globalThis, "Worker");
  }
}

/**
 * Returns `undefined` if a bundler has moved this code but not the worker's files, as esbuild and Vite 7's
 * development server do.
 */
export function findScript(assetsUrl: string | undefined): WorkerScript | undefined {
  if (assetsUrl) return { url: new URL(SCRIPT_IN_DIST, assetsUrl), options: { type: "module" } };
  // webpack places the files itself, and would write the build machine's path in place of this URL.
  const ownUrl = typeof __webpack_require__ === "function" ? null : (import.meta.url as string | undefined);
  // A bundle that is not a module has no URL of its own.
  if (ownUrl === undefined) return undefined;
  const script = bundledScript();
  if (ownUrl === null || new URL(ownUrl).pathname.endsWith("/rpc/worker-script.js")) return script;
  const pathOf = (url: URL | string) => new URL(url, ownUrl).pathname;
  return pathOf(script.url) === pathOf(`../${SCRIPT_IN_DIST}`) ? undefined : script;
}
