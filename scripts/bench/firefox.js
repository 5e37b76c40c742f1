// Runs a trial in a new Firefox. Playwright drives only a patched one, so the page reports back itself.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { attempt, fail } from "../lib/shell.js";

/** @import { Visit } from "./browsers.js" */

/** A new browser is busy with itself for about this long. */
const SETTLE_MS = 8000;

/** @type {Visit} */
export async function inFirefox({ origin, profile, runScript }, inPage, trial) {
  const command =
    ["firefox", "firefox-esr"].find((name) => attempt(name, ["--version"]) !== undefined) ??
    fail("there is no Firefox on the PATH");
  const result = runScript(
    `new Promise((resolve) => setTimeout(resolve, ${SETTLE_MS})).then(() => (${inPage})(${JSON.stringify(trial)}))`,
  );
  const folder = join(profile, "firefox");
  mkdirSync(folder, { recursive: true });
  const browser = spawn(command, ["--headless", "--no-remote", "--profile", folder, `${origin}/run`], {
    stdio: "ignore",
  });
  const exited = once(browser, "exit");
  try {
    return await Promise.race([result, exited.then(() => Promise.reject(new Error("Firefox ended early")))]);
  } finally {
    browser.kill();
    await exited;
  }
}
