// `npm test`: sets up what it needs, and runs every test.

import { readdirSync } from "node:fs";
import { join } from "node:path";
import { findChromium } from "./lib/browser.js";
import { prepare } from "./lib/build.js";
import { root, together } from "./lib/shell.js";
import { useSoftwareGpu } from "./lib/software-gpu.js";

const checks = new URL("lib/checks.js", import.meta.url);

prepare();
useSoftwareGpu();
await together([checks, "testNatively"], [checks, "prepareWasm"]);
await findChromium();

const files = readdirSync(join(root, "tests"), { recursive: true, encoding: "utf8" })
  .filter((name) => name.endsWith(".test.js"))
  .map((name) => join("tests", name));
// The GPU's tests mostly wait for one core to compile shaders.
const isGpu = (/** @type {string} */ name) => name.endsWith("gpu.test.js");
await together(
  [checks, "testInNode", files.filter(isGpu)],
  [checks, "testInNode", files.filter((name) => !isGpu(name))],
);
