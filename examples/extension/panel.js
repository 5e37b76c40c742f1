// The side panel: reads the active tab's text, and streams a summary of it from the shared model.

import { connectModel } from "./minnow/extension.js";

/** The most tokens of the page's text. The rest of the context is for the instruction and the summary. */
const MAX_PAGE_TOKENS = 1500;

/** @type {AbortController | undefined} */
let running;

/**
 * @param {"title" | "summary" | "status"} id
 * @param {string} text
 */
function show(id, text) {
  document.getElementById(id)?.replaceChildren(text);
}

/** Runs in the tab. */
function readPage() {
  const part = /** @type {HTMLElement} */ (document.querySelector("article, main") ?? document.body);
  // biome-ignore lint/performance/useDomNodeTextContent: only the text that is shown is wanted, without scripts
  return { title: document.title, text: part.innerText.trim().slice(0, 50_000) };
}

/**
 * @param {number} tabId
 * @param {AbortSignal} signal
 */
async function summarise(tabId, signal) {
  const [{ result: page } = {}] = await chrome.scripting.executeScript({ target: { tabId }, func: readPage });
  if (!page?.text) throw new Error("This page has no text.");
  show("title", page.title);
  const model = await connectModel({
    signal,
    onProgress: ({ phase, loaded, total }) =>
      show("status", `Model ${phase}: ${Math.floor((100 * loaded) / total)}%`),
  });
  try {
    show("status", "Reading the page…");
    const tokens = await model.tokenize(page.text);
    const text = await model.detokenize(tokens.slice(0, MAX_PAGE_TOKENS));
    const options = { temperature: 0.2, maxTokens: 200, signal };
    let summary = "";
    for await (const piece of model.stream(
      `${text}\n\nSummarise the text above in three sentences.`,
      options,
    )) {
      summary += piece;
      show("summary", summary);
    }
    show(
      "status",
      `Written on this device${tokens.length > MAX_PAGE_TOKENS ? ", from the start of the page" : ""}.`,
    );
  } finally {
    await model.dispose();
  }
}

/** @param {unknown} tab */
function start(tab) {
  if (!tab) return;
  running?.abort();
  running = new AbortController();
  const { signal } = running;
  show("summary", "");
  summarise(/** @type {{ id: number }} */ (tab).id, signal).catch(
    (error) => signal.aborted || show("status", error.message),
  );
}

const key = `tab in ${(await chrome.windows.getCurrent()).id}`;
chrome.storage.session.onChanged.addListener((changes) => start(changes[key]?.newValue));
start((await chrome.storage.session.get(key))[key]);
