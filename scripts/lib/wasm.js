// Compiles the wasm modules, and keeps each one until its own inputs change.

import { copyFileSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { crateDigest } from "./digest.js";
import { withFunctionsNamedInOrder } from "./function-order.js";
import { mediaEntries } from "./media-code.js";
import { root, run, runPackage, say, targetFolder, together } from "./shell.js";
import { WASM_TARGET } from "./toolchain.js";

/**
 * @typedef {object} Module
 * @property {string} crate
 * @property {string} [glue] The name of its wasm-bindgen script. Without one, it has plain exports.
 * @property {boolean} [relaxed] Whether it uses relaxed SIMD.
 * @property {boolean} [decodes] Whether it decodes image or audio files.
 * @property {boolean} [threads] Whether it uses shared memory.
 */

/** @satisfies {Record<string, Module>} */
const MODULES = {
  gpu: { crate: "minnow-wasm-gpu", glue: "gpu" },
  simd128: { crate: "minnow-wasm", glue: "plain" },
  relaxed: { crate: "minnow-wasm", glue: "plain", relaxed: true },
  grammar: { crate: "minnow-wasm-grammar" },
  image: { crate: "minnow-wasm-image" },
  "image-decoder": { crate: "minnow-wasm-image", decodes: true },
  audio: { crate: "minnow-wasm-audio" },
  "audio-decoder": { crate: "minnow-wasm-audio", decodes: true },
  "simd128-threads": { crate: "minnow-wasm", glue: "threads", threads: true },
  "relaxed-threads": { crate: "minnow-wasm", glue: "threads", threads: true, relaxed: true },
};

/** @typedef {keyof typeof MODULES} ModuleName */

export const MODULE_NAMES = /** @type {ModuleName[]} */ (Object.keys(MODULES));

/** @type {(name: ModuleName) => Module} */
export const moduleOf = (name) => MODULES[name];

/** The engine's builds are cut in two: see media-code.js. */
export const isEngine = (/** @type {ModuleName} */ name) => moduleOf(name).crate === "minnow-wasm";

/**
 * It holds `module.wasm` and, if the module has glue, `module.js` and `module.d.ts`. An engine build also has
 * `media.wasm`, and for profiling `named.wasm`, which is both halves with their functions' names.
 */
export const moduleFolder = (/** @type {ModuleName} */ name) => join(targetFolder, "modules", name);

const SHARED_MEMORY = [
  "--shared-memory",
  "--import-memory",
  "--max-memory=4294967296",
  ...["__wasm_init_tls", "__tls_size", "__tls_align", "__tls_base"].map((name) => `--export=${name}`),
];

const WASM_OPT = [
  "-O1",
  // Most of what `-Oz` saves, in far less time. It would also merge kernels that differ in a constant.
  ...["--code-folding", "--dae-optimizing", "--duplicate-function-elimination"],
  "--strip-dwarf",
  "--strip-producers",
];

/**
 * Compiles a crate to wasm, and gives the file's path. The next build of that crate may overwrite it.
 * @param {Module} module
 */
export function compileWasm({ crate, relaxed, decodes, threads }) {
  // The two kinds share no code, not even the standard library, and with a folder each they build side by side.
  const folder = join(targetFolder, threads ? "threads" : "plain");
  const flags = threads
    ? [
        "-Ctarget-feature=+simd128,+atomics,+bulk-memory",
        ...SHARED_MEMORY.map((flag) => `-Clink-arg=${flag}`),
      ]
    : ["-Ctarget-feature=+simd128"];
  // A panic is a trap that shows no message, so its text and its formatting would only take room.
  flags.push("-Zunstable-options", "-Cpanic=immediate-abort");
  const args = ["rustc", "--locked", "--package", crate, "--lib", "--crate-type", "cdylib"];
  args.push("--profile", "wasm", "--target", WASM_TARGET, "--target-dir", folder);
  if (relaxed) args.push("--features", "relaxed");
  if (decodes) args.push("--features", "decode");
  // Threads need a standard library with atomics, and one built for size keeps each module small.
  args.push("-Zbuild-std=std,panic_abort", "-Zbuild-std-features=optimize_for_size");
  // Loop strength reduction keeps constant offsets out of loads, which costs the kernels a few percent.
  args.push("--", "-Cllvm-args=-disable-lsr");
  run("cargo", args, { env: { CARGO_ENCODED_RUSTFLAGS: flags.join("\x1f"), RUSTC_BOOTSTRAP: "1" } });
  return join(folder, WASM_TARGET, "wasm", `${crate.replaceAll("-", "_")}.wasm`);
}

/** @param {string[]} args */
function xtask(...args) {
  // It has a profile of its own, and so does not wait for a native build's lock.
  const build = ["--quiet", "--locked", "--profile", "bindgen", "--target-dir", targetFolder];
  run("cargo", ["run", ...build, "--package", "xtask", "--", ...args]);
}

/** @param {string[]} args */
const wasmOpt = (...args) => runPackage("binaryen/bin/wasm-opt", args);

/**
 * Writes `module.wasm` and `media.wasm`, and lists the entries of the second in `media.txt`.
 * @param {string} whole
 * @param {string} folder
 */
function splitOffMediaCode(whole, folder) {
  const entries = mediaEntries(readFileSync(whole));
  writeFileSync(join(folder, "media.txt"), [...entries.values()].sort().join("\n"));
  const halves = [join(folder, "module.wasm"), join(folder, "media.wasm")];
  xtask("split", whole, ...halves, ...Array.from(entries.keys(), String));
}

const RECIPE = [
  "wasm.js",
  "wasm-file.js",
  "function-order.js",
  "media-code.js",
  "../../crates/xtask/src/split.rs",
];

/**
 * Cargo's own tracking is not enough: two builds of one crate share an output file, so each would relink the other.
 * @param {ModuleName} name
 */
function inputsDigest(name) {
  const { binaryen } = JSON.parse(readFileSync(join(root, "package.json"), "utf8")).devDependencies;
  const recipe = [binaryen, ...RECIPE.map((file) => readFileSync(new URL(file, import.meta.url), "utf8"))];
  const { crate, decodes } = moduleOf(name);
  return crateDigest(crate, ["--target", WASM_TARGET, ...(decodes ? ["--features", "decode"] : [])], recipe);
}

const stampPath = (/** @type {ModuleName} */ name) => join(moduleFolder(name), "stamp");

/** Whether a module has been built from today's inputs. */
export function isCurrent(/** @type {ModuleName} */ name) {
  return existsSync(stampPath(name)) && readFileSync(stampPath(name), "utf8") === inputsDigest(name);
}

/**
 * Compiles, binds and optimises modules, one after another.
 * @param {ModuleName[]} names
 */
export function buildInTurn(names) {
  for (const name of names) {
    say(`building ${name}.wasm`);
    const digest = inputsDigest(name);
    const folder = moduleFolder(name);
    const compiled = compileWasm(moduleOf(name));
    rmSync(folder, { recursive: true, force: true });
    mkdirSync(folder, { recursive: true });
    const bound = join(folder, "module_bg.wasm");
    if (moduleOf(name).glue) xtask("bind", compiled, folder, "module");
    else copyFileSync(compiled, bound);
    const output = join(folder, "module.wasm");
    if (isEngine(name)) {
      const named = join(folder, "named.wasm");
      wasmOpt(...WASM_OPT, "--debuginfo", bound, "-o", named);
      splitOffMediaCode(named, folder);
    } else {
      wasmOpt(...WASM_OPT, "--strip-debug", bound, "-o", output);
    }
    writeFileSync(output, withFunctionsNamedInOrder(readFileSync(output)));
    wasmOpt("--reorder-functions-by-name", "--strip-debug", output, "-o", output);
    writeFileSync(stampPath(name), digest);
  }
}

/**
 * Builds those of the modules that are out of date.
 * @param {ModuleName[]} names
 */
export async function buildModules(names) {
  const stale = names.filter((name) => !isCurrent(name));
  await together(
    [import.meta.url, "buildInTurn", stale.filter((name) => moduleOf(name).threads)],
    [import.meta.url, "buildInTurn", stale.filter((name) => !moduleOf(name).threads)],
  );
}
