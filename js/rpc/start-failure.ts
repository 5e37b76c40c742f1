// Explains why a worker did not start. The browser's error event says nothing about the cause.

import { withoutQuery } from "./errors.js";

const PROBE_TIMEOUT_MS = 5000;

export const COPY_ASSETS = "serve a copy of the package's whole dist folder, and pass its URL as assetsUrl";

/** Fetches the script again, to see what the server sends. */
async function probe(url: URL): Promise<string | undefined> {
  const name = withoutQuery(url.href);
  const isForeign = url.origin !== location.origin;
  const response = await fetch(url, { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) }).catch(() => undefined);
  if (!response) {
    const cors = isForeign ? ", and that it sends Access-Control-Allow-Origin" : "";
    return `${name} cannot be fetched; check that its server is reachable${cors}`;
  }
  void response.body?.cancel();
  if (!response.ok) return `the server answered ${response.status} for ${name}; ${COPY_ASSETS}`;
  const type = response.headers.get("content-type") ?? "no content type";
  if (!/(java|ecma)script/i.test(type))
    return `the server sent ${name} as ${type}, and not as JavaScript; ${COPY_ASSETS}`;
  if (globalThis.crossOriginIsolated && !isForeign && !response.headers.has("cross-origin-embedder-policy"))
    return `${name} lacks the page's Cross-Origin-Embedder-Policy header; serve the package's files with it`;
  return undefined;
}

/** Create it before the worker, so that it sees any violation of the page's policy. */
export class StartWatcher {
  readonly #listening = new AbortController();
  readonly #violations: SecurityPolicyViolationEvent[] = [];

  constructor() {
    const { signal } = this.#listening;
    addEventListener("securitypolicyviolation", (event) => this.#violations.push(event), { signal });
  }

  stop(): void {
    this.#listening.abort();
  }

  /** `url` is the script's, unless it is embedded in the bundle. `message` is the error's, if it had one. */
  async explain(url: URL | undefined, message: string): Promise<string> {
    const problem = url && (await probe(url));
    // A violation is reported in a task of its own.
    await new Promise((resolve) => setTimeout(resolve));
    this.stop();
    const violation = this.#violations.find(
      ({ disposition, effectiveDirective, blockedURI }) =>
        disposition === "enforce" &&
        /^(worker|script|child)-src/.test(effectiveDirective) &&
        (blockedURI.startsWith("blob") || (blockedURI !== "" && url?.href.startsWith(blockedURI))),
    );
    if (violation) {
      const blocked = violation.blockedURI.startsWith("blob") ? "blob:" : withoutQuery(violation.blockedURI);
      const remedy = `allow that, or on the page's origin ${COPY_ASSETS}`;
      return `the page's Content-Security-Policy blocks ${blocked} in ${violation.effectiveDirective}; ${remedy}`;
    }
    if (problem || message) return problem || message;
    if (!url) return `the browser refused its blob: URL; ${COPY_ASSETS}`;
    return `a module that ${withoutQuery(url.href)} imports did not load; ${COPY_ASSETS}`;
  }
}
