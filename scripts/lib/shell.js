// Runs the tools that the scripts need, and reports their failures in one line.

import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { existsSync, statSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const root = fileURLToPath(new URL("../..", import.meta.url));
export const targetFolder = join(root, "target");

export const executable = (/** @type {string} */ name) =>
  process.platform === "win32" ? `${name}.exe` : name;

/** Toolchains and models are kept here, outside the checkout. The `minnow` command uses it too. */
export const cacheFolder =
  process.env.MINNOW_CACHE ||
  join(process.env.XDG_CACHE_HOME || process.env.LOCALAPPDATA || join(homedir(), ".cache"), "minnow");

/** @typedef {{ env?: NodeJS.ProcessEnv, cwd?: string }} RunOptions */

/**
 * @param {string} message
 * @returns {never}
 */
export function fail(message) {
  console.error(`minnow: ${message}`);
  process.exit(1);
}

/** @param {string} message */
export function say(message) {
  console.error(`minnow: ${message}`);
}

/** In CI, a test that lacks a tool or an input fails. Elsewhere it counts as skipped. */
export const isStrict = process.env.MINNOW_TEST_STRICT !== undefined;

/**
 * Runs a command with its output shown, and ends the script if it fails.
 * @param {string} command
 * @param {string[]} args
 * @param {RunOptions} [options]
 */
export function run(command, args, { env, cwd = root } = {}) {
  // To standard error, which leaves standard output to a script's own result.
  const result = spawnSync(command, args, { cwd, env: { ...process.env, ...env }, stdio: ["inherit", 2, 2] });
  if (result.status !== 0)
    fail(`\`${[command, ...args].join(" ")}\` failed${result.error ? `: ${result.error.message}` : ""}`);
}

/**
 * Runs lanes of work side by side, each in a process of its own, since much of a build uses one core.
 * A lane is the URL of a module, a function that it exports, and the arguments.
 * @param {[string | URL, string, ...unknown[]][]} lanes
 */
export async function together(...lanes) {
  const call =
    "const [url, name, ...args] = JSON.parse(process.argv[1]); await (await import(url))[name](...args);";
  const ends = lanes.map((lane) => {
    const args = ["--input-type=module", "--eval", call, JSON.stringify(lane)];
    return once(spawn(process.execPath, args, { cwd: root, stdio: ["ignore", 2, 2] }), "exit");
  });
  const statuses = await Promise.all(ends);
  const failed = lanes.filter((_, index) => statuses[index]?.[0] !== 0);
  if (failed.length > 0) fail(`${failed.map((lane) => lane[1]).join(" and ")} failed; the cause is above`);
}

/**
 * Gives a command's output, or `undefined` if it is missing or fails.
 * @param {string} command
 * @param {string[]} args
 * @param {RunOptions} [options]
 */
export function attempt(command, args, { env, cwd = root } = {}) {
  const result = spawnSync(command, args, {
    cwd,
    env: { ...process.env, ...env },
    encoding: "utf8",
    maxBuffer: 1 << 28,
  });
  return result.status === 0 ? result.stdout.trim() : undefined;
}

/**
 * Runs a script of an installed package.
 * @param {string} script Its path under node_modules.
 * @param {string[]} args
 */
export function runPackage(script, args) {
  run(process.execPath, [join(root, "node_modules", script), ...args]);
}

/** @param {string[]} args */
export function npm(args) {
  // On Windows `npm` is a batch file, which cannot be started directly.
  const script = process.env.npm_execpath;
  if (script?.endsWith("npm-cli.js")) run(process.execPath, [script, ...args]);
  else run("npm", args);
}

export function installPackages() {
  const installed = join(root, "node_modules", ".package-lock.json");
  const isCurrent =
    existsSync(installed) && statSync(installed).mtimeMs >= statSync(join(root, "package-lock.json")).mtimeMs;
  // Within `npm install` they have just been put in place.
  const isInstalling =
    process.env.npm_lifecycle_event === "prepare" && existsSync(join(root, "node_modules", "typescript"));
  if (!isCurrent && !isInstalling)
    npm(["ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund"]);
}
