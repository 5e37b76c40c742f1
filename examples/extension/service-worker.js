// The service worker: opens the offscreen document on demand, and the side panel on a click.

import { registerHost } from "./minnow/extension.js";

registerHost("offscreen.html");

// The click is what lets the extension read this tab. The panel hears of it through the storage.
chrome.action.onClicked.addListener(({ id, windowId }) => {
  void chrome.sidePanel.open({ windowId });
  void chrome.storage.session.set({ [`tab in ${windowId}`]: { id, at: Date.now() } });
});
