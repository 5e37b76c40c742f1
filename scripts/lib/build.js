// Builds the package, the playground and the command.

import { copyFileSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { embedWorker } from "./embed.js";
import { filesDigest, filesIn } from "./files.js";
import { executable, fail, installPackages, root, run, runPackage, targetFolder } from "./shell.js";
import { buildSite } from "./site.js";
import { useToolchain } from "./toolchain.js";
import { buildModules, isCurrent, isEngine, MODULE_NAMES, moduleFolder, moduleOf } from "./wasm.js";

/** @typedef {import("./wasm.js").ModuleName} ModuleName */

const wasmFolder = join(root, "dist", "wasm");
const typesFolder = join(root, "js", "wasm");

/** The worker imports every module's glue, so a partial package needs this in place of what was not built. */
const MISSING_GLUE = `export default function start() {
  throw new Error("this wasm module was not built when the page opened: reload it, or run npm run build");
}
`;

export function prepare() {
  installPackages();
  useToolchain();
}

/** @param {ModuleName} name */
function copyModule(name) {
  const folder = moduleFolder(name);
  copyFileSync(join(folder, "module.wasm"), join(wasmFolder, `${name}.wasm`));
  if (isEngine(name)) copyFileSync(join(folder, "media.wasm"), join(wasmFolder, `${name}-media.wasm`));
  const { glue } = moduleOf(name);
  if (!glue) return;
  const script = readFileSync(join(folder, "module.js"), "utf8");
  const target = join(wasmFolder, `${glue}.js`);
  if (existsSync(target) && ![script, MISSING_GLUE].includes(readFileSync(target, "utf8")))
    fail(`the two ${glue} builds have different bindings, so they cannot share one`);
  writeFileSync(target, script);
  copyFileSync(join(folder, "module.d.ts"), join(typesFolder, `${glue}.d.ts`));
}

/**
 * Without a bundler, a browser fetches a worker's modules level by level, and again for each thread. The glue stays
 * apart, since `npm start` may build it later.
 * @param {string} dist
 */
async function bundleWorker(dist) {
  // The scripts start before npm's packages are installed.
  const { buildSync } = await import("esbuild");
  const main = join(dist, "worker", "main.js");
  buildSync({
    absWorkingDir: dist,
    entryPoints: [main],
    outfile: main,
    allowOverwrite: true,
    bundle: true,
    format: "esm",
    external: ["../wasm/*"],
  });
}

/** Gives the compiled package its identity (see js/rpc/build.ts), bundles its worker, and embeds a copy of that. */
async function finishPackage() {
  const dist = join(root, "dist");
  const digest = filesDigest(dist, filesIn(dist, /\.(js|wasm)$/));
  writeFileSync(join(dist, "rpc", "build.js"), `export const BUILD = "${digest.slice(0, 16)}";\n`);
  await bundleWorker(dist);
  await embedWorker(dist);
}

/**
 * Writes dist/ and completes www/, with these modules and any others that are up to date.
 * @param {ModuleName[]} [names]
 */
export async function buildPackage(names = MODULE_NAMES) {
  await buildModules(names);
  const built = MODULE_NAMES.filter((name) => names.includes(name) || isCurrent(name));
  rmSync(join(root, "dist"), { recursive: true, force: true });
  for (const folder of [typesFolder, wasmFolder]) mkdirSync(folder, { recursive: true });
  for (const { glue } of MODULE_NAMES.map(moduleOf))
    if (glue) writeFileSync(join(wasmFolder, `${glue}.js`), MISSING_GLUE);
  for (const name of built) copyModule(name);
  // Checking types takes the declarations of all the glue.
  const tscFlags = built.length < MODULE_NAMES.length ? ["--noCheck"] : [];
  for (const project of ["js/worker", "js", "js/tsconfig.types.json"])
    runPackage("typescript/bin/tsc", ["--project", project, ...tscFlags]);
  await finishPackage();
  buildSite(tscFlags);
}

/**
 * Adds a module to a partial package that is being served.
 * @param {ModuleName} name
 */
export async function addModule(name) {
  await buildModules([name]);
  copyModule(name);
}

/**
 * @param {string} profile
 * @param {string[]} [features]
 */
function buildCli(profile, features = []) {
  const place = ["--profile", profile, "--target-dir", targetFolder];
  run("cargo", ["build", "--locked", "--package", "minnow-cli", ...place, ...features]);
  return join(targetFolder, profile, executable("minnow"));
}

/** Gives the path of the `minnow` command. */
export const buildCommand = () => buildCli("release");

/** Gives the path of a `minnow` command that is quick to build, and is optimised only for `convert`. */
export const buildConverter = () => buildCli("convert", ["--no-default-features"]);
