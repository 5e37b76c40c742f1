// Builds the wasm modules, the package, the playground and the command.

import { createHash } from "node:crypto";
import {
  copyFileSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { attempt, fail, installPackages, root, run, runPackage, say, together } from "./shell.js";
import { buildSite } from "./site.js";
import { useToolchain, WASM_TARGET } from "./toolchain.js";

export const targetFolder = join(root, "target");

const SHARED_MEMORY = [
  "--shared-memory",
  "--import-memory",
  "--max-memory=4294967296",
  ...["__wasm_init_tls", "__tls_size", "__tls_align", "__tls_base"].map((name) => `--export=${name}`),
];

export function prepare() {
  installPackages();
  useToolchain();
}

/**
 * Compiles a crate to wasm, and gives the module's path. The next build of that kind overwrites it.
 * @param {string} crate
 * @param {{ relaxed: boolean, threads: boolean }} kind
 */
export function compileWasm(crate, { relaxed, threads }) {
  // Flags differ, and each change of flags would rebuild everything in a shared folder.
  const folder = join(targetFolder, threads ? "threads" : "plain");
  const flags = threads
    ? [
        "-Ctarget-feature=+simd128,+atomics,+bulk-memory",
        ...SHARED_MEMORY.map((flag) => `-Clink-arg=${flag}`),
      ]
    : ["-Ctarget-feature=+simd128"];
  // A panic is a trap that shows no message, so its text and its formatting would only take room.
  flags.push("-Zunstable-options", "-Cpanic=immediate-abort");
  const args = [
    "rustc",
    "--locked",
    "--package",
    crate,
    "--lib",
    "--crate-type",
    "cdylib",
    "--profile",
    "wasm",
    "--target",
    WASM_TARGET,
    "--target-dir",
    folder,
  ];
  if (relaxed) args.push("--features", "relaxed");
  // Threads need a standard library with atomics, and one built for size keeps each module under a megabyte.
  args.push("-Zbuild-std=std,panic_abort", "-Zbuild-std-features=optimize_for_size");
  // This pass keeps constant offsets out of loads, which costs the kernels a few percent.
  args.push("--", "-Cllvm-args=-disable-lsr");
  run("cargo", args, {
    env: { CARGO_ENCODED_RUSTFLAGS: flags.join("\x1f"), RUSTC_BOOTSTRAP: "1" },
  });
  return join(folder, WASM_TARGET, "wasm", `${crate.replaceAll("-", "_")}.wasm`);
}

/** Of all that a module is made from. Cargo would compile each build again, since they share one output. */
function sourceDigest() {
  const files = ["crates", "shaders"]
    .flatMap((folder) =>
      readdirSync(join(root, folder), { recursive: true, encoding: "utf8" }).map((name) =>
        join(folder, name),
      ),
    )
    .filter((name) => /\.(rs|toml|wgsl)$/.test(name) && !/^crates.(cli|toolkit)\b/.test(name));
  const hash = createHash("sha256").update(attempt("rustc", ["--version"]) ?? "");
  for (const name of [
    ...files.sort(),
    "Cargo.toml",
    "Cargo.lock",
    "package-lock.json",
    "scripts/lib/build.js",
  ])
    hash.update(name).update(readFileSync(join(root, name)));
  return hash.digest("hex");
}

/**
 * Compiles, binds and optimises one module, unless its source is unchanged.
 * @param {string} name
 * @param {string} crate
 * @param {{ relaxed: boolean, threads: boolean }} kind
 */
function buildModule(name, crate, kind) {
  const [folder, digest] = [join(targetFolder, "modules", name), sourceDigest()];
  const stamp = join(folder, "stamp");
  if (existsSync(stamp) && readFileSync(stamp, "utf8") === digest) return;
  say(`building ${name}.wasm`);
  const compiled = compileWasm(crate, kind);
  mkdirSync(folder, { recursive: true });
  // Its exports are plain, and need no script.
  if (name === "grammar") copyFileSync(compiled, join(folder, "module_bg.wasm"));
  else bind(compiled, folder);
  runPackage("binaryen/bin/wasm-opt", [
    ...WASM_OPT,
    join(folder, "module_bg.wasm"),
    "-o",
    join(folder, "module.wasm"),
  ]);
  writeFileSync(stamp, digest);
}

/**
 * @param {string} compiled
 * @param {string} folder
 */
function bind(compiled, folder) {
  run("cargo", [
    "run",
    "--quiet",
    "--locked",
    "--target-dir",
    // Apart, so that it does not wait for a native build's lock.
    join(targetFolder, "xtask"),
    "--package",
    "xtask",
    "--",
    compiled,
    folder,
    "module",
  ]);
}

const WASM_OPT = [
  "-O1",
  // Most of what `-Oz` saves, in far less time. It would also merge kernels that differ in a constant.
  ...["--code-folding", "--dae-optimizing", "--duplicate-function-elimination", "--reorder-functions"],
  "--strip-debug",
  "--strip-producers",
];

/** Each module's name, its crate, and the script that binds it. */
const MODULES = [
  ["gpu", "minnow-wasm-gpu", "gpu"],
  ["simd128", "minnow-wasm", "plain"],
  ["relaxed", "minnow-wasm", "plain"],
  ["grammar", "minnow-wasm-grammar"],
  ["simd128-threads", "minnow-wasm", "threads"],
  ["relaxed-threads", "minnow-wasm", "threads"],
];

/** @param {boolean} threads */
export function buildModules(threads) {
  for (const [name = "", crate = ""] of MODULES.filter(([, , glue]) => (glue === "threads") === threads))
    buildModule(name, crate, { relaxed: name.startsWith("relaxed"), threads });
}

export async function buildPackage() {
  await together([import.meta.url, "buildModules", false], [import.meta.url, "buildModules", true]);
  const [types, output] = [join(root, "js", "wasm"), join(root, "dist", "wasm")];
  rmSync(join(root, "dist"), { recursive: true, force: true });
  for (const folder of [types, output]) mkdirSync(folder, { recursive: true });
  for (const [name = "", , glue] of MODULES) {
    const [folder, script] = [join(targetFolder, "modules", name), join(output, `${glue}.js`)];
    copyFileSync(join(folder, "module.wasm"), join(output, `${name}.wasm`));
    if (!glue) continue;
    if (existsSync(script) && !readFileSync(script).equals(readFileSync(join(folder, "module.js"))))
      fail(`the two ${glue} builds have different bindings, so they cannot share one`);
    copyFileSync(join(folder, "module.js"), script);
    copyFileSync(join(folder, "module.d.ts"), join(types, `${glue}.d.ts`));
  }
  for (const project of ["js/worker", "js"]) runPackage("typescript/bin/tsc", ["--project", project]);
  buildSite();
}

/** Gives the path of the `minnow` command. */
export function buildCommand() {
  run("cargo", ["build", "--locked", "--release", "--target-dir", targetFolder, "--package", "minnow-cli"]);
  return join(targetFolder, "release", process.platform === "win32" ? "minnow.exe" : "minnow");
}
