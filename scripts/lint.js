// `npm run lint`: formatters and linters on all code, and the type checker on the source.

import { buildPackage, prepare } from "./lib/build.js";
import { run, runPackage } from "./lib/shell.js";
import { WASM_TARGET } from "./lib/toolchain.js";

const STRICT = ["--", "--deny", "warnings"];
const WASM = [
  "--locked",
  "--target",
  WASM_TARGET,
  "--package",
  "minnow-wasm",
  "--package",
  "minnow-wasm-gpu",
  "--package",
  "minnow-conformance",
];

prepare();
run("cargo", ["fmt", "--all", "--check"]);
runPackage("@biomejs/biome/bin/biome", ["ci", "--error-on-warnings"]);
run("cargo", ["clippy", "--locked", "--workspace", "--all-targets", ...STRICT]);
for (const features of ["", "relaxed"]) {
  run("cargo", ["clippy", ...WASM, "--features", features, ...STRICT], {
    env: { RUSTFLAGS: "-Ctarget-feature=+simd128" },
  });
}
// This target has no standard library, so the engine cannot reach one through a dependency.
run(
  "cargo",
  ["check", "--locked", "--package", "minnow-engine", "--target", "wasm32v1-none", "-Zbuild-std=core,alloc"],
  {
    env: { RUSTC_BOOTSTRAP: "1" },
  },
);
// Building type-checks the package and the playground.
buildPackage();
runPackage("typescript/bin/tsc", ["--project", "scripts"]);
