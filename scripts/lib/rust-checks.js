// The Rust part of `npm run lint`.

import { join } from "node:path";
import { attempt, fail, run, say, targetFolder } from "./shell.js";
import { addTarget, WASM_TARGET } from "./toolchain.js";

const DENY_WARNINGS = ["--", "--deny", "warnings"];

/** @param {string[]} names */
const packages = (...names) => names.flatMap((name) => ["--package", `minnow-${name}`]);

export function clippy() {
  run("cargo", ["clippy", "--locked", "--workspace", "--all-targets", ...DENY_WARNINGS]);
  const wasm = [
    "--locked",
    "--target",
    WASM_TARGET,
    ...packages("wasm", "wasm-audio", "wasm-gpu", "wasm-grammar", "wasm-image", "conformance"),
  ];
  for (const features of ["", "relaxed,decode"]) {
    run("cargo", ["clippy", ...wasm, "--features", features, ...DENY_WARNINGS], {
      env: { RUSTFLAGS: "-Ctarget-feature=+simd128" },
    });
  }
}

/** Checks the two builds that leave something out, and that no test makes. */
export function checkMinimalBuilds() {
  // The command as `npm start` builds it.
  const lean = ["--locked", ...packages("cli"), "--no-default-features"];
  const heavy = /^(faer|wgpu) /m.exec(attempt("cargo", ["tree", ...lean, "--prefix", "none"]) ?? "");
  if (heavy) fail(`the command depends on ${heavy[1]} even without its default features`);
  run("cargo", ["check", ...lean]);
  // This target has no standard library, so the engine cannot get one through a dependency.
  const bare = ["--target", "wasm32v1-none", "-Zbuild-std=core,alloc"];
  // It has its own folder, since build scripts watch RUSTC_BOOTSTRAP, and all that depends on them would compile again.
  run(
    "cargo",
    ["check", "--locked", ...packages("engine"), ...bare, "--target-dir", join(targetFolder, "bare")],
    {
      env: { RUSTC_BOOTSTRAP: "1" },
    },
  );
}

/** `npm run lint -- --other-systems`. It takes minutes, and the GPU crate has no code of its own for either. */
export function checkOtherSystems() {
  for (const target of ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"]) {
    if (addTarget(target)) run("cargo", ["check", "--locked", ...packages("gpu"), "--target", target]);
    else say(`SKIPPED ${target}: Rust's library for it could not be installed`);
  }
}
