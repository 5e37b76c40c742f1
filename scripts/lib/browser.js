// Finds or installs Chromium.

import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { root, runPackage } from "./shell.js";

const NAMES = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"];

/** Prefers $CHROMIUM, then one on the PATH, then Playwright's own. */
export async function findChromium() {
  const { chromium } = await import("playwright-core");
  const onPath = NAMES.flatMap((name) =>
    (process.env.PATH ?? root).split(delimiter).map((folder) => join(folder, name)),
  );
  const found =
    process.env.CHROMIUM || [...onPath, chromium.executablePath()].find((path) => existsSync(path));
  if (!found) runPackage("playwright-core/cli.js", ["install", "--no-shell", "chromium"]);
  return found ?? chromium.executablePath();
}

/**
 * Starts Chromium with a profile on disk, since a private window keeps its storage in memory.
 * @param {string} profile
 * @param {string[]} [args]
 */
export async function launchChromium(profile, args = []) {
  const { chromium } = await import("playwright-core");
  return chromium.launchPersistentContext(profile, { executablePath: await findChromium(), args });
}

/** Makes the page that runs it look like one in a browser without relaxed SIMD. */
export function hideRelaxedSimd() {
  const validate = WebAssembly.validate;
  WebAssembly.validate = (bytes) => !(bytes instanceof Uint8Array && bytes.includes(0x92)) && validate(bytes);
}
