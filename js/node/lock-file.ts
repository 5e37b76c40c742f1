// A lock file that names the holder, who touches it as a heartbeat.
//
// The operating system's locks reach only processes with the same network namespace and the same path to the
// store. Others, such as containers that share the folder, exclude each other through this file.

import type { Heartbeat } from "../storage/heartbeat.js";
import { sha256Hex } from "../storage/sha256.js";
import { node } from "./builtins.js";

const BEAT_MS = 1000;
/** A holder in another scope counts as dead after this long without a heartbeat. */
const DEAD_AFTER_MS = 15_000;

const fs = () => node().getBuiltinModule("node:fs");

/** Ignores errors, since the lock must work without the file, as on a full disk. */
function attempt<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}

async function pathFor(folder: string, key: string): Promise<string> {
  return `${folder}/locks/${await sha256Hex(key)}.holder`;
}

function touchedAt(path: string): number | undefined {
  return attempt(() => fs().statSync(path).mtimeMs);
}

/**
 * Call it with the operating system's lock held. Returns a function that releases the file, or `undefined` if
 * another process holds it.
 */
export async function claimHolderFile(folder: string, key: string): Promise<(() => void) | undefined> {
  const path = await pathFor(folder, key);
  const namespace = attempt(() => fs().readlinkSync("/proc/self/ns/net"));
  const scope = JSON.stringify([node().getBuiltinModule("node:os").hostname(), namespace, folder]);
  const release = () => attempt(() => fs().rmSync(path));
  // A file from this same scope is stale: its writer no longer holds the operating system's lock, so it has
  // exited.
  const isAbandoned =
    attempt(() => fs().readFileSync(path, "utf8")) === scope ||
    Date.now() - (touchedAt(path) ?? Date.now()) > DEAD_AFTER_MS;
  if (isAbandoned) release();
  try {
    fs().mkdirSync(`${folder}/locks`, { recursive: true, mode: 0o700 });
    fs().writeFileSync(path, scope, { flag: "wx" });
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === "EEXIST") return undefined;
  }
  return release;
}

export async function heartbeatFor(folder: string, key: string): Promise<Heartbeat> {
  const path = await pathFor(folder, key);
  const beat = () => attempt(() => fs().utimesSync(path, new Date(), new Date()));
  let timer: NodeJS.Timeout | undefined;
  let lastSeen = touchedAt(path);
  return {
    start() {
      timer = node().getBuiltinModule("node:timers").setInterval(beat, BEAT_MS).unref();
    },
    beat,
    poll() {
      const before = lastSeen;
      lastSeen = touchedAt(path);
      return lastSeen !== before;
    },
    close: () => clearInterval(timer),
  };
}
