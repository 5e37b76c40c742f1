// Builds a wasm module when a page first asks for it, so that `npm start` need not build them all.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { root, say, together } from "./shell.js";
import { MODULE_NAMES, moduleOf } from "./wasm.js";

const wasmFolder = join(root, "dist", "wasm");
const builds = new URL("build.js", import.meta.url);

/** They run in turn, so that two requests for one module make one build. */
let lateBuilds = Promise.resolve();

const isBuilt = (/** @type {string} */ name) => existsSync(join(wasmFolder, `${name}.wasm`));

/**
 * A worker imports the one-thread glue as it starts, before it asks for the module whose build writes that
 * glue. This stands in for it, and takes on the real one's exports when the module is instantiated. The
 * threaded glue has the same names.
 */
export async function deferredGlue() {
  const threaded = await import(pathToFileURL(join(wasmFolder, "threads.js")).href);
  const names = Object.keys(threaded).filter((name) => name !== "default");
  return `export let ${names};
export default async function start(options) {
  const glue = await import("./plain.js?built");
  ({ ${names} } = glue);
  return glue.default(options);
}
`;
}

/** @type {(...args: Parameters<import("node:http").RequestListener>) => boolean} */
export function buildOnRequest(request, response) {
  const hasPlainGlue = () => MODULE_NAMES.some((name) => moduleOf(name).glue === "plain" && isBuilt(name));
  if (request.url === "/dist/wasm/plain.js" && !hasPlainGlue()) {
    void deferredGlue().then((glue) =>
      response.writeHead(200, { "Content-Type": "text/javascript" }).end(glue),
    );
    return true;
  }
  const name = MODULE_NAMES.find((name) => request.url === `/dist/wasm/${name}.wasm`);
  if (!name || isBuilt(name)) return false;
  say(`the page needs ${name}.wasm, and waits while it is built`);
  lateBuilds = lateBuilds.then(async () => {
    await together([builds, "addModule", name]);
    response.writeHead(307, { Location: request.url }).end();
  });
  return true;
}
