// Builds and runs the Rust tests.

import { attempt, isStrict, run, targetFolder } from "./shell.js";

/** These have no tests, or build only for wasm. */
const UNTESTED = [
  "xtask",
  "minnow-wasm",
  "minnow-wasm-audio",
  "minnow-wasm-gpu",
  "minnow-wasm-grammar",
  "minnow-wasm-image",
];

/** Every Cargo command here takes the same packages and features, so that each crate is compiled once. */
const SELECTION = [
  ...["--locked", "--target-dir", targetFolder, "--workspace"],
  ...UNTESTED.flatMap((name) => ["--exclude", name]),
  // Only CI builds the fuzz targets, since libFuzzer needs a C++ compiler.
  ...(isStrict ? ["--features", "minnow-fuzz/libfuzzer"] : []),
];

/** Builds the tests and also the command, which `cargo test` does not. */
export function buildNative() {
  run("cargo", ["build", ...SELECTION, "--bins", "--tests"]);
}

/**
 * Tells tests/native/build.rs what the GPU lacks, so that the tests which need it count as skipped.
 * In CI they fail instead.
 */
export function probeGpu() {
  const fails = (/** @type {string} */ name) =>
    attempt("cargo", ["test", ...SELECTION, "--lib", name]) === undefined;
  if (!isStrict && fails("the_adapter_has_subgroups"))
    process.env.MINNOW_TEST_LACKS = fails("there_is_an_adapter") ? "gpu,subgroups" : "subgroups";
}

/** Whether any test has this in its name. */
export function hasRustTest(/** @type {string} */ filter) {
  // First, so that a compile error is shown as one.
  buildNative();
  return /: test$/m.test(attempt("cargo", ["test", ...SELECTION, "--tests", "--", "--list", filter]) ?? "");
}

/**
 * Runs some of the tests.
 * @param {string[]} filters Arguments of Rust's test harness.
 */
export function testSome(filters) {
  run("cargo", ["test", ...SELECTION, "--tests", "--", ...filters]);
}

/**
 * Builds the command too, and runs the tests that have none of these in their names.
 * @param {string[]} skipped
 */
export function testExcept(skipped) {
  buildNative();
  testSome(["--quiet", ...skipped.flatMap((name) => ["--skip", name])]);
}

export function testAll() {
  run("cargo", ["test", ...SELECTION, "--no-fail-fast"]);
  // Lavapipe's subgroups then have 8 threads, not 4.
  if (process.env.LP_NATIVE_VECTOR_WIDTH)
    run("cargo", ["test", ...SELECTION, "--lib", "subgroups"], { env: { LP_NATIVE_VECTOR_WIDTH: "256" } });
}
