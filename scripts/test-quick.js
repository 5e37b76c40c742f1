// `npm run test:quick`: the engine, the runtime and the package, on tiny models, with one wasm build.

import { prepare } from "./lib/build.js";
import { testInNode } from "./lib/js-tests.js";
import { together } from "./lib/shell.js";

/** Parts of the names of the Rust tests that are left to `npm test`. */
const SLOW_RUST_TESTS = ["gpu::", "tuning::", "fuzzing::", "vocabularies::"];

/** These need no browser, no real model and no grammar, and they run on one thread. */
const FILES = ["tests/node/tiny.test.js", "tests/node/metadata.test.js"];

/** V8 has relaxed SIMD from version 11.4. */
const MODULE = Number.parseFloat(process.versions.v8) >= 11.4 ? "relaxed" : "simd128";

prepare();
await together(
  [new URL("lib/rust-tests.js", import.meta.url), "testExcept", SLOW_RUST_TESTS],
  [new URL("lib/build.js", import.meta.url), "buildPackage", [MODULE]],
);
testInNode(FILES);
