// Finds or installs a Rust toolchain that can build for WebAssembly.

import { existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { attempt, cacheFolder, fail, root, run, say } from "./shell.js";

export const WASM_TARGET = "wasm32-unknown-unknown";

const PINNED_VERSION = `${/channel = "(.+)"/.exec(readFileSync(join(root, "rust-toolchain.toml"), "utf8"))?.[1]}`;
/** What is taken from conda-forge, where rustup cannot supply the pinned version. */
const CONDA_VERSION = "1.96.0";

function isUsable() {
  const version = attempt("rustc", ["--version"])?.split(" ")[1] ?? "";
  const library = join(attempt("rustc", ["--print", "sysroot"]) ?? root, "lib", "rustlib");
  // The wasm builds compile the standard library from its source.
  return (
    [PINNED_VERSION, CONDA_VERSION].includes(version) &&
    existsSync(join(library, WASM_TARGET)) &&
    existsSync(join(library, "src"))
  );
}

function tryRustup() {
  if (attempt("rustup", ["--version"]) === undefined) return false;
  say(`asking rustup for Rust ${PINNED_VERSION} and its WebAssembly target`);
  if (attempt("rustup", ["run", PINNED_VERSION, "rustc", "--version"]) === undefined) {
    const parts = ["--profile", "minimal", "--component", "clippy,rustfmt", "--no-self-update"];
    attempt("rustup", ["toolchain", "install", PINNED_VERSION, ...parts]);
  }
  attempt("rustup", ["target", "add", WASM_TARGET]);
  attempt("rustup", ["component", "add", "rust-src"]);
  return isUsable();
}

/**
 * Installs packages from conda-forge into a folder of the cache. Returns false if there is no installer.
 * @param {string} prefix
 * @param {string[]} packages
 */
export function condaInstall(prefix, packages) {
  const installer = ["micromamba", "mamba", "conda"].find(
    (name) => attempt(name, ["--version"]) !== undefined,
  );
  if (!installer) return false;
  say(`installing ${packages.join(", ")} from conda-forge into ${prefix}`);
  run(installer, [
    existsSync(join(prefix, "conda-meta")) ? "install" : "create",
    "--yes",
    "--quiet",
    "--prefix",
    prefix,
    "--override-channels",
    "--channel",
    "conda-forge",
    ...packages,
  ]);
  return true;
}

/** Makes `cargo` and `rustc` usable for this process and those that it starts. */
export function useToolchain() {
  if (isUsable()) return;
  const prefix = join(cacheFolder, `rust-${CONDA_VERSION}`);
  const tryPrefix = () => {
    const bin = process.platform === "win32" ? join(prefix, "Library", "bin") : join(prefix, "bin");
    if (!existsSync(bin)) return false;
    process.env.PATH = `${bin}${delimiter}${process.env.PATH}`;
    return isUsable();
  };
  const packages = ["rust", `rust-std-${WASM_TARGET}`, "rust-src"].map((name) => `${name}=${CONDA_VERSION}`);
  if (tryPrefix() || tryRustup() || (condaInstall(prefix, packages) && tryPrefix())) return;
  fail("install Rust with rustup (https://rustup.rs), or install micromamba, and run this again");
}

/**
 * Adds the standard library of another target to the toolchain in use. Returns whether it is there.
 * @param {string} target
 */
export function addTarget(target) {
  const sysroot = attempt("rustc", ["--print", "sysroot"]) ?? root;
  const isThere = () => existsSync(join(sysroot, "lib", "rustlib", target));
  if (isThere()) return true;
  if (sysroot.startsWith(cacheFolder)) condaInstall(sysroot, [`rust-std-${target}=${CONDA_VERSION}`]);
  else attempt("rustup", ["target", "add", target]);
  return isThere();
}
