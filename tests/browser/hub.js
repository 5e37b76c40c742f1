// A hub of our own for a page, with one repository: a tiny model and its projector.

import { TEXT_MODEL, tinyProjector } from "../vision-pair.js";

export const VISION_NAME = "hf:o/vision";

const FILES = { "M.gguf": TEXT_MODEL, "mmproj.gguf": tinyProjector() };

/** Runs in a worker, and sends its requests for the hub to the page's own server. */
export function useLocalHub() {
  const { fetch } = self;
  self.fetch = (url, init) => fetch(`${url}`.replace(/^https:\/\/[^/]+/, `${location.origin}/hub`), init);
}

/** Handlers by path. A file's last byte waits for what `beforeEnd` returns. */
export function hubRoutes(beforeEnd = () => {}) {
  const siblings = Object.entries(FILES).map(([rfilename, { length }]) => ({ rfilename, size: length }));
  const routes = {
    "/hub/api/models/o/vision/revision/main?blobs=true": (response) =>
      response.end(JSON.stringify({ sha: "abc", siblings })),
  };
  for (const [name, bytes] of Object.entries(FILES)) {
    routes[`/hub/o/vision/resolve/abc/${name}`] = async (response) => {
      response.setHeader("Content-Length", bytes.length).write(bytes.subarray(0, -1));
      await beforeEnd();
      response.end(bytes.subarray(-1));
    };
  }
  return routes;
}
