// Runs the `minnow` command, and other programs, for the tests in this folder.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { scratchFolder, testFiles } from "../support.js";

const cache = scratchFolder();

/** Starts a program. The promise resolves to its status and output, and has the process as `child`. */
export function start(program, args, input = "", env = {}) {
  const child = spawn(program, args.map(String), { env: { ...process.env, MINNOW_CACHE: cache, ...env } });
  const result = { stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"]) {
    child[name].setEncoding("utf8").on("data", (text) => {
      result[name] += text;
    });
  }
  child.stdin.on("error", () => {}).end(input);
  const ended = new Promise((resolve, reject) =>
    child.on("error", reject).on("close", (status) => resolve({ ...result, status })),
  );
  return Object.assign(ended, { child });
}

export const minnow = (...args) => start(testFiles.command, args);

export async function minnowJson(...args) {
  const { status, stdout, stderr } = await minnow(...args, "--json");
  assert.equal(status, 0, stderr);
  return JSON.parse(stdout);
}

export async function assertFails(args, cause) {
  const { status, stdout, stderr } = await minnow(...args);
  assert.match(stderr, cause);
  assert.doesNotMatch(stderr, /panicked/);
  assert.equal(stdout, "");
  assert.ok(status === 1 || status === 2, `status ${status}`);
}
