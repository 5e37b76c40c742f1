// Asks the browser not to evict the origin's storage, as Safari does after a week without a visit.

import { system } from "./system.js";

/** Nothing waits for the answer. Firefox asks its user, so it is asked only if the app `allowsPrompt`. */
export function requestPersistence({ allowsPrompt = false } = {}): void {
  if (!allowsPrompt && /\bFirefox\//.test(globalThis.navigator?.userAgent ?? "")) return;
  // A worker has no `persist`.
  system()
    .storage?.persist?.()
    .catch(() => undefined);
}
