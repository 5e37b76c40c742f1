// Makes www/ and the example extension whole, so that each can be used as it is.

import { createHash } from "node:crypto";
import { copyFileSync, cpSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { root, runPackage } from "./shell.js";

const site = join(root, "www");

/** @param {string} target */
function copyPackage(target) {
  rmSync(target, { recursive: true, force: true });
  cpSync(join(root, "dist"), target, { recursive: true });
}

/** A browser installs the service worker again when its bytes change, so they hold a digest of every file. */
function writeServiceWorker() {
  const files = readdirSync(site, { recursive: true, encoding: "utf8" })
    .map((name) => name.replaceAll("\\", "/"))
    .filter((name) => /\.(html|css|svg|js|wasm)$/.test(name) && !name.endsWith("service-worker.js"))
    .sort();
  const hash = createHash("sha256");
  for (const name of files) hash.update(name).update(readFileSync(join(site, name)));
  const script = readFileSync(join(site, "build", "service-worker.js"), "utf8");
  const listing = JSON.stringify({ version: hash.digest("hex"), files });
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
