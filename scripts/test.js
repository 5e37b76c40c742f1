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
// These take about one core, or wait for a time limit, so they can run beside the rest.
const isLight = (/** @type {string} */ name) =>
  /(gpu|neon|frozen|downloads|files|stored|metadata|schemas)\.test\.js$/.test(name);
await together(
  [checks, "testInNode", files.filter(isLight)],
  [checks, "testInNode", files.filter((name) => !isLight(name))],
);
