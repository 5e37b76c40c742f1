// The lanes of `npm run lint` and `npm test`.

import { copyFileSync, existsSync, mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { buildPackage, compileWasm, targetFolder } from "./build.js";
import { convertSmolLM2, quantiseWithLlamaCpp, runLlamaTool } from "./models.js";
import { attempt, isStrict, run, say } from "./shell.js";
import { BUN_PACKAGE, bunFolder, testFiles } from "./test-files.js";
import { addTarget, WASM_TARGET } from "./toolchain.js";

const ARM = "aarch64-unknown-linux-gnu";
const STRICT = ["--", "--deny", "warnings"];

/** @param {string[]} names */
const packages = (...names) => names.flatMap((name) => ["--package", `minnow-${name}`]);

export function lintRust() {
  run("cargo", ["clippy", "--locked", "--workspace", "--all-targets", ...STRICT]);
  const wasm = [
    "--locked",
    "--target",
    WASM_TARGET,
    ...packages("wasm", "wasm-gpu", "wasm-grammar", "conformance"),
  ];
  for (const features of ["", "relaxed"]) {
    run("cargo", ["clippy", ...wasm, "--features", features, ...STRICT], {
      env: { RUSTFLAGS: "-Ctarget-feature=+simd128" },
    });
  }
  // This target has no standard library, so the engine cannot reach one through a dependency.
  const bare = ["--target", "wasm32v1-none", "-Zbuild-std=core,alloc"];
  // Apart, since build scripts watch this variable, and all that depends on them would compile again.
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

/** Builds the kernels' checks for ARM, where that can be done. `tests/command/neon.test.js` runs them. */
function buildForArm() {
  rmSync(testFiles.armKernels, { force: true });
  const linker = "aarch64-linux-gnu-gcc";
  if (process.arch === "arm64" || attempt(linker, ["--version"]) === undefined || !addTarget(ARM)) return;
  const place = ["--target", ARM, "--target-dir", targetFolder];
  run("cargo", ["build", "--locked", ...packages("conformance"), "--bin", "conformance", ...place], {
    env: { CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER: linker },
  });
  copyFileSync(join(targetFolder, ARM, "debug", "conformance"), testFiles.armKernels);
}

/** Installs a build of JavaScriptCore that has Safari 26.2's fault in shared memory. Without it, its test is skipped. */
function installBun() {
  if (existsSync(testFiles.bun)) return;
  mkdirSync(bunFolder, { recursive: true });
  attempt("npm", [
    "install",
    "--prefix",
    bunFolder,
    "--no-audit",
    "--no-fund",
    "--ignore-scripts",
    BUN_PACKAGE,
  ]);
}

/** They are made anew each time, so that they test today's converter. */
function makeModels() {
  rmSync(testFiles.models, { recursive: true, force: true });
  const [full = "", , small = ""] = ["F16", "Q8_0", "Q4_0"].map((type) =>
    convertSmolLM2(testFiles.command, "135M", type, testFiles.models),
  );
  for (const type of ["F16", "Q8_0"]) {
    const output = ["--type", type, "--output", join(testFiles.models, `MiniLM-${type}.gguf`)];
    run(testFiles.command, ["convert", "hf:sentence-transformers/all-MiniLM-L6-v2", ...output]);
  }
  // Without llama.cpp, the tests of these two say that they are skipped.
  quantiseWithLlamaCpp(full, "Q4_K_M");
  runLlamaTool("llama-gguf-split", ["--split-max-size", "40M", small, join(testFiles.models, "split")]);
}

export function testNatively() {
  const untested = ["xtask", "minnow-wasm", "minnow-wasm-gpu", "minnow-wasm-grammar"].flatMap((name) => [
    "--exclude",
    name,
  ]);
  const cargo = ["--locked", "--target-dir", targetFolder, "--workspace", ...untested];
  // The tests of the command need the binary, which `cargo test` does not build.
  run("cargo", ["build", ...cargo, "--all-targets"]);
  const fails = (/** @type {string} */ name) =>
    attempt("cargo", ["test", ...cargo, "--lib", name]) === undefined;
  // See tests/native/build.rs.
  if (!isStrict && fails("the_adapter_has_subgroups"))
    process.env.MINNOW_TEST_LACKS = fails("there_is_an_adapter") ? "gpu,subgroups" : "subgroups";
  run("cargo", ["test", ...cargo]);
  // Lavapipe's subgroups then have 8 threads, not 4.
  if (process.env.LP_NATIVE_VECTOR_WIDTH)
    run("cargo", ["test", ...cargo, "--lib", "subgroups"], { env: { LP_NATIVE_VECTOR_WIDTH: "256" } });
  makeModels();
}

export async function prepareWasm() {
  await buildPackage();
  mkdirSync(testFiles.kernels, { recursive: true });
  for (const relaxed of [false, true]) {
    const module = compileWasm("minnow-conformance", { relaxed, threads: false });
    copyFileSync(module, join(testFiles.kernels, relaxed ? "relaxed.wasm" : "simd128.wasm"));
  }
  buildForArm();
  installBun();
}

/** @param {string[]} files */
export function testInNode(files) {
  run(process.execPath, ["--test", "--test-concurrency=1", "--test-reporter=spec", ...files]);
}
