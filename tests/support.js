// What the command's and the browser's tests share. `npm test` builds and makes everything first.

import assert from "node:assert/strict";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { isStrict, root } from "../scripts/lib/shell.js";
import { testFiles } from "../scripts/lib/test-files.js";

export { testFiles };

export const dataFolder = process.env.MINNOW_TEST_DATA ?? join(root, "..", "shared", "data");

/** A test's options. If `isThere` is false the test counts as skipped, but in CI its file fails. */
export function needs(isThere, what) {
  assert.ok(isThere || !isStrict, `this file's tests need ${what}`);
  return { skip: !isThere && `it needs ${what}` };
}

/** Whether to run the cases that take minutes. */
export const isLarge = process.env.MINNOW_TEST_LARGE === "1";

export const needsData = needs(existsSync(dataFolder), "the public test data in MINNOW_TEST_DATA");
export const needsLlama = needs(existsSync(testFiles.llama), "llama.cpp, which micromamba installs");

export const modelName = (type) => `SmolLM2-135M-Instruct-${type}.gguf`;
export const modelPath = (type) => join(testFiles.models, modelName(type));
export const whisperPath = (type) => join(testFiles.models, `whisper-tiny-${type}.gguf`);

export function recorded(name) {
  return JSON.parse(readFileSync(join(root, "tests", "recorded", name), "utf8"));
}

const scratch = mkdtempSync(join(tmpdir(), "minnow-test-"));
process.on("exit", () => rmSync(scratch, { recursive: true, force: true, maxRetries: 5 }));

export function scratchFolder() {
  return mkdtempSync(join(scratch, "folder-"));
}

/** Closes `resource` when the file's tests end. */
export function closing(resource) {
  after(() => resource.close());
  return resource;
}
