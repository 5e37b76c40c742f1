// A static server on loopback, for the playground, the tests and the benchmark.

import { createReadStream, statSync } from "node:fs";
import { createServer } from "node:http";
import { extname, join, sep } from "node:path";
import { pipeline } from "node:stream";
import { root } from "./shell.js";

/** @type {Record<string, string>} */
const TYPES = {
  ".css": "text/css",
  ".html": "text/html; charset=utf-8",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".svg": "image/svg+xml",
  ".wasm": "application/wasm",
};

/** The headers that let a page use threads. */
const ISOLATION = {
  "Cross-Origin-Opener-Policy": "same-origin",
  "Cross-Origin-Embedder-Policy": "require-corp",
};

/**
 * @param {Record<string, string>} folders
 * @param {string} url
 */
function findFile(folders, url) {
  const path = decodeURIComponent(new URL(url, "http://localhost").pathname).replace(/\/$/, "/index.html");
  const [prefix = "", folder = ""] =
    Object.entries(folders).find(([prefix]) => path.startsWith(prefix)) ?? [];
  const file = join(folder, path.slice(prefix.length));
  const stats = statSync(file);
  if (!file.startsWith(folder + sep) || !stats.isFile()) throw new Error("not a served file");
  return { file, size: stats.size };
}

/**
 * Serves the playground and the package.
 * @param {object} options
 * @param {Record<string, string>} [options.folders] More folders, by the path that they are served at.
 * @param {number} [options.port]
 * @param {boolean} [options.isolated]
 * @param {(...args: Parameters<import("node:http").RequestListener>) => boolean} [options.intercept] Returns true if it answers.
 * @returns {Promise<{ origin: string, close(): void }>}
 */
export function serve({ folders = {}, port = 0, isolated = true, intercept }) {
  const served = { "/dist/": join(root, "dist"), ...folders, "/": join(root, "www") };
  const server = createServer((request, response) => {
    if (isolated) response.setHeaders(new Headers(ISOLATION));
    if (intercept?.(request, response)) return;
    try {
      const { file, size } = findFile(served, request.url ?? "/");
      response.writeHead(200, {
        "Content-Type": TYPES[extname(file)] ?? "application/octet-stream",
        "Content-Length": size,
      });
      if (request.method === "HEAD") response.end();
      // It fails only if the client leaves.
      else pipeline(createReadStream(file, { highWaterMark: 1 << 20 }), response, () => {});
    } catch {
      response.writeHead(404).end("Not found");
    }
  });
  return new Promise((resolve, reject) => {
    server.on("error", reject).listen(port, "127.0.0.1", () => {
      const address = /** @type {import("node:net").AddressInfo} */ (server.address());
      const close = () => server.close().closeAllConnections();
      resolve({ origin: `http://127.0.0.1:${address.port}`, close });
    });
  });
}
