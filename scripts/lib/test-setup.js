// The two lanes that `npm test` starts with. They make what the JavaScript tests use: see test-files.js.

import { copyFileSync, existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { buildPackage } from "./build.js";
import { crateDigest } from "./digest.js";
import { convertSmolLM2, quantiseWithLlamaCpp, runLlamaTool } from "./models.js";
import { buildNative, probeGpu, testAll, testSome } from "./rust-tests.js";
import { attempt, run, targetFolder } from "./shell.js";
import { ARM_DENO_PACKAGE, armDenoFolder, BUN_PACKAGE, bunFolder, testFiles } from "./test-files.js";
import { addTarget } from "./toolchain.js";
import { compileWasm } from "./wasm.js";

const ARM = "aarch64-unknown-linux-gnu";

const SEARCH_MODELS = [
  { name: "MiniLM", repository: "sentence-transformers/all-MiniLM-L6-v2", types: ["F16", "Q8_0"] },
  {
    name: "multilingual-MiniLM",
    repository: "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    types: ["F16"],
  },
  { name: "ms-marco-MiniLM", repository: "cross-encoder/ms-marco-MiniLM-L6-v2", types: ["F16"] },
];

/** Builds the kernels' checks for ARM, where that can be done. `tests/command/arm.test.js` runs them. */
function buildForArm() {
  rmSync(testFiles.armKernels, { force: true });
  const linker = "aarch64-linux-gnu-gcc";
  if (process.arch === "arm64" || attempt(linker, ["--version"]) === undefined || !addTarget(ARM)) return;
  const place = ["--target", ARM, "--target-dir", targetFolder];
  run("cargo", ["build", "--locked", "--package", "minnow-conformance", "--bin", "conformance", ...place], {
    env: { CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER: linker },
  });
  copyFileSync(join(targetFolder, ARM, "debug", "conformance"), testFiles.armKernels);
}

/**
 * Installs a package that has a program, even one for another processor. Without it, its test is skipped.
 * @param {string} name
 * @param {string} folder
 * @param {string} program
 */
function install(name, folder, program) {
  if (existsSync(program)) return;
  mkdirSync(folder, { recursive: true });
  attempt("npm", [
    "install",
    "--prefix",
    folder,
    "--force",
    "--no-audit",
    "--no-fund",
    "--ignore-scripts",
    name,
  ]);
}

/** Converts the real models, and again whenever the converter changes, so that they test today's. */
function makeModels() {
  const stamp = join(testFiles.models, "stamp");
  const digest = crateDigest("minnow-toolkit", [], [readFileSync(new URL(import.meta.url), "utf8")]);
  if (existsSync(stamp) && readFileSync(stamp, "utf8") === digest) return;
  rmSync(testFiles.models, { recursive: true, force: true });
  const [f16 = "", , q4 = ""] = ["F16", "Q8_0", "Q4_0"].map((type) =>
    convertSmolLM2(testFiles.command, "135M", type, testFiles.models),
  );
  for (const { name, repository, types } of SEARCH_MODELS) {
    for (const type of types) {
      const output = ["--type", type, "--output", join(testFiles.models, `${name}-${type}.gguf`)];
      run(testFiles.command, ["convert", `hf:${repository}`, ...output]);
    }
  }
  for (const type of ["F16", "Q8_0"]) {
    const path = (prefix = "") => join(testFiles.models, `${prefix}SmolVLM-256M-Instruct-${type}.gguf`);
    const output = ["--type", type, "--output", path(), "--projector", path("mmproj-")];
    run(testFiles.command, ["convert", "hf:HuggingFaceTB/SmolVLM-256M-Instruct", ...output]);
    const speech = ["--type", type, "--output", join(testFiles.models, `whisper-tiny-${type}.gguf`)];
    run(testFiles.command, ["convert", "hf:openai/whisper-tiny", ...speech]);
  }
  // Without llama.cpp, the tests of its two files are skipped, and the next run tries again.
  if (!quantiseWithLlamaCpp(f16, "Q4_K_M")) return;
  runLlamaTool("llama-gguf-split", ["--split-max-size", "40M", q4, join(testFiles.models, "split")]);
  writeFileSync(stamp, digest);
}

/**
 * Runs the Rust tests that match, and makes the command and the models for these JavaScript test files.
 * @param {string} filter
 * @param {string[]} files
 */
export function testNatively(filter, files) {
  buildNative();
  if (files.length > 0) makeModels();
  probeGpu();
  if (filter === "") testAll();
  else testSome([filter]);
}

/**
 * Builds the package, and what only some of these test files need.
 * @param {string[]} files
 */
export async function preparePackage(files) {
  if (files.length === 0) return;
  const runs = (/** @type {string} */ name) => files.some((file) => file.endsWith(`${name}.test.js`));
  await buildPackage();
  mkdirSync(testFiles.kernels, { recursive: true });
  for (const relaxed of runs("kernels") || runs("arm") ? [false, true] : []) {
    const module = compileWasm({ crate: "minnow-conformance", relaxed });
    copyFileSync(module, join(testFiles.kernels, relaxed ? "relaxed.wasm" : "simd128.wasm"));
  }
  if (runs("arm")) buildForArm();
  if (runs("arm") && existsSync(testFiles.armKernels))
    install(ARM_DENO_PACKAGE, armDenoFolder, testFiles.armDeno);
  // This build of JavaScriptCore has Safari 26.2's fault in shared memory.
  if (runs("memory")) install(BUN_PACKAGE, bunFolder, testFiles.bun);
}
