// Finds or installs a Rust toolchain that can build for WebAssembly.

import { existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { attempt, cacheFolder, fail, root, run, say } from "./shell.js";

export const WASM_TARGET = "wasm32-unknown-unknown";
const INSTALLED_VERSION = "1.96.0";

function isUsable() {
  const least = /rust-version = "1\.(\d+)/.exec(readFileSync(join(root, "Cargo.toml"), "utf8"))?.[1];
  const minor = /^rustc 1\.(\d+)/.exec(attempt("rustc", ["--version"]) ?? "")?.[1];
  const library = join(attempt("rustc", ["--print", "sysroot"]) ?? root, "lib", "rustlib");
  // The wasm builds compile the standard library from its source.
  return (
    Number(minor) >= Number(least) &&
    existsSync(join(library, WASM_TARGET)) &&
    existsSync(join(library, "src"))
  );
}

function tryRustup() {
  if (attempt("rustup", ["--version"]) === undefined) return false;
  say("asking rustup for the WebAssembly target");
  if (attempt("rustup", ["target", "add", WASM_TARGET]) !== undefined) {
    attempt("rustup", ["component", "add", "rust-src"]);
    if (isUsable()) return true;
  }
  const parts = [
    "--profile",
    "minimal",
    "--target",
    WASM_TARGET,
    "--component",
    "rust-src,clippy,rustfmt",
    "--no-self-update",
  ];
  if (attempt("rustup", ["toolchain", "install", INSTALLED_VERSION, ...parts]) === undefined) return false;
  process.env.RUSTUP_TOOLCHAIN = INSTALLED_VERSION;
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
  const prefix = join(cacheFolder, `rust-${INSTALLED_VERSION}`);
  const tryPrefix = () => {
    const bin = process.platform === "win32" ? join(prefix, "Library", "bin") : join(prefix, "bin");
    if (!existsSync(bin)) return false;
    process.env.PATH = `${bin}${delimiter}${process.env.PATH}`;
    return isUsable();
  };
  const packages = ["rust", `rust-std-${WASM_TARGET}`, "rust-src"].map(
    (name) => `${name}=${INSTALLED_VERSION}`,
  );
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
  if (sysroot.startsWith(cacheFolder)) condaInstall(sysroot, [`rust-std-${target}=${INSTALLED_VERSION}`]);
  else attempt("rustup", ["target", "add", target]);
  return isThere();
}
