// Finds and runs the JavaScript tests.

import { readdirSync } from "node:fs";
import { join } from "node:path";
import { root, run } from "./shell.js";

/** Every test file's path from the root, with forward slashes. */
export function jsTestFiles() {
  return readdirSync(join(root, "tests"), { recursive: true, encoding: "utf8" })
    .filter((name) => name.endsWith(".test.js") && !name.includes("node_modules"))
    .map((name) => `tests/${name.replaceAll("\\", "/")}`);
}

/** @param {string[]} files */
export function testInNode(files) {
  // With no file named, Node would look for its own.
  if (files.length === 0) return;
  run(process.execPath, ["--test", "--test-concurrency=2", "--test-reporter=spec", ...files]);
}
