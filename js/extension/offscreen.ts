// The service worker's side: it opens the offscreen document, which a content script cannot.

import { MinnowError, messageOf } from "../rpc/errors.js";

const OPEN_HOST = "minnow-llm/open-host/1";

let hostPage: string | undefined;
let opening: Promise<void> | undefined;

async function open(url: string): Promise<void> {
  if (!chrome.offscreen) throw new Error('the manifest needs the permission "offscreen"');
  const found = await chrome.runtime.getContexts({ contextTypes: ["OFFSCREEN_DOCUMENT"] });
  if (found.length > 0) return;
  await chrome.offscreen.createDocument({
    url,
    reasons: ["WORKERS"],
    justification: "Runs a language model in workers",
  });
}

/**
 * Concurrent calls share one attempt, since Chrome allows only one offscreen document. Resolves to `true`, or
 * to an error message.
 */
function openOnce(url: string): Promise<true | string> {
  opening ??= open(url).finally(() => {
    opening = undefined;
  });
  return opening.then(() => true, messageOf);
}

/** Call it at the top of the service worker, with the path of the page that calls `hostModel`. */
export function registerHost(page: string): void {
  hostPage = page;
  chrome.runtime.onMessage.addListener((message, _sender, respond) => {
    if (message !== OPEN_HOST) return false;
    void openOnce(page).then(respond);
    return true;
  });
}

export async function ensureHost(): Promise<void> {
  // A service worker does not get its own messages.
  const outcome: unknown = await (hostPage
    ? openOnce(hostPage)
    : chrome.runtime.sendMessage(OPEN_HOST).catch(messageOf));
  if (outcome === true) return;
  throw new MinnowError(
    "backend-unavailable",
    `the offscreen document did not open (${outcome ?? "no answer"}); the service worker must call registerHost`,
  );
}
