// Opens pages that have WebGPU, and a spy on it.

import { spyOnGpu } from "./gpu-spy.js";
import { openPage } from "./support.js";

/** Runs in the page. */
export function addGpuHelpers() {
  globalThis.loadStories = (options) => load("/data/stories260K.gguf", options);
  globalThis.tellStory = (model, options) =>
    model.generate({ prompt: "Once upon a time" }, { temperature: 0, maxTokens: 4, ...options });
  globalThis.spy = (settings = {}) =>
    new Promise((resolve) => {
      const channel = new BroadcastChannel("gpu-spy");
      channel.onmessage = ({ data }) => {
        channel.close();
        resolve(data);
      };
      channel.postMessage(settings);
    });
}

export const STORY = /^, there was a$/;

/** With one thread, so that only one worker answers `spy`. */
export function openSpied(t, settings = {}, intercept = undefined) {
  return openPage(t, {
    withGpu: true,
    isolated: false,
    intercept,
    setUp: addGpuHelpers,
    inWorker: `(${spyOnGpu})(${JSON.stringify(settings)})`,
  });
}
