// minnow-llm/extension: one model in an offscreen document, shared by every part of a Manifest V3 extension.

/// <reference types="chrome" />

export { connectModel } from "./extension/client.js";
export { type Host, hostModel } from "./extension/host.js";
export { registerHost } from "./extension/offscreen.js";
