// `npm test`: sets up what it needs, and runs every test.

import { copyFileSync, mkdirSync, readdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import { findChromium } from "./lib/browser.js";
import { buildPackage, compileWasm, prepare, targetFolder } from "./lib/build.js";
import { convertSmolLM2, quantiseWithLlamaCpp, runLlamaTool } from "./lib/models.js";
import { attempt, root, run, say } from "./lib/shell.js";
import { testFiles } from "./lib/test-files.js";
import { addTarget } from "./lib/toolchain.js";

const ARM = "aarch64-unknown-linux-gnu";
const CARGO = ["--locked", "--target-dir", targetFolder];

/** On x86 Linux, the NEON kernels run under an emulator. */
function testNeon() {
  if (process.arch === "arm64") return;
  const hasTools = ["qemu-aarch64", "aarch64-linux-gnu-gcc"].every(
    (tool) => attempt(tool, ["--version"]) !== undefined,
  );
  if (!hasTools || !addTarget(ARM))
    return say(
      "SKIPPED the NEON kernels: they need qemu-aarch64, aarch64-linux-gnu-gcc and Rust's ARM target",
    );
  const env = {
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER: "aarch64-linux-gnu-gcc",
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER: "qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu",
  };
  run(
    "cargo",
    ["run", ...CARGO, "--package", "minnow-conformance", "--bin", "conformance", "--target", ARM],
    { env },
  );
}

/** They are made anew each time, so that they test today's converter. */
function makeModels() {
  rmSync(testFiles.models, { recursive: true, force: true });
  const [full = "", , small = ""] = ["F16", "Q8_0", "Q4_0"].map((type) =>
    convertSmolLM2(testFiles.command, "135M", type, testFiles.models),
  );
  // Without llama.cpp, the tests of these two say that they are skipped.
  quantiseWithLlamaCpp(full, "Q4_K_M");
  runLlamaTool("llama-gguf-split", ["--split-max-size", "40M", small, join(testFiles.models, "split")]);
}

prepare();
// The tests of the command need the binary, which `cargo test` does not build.
run("cargo", ["build", ...CARGO, "--workspace", "--all-targets"]);
run("cargo", ["test", ...CARGO, "--workspace"]);
testNeon();

buildPackage();
mkdirSync(testFiles.kernels, { recursive: true });
for (const relaxed of [false, true]) {
  const module = compileWasm("minnow-conformance", { relaxed, threads: false });
  copyFileSync(module, join(testFiles.kernels, relaxed ? "relaxed.wasm" : "simd128.wasm"));
}
makeModels();
await findChromium();

const files = readdirSync(join(root, "tests"), { recursive: true, encoding: "utf8" }).filter((name) =>
  name.endsWith(".test.js"),
);
// One file at a time: each uses every core.
run(process.execPath, [
  "--test",
  "--test-concurrency=1",
  "--test-reporter=spec",
  ...files.map((name) => join("tests", name)),
]);
