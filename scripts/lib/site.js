// Makes www/ and the example extension whole, so that each can be used as it is.

import { copyFileSync, cpSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { filesDigest, filesIn } from "./files.js";
import { root, runPackage } from "./shell.js";

const site = join(root, "www");

/** What no page fetches, and the service worker would download even so. */
const UNUSED = [
  // Only a bundle uses these.
  /[\\/]embedded[\\/](wasm|worker)-[^\\/]*$/,
  // Only Node uses this.
  /[\\/]image-decoder\.wasm$/,
  // They are all in worker/main.js.
  /[\\/]dist[\\/]worker[\\/](?!main\.js$)[^\\/]*$/,
];

/** @param {string} target */
function copyPackage(target) {
  rmSync(target, { recursive: true, force: true });
  const filter = (/** @type {string} */ path) => !UNUSED.some((pattern) => pattern.test(path));
  cpSync(join(root, "dist"), target, { recursive: true, filter });
}

/** A browser installs the service worker again when its bytes change, so they hold a digest of every file. */
function writeServiceWorker() {
  const files = filesIn(site, /\.(html|css|svg|js|wasm)$/).filter(
    (name) => !name.endsWith("service-worker.js"),
  );
  const script = readFileSync(join(site, "build", "service-worker.js"), "utf8");
  const listing = JSON.stringify({ version: filesDigest(site, files), files });
  writeFileSync(join(site, "service-worker.js"), `const SITE = ${listing};\n${script}`);
}

/** @param {string[]} tscFlags */
export function buildSite(tscFlags) {
  rmSync(join(site, "build"), { recursive: true, force: true });
  for (const project of ["www", "www/offline"])
    runPackage("typescript/bin/tsc", ["--project", project, ...tscFlags]);
  copyFileSync(
    join(root, "node_modules", "marked", "lib", "marked.esm.js"),
    join(site, "build", "marked.js"),
  );
  copyPackage(join(site, "dist"));
  writeServiceWorker();
  copyPackage(join(root, "examples", "extension", "minnow"));
}
