// A file that says who holds a lock, and that the holder touches as its heartbeat.
//
// The system's locks reach only processes that have one network namespace, and one path to the store. Others, such as
// containers that share the folder, take turns by this file.

import type { Heartbeat } from "../heartbeat.js";
import { folderName } from "../names.js";
import { node } from "./builtins.js";

const BEAT_MS = 1000;
/** A holder that the system's lock cannot speak for counts as dead after this long. */
const DEAD_AFTER_MS = 15_000;

const fs = () => node().getBuiltinModule("node:fs");

/** The lock works without the file, as on a disk that is full. */
function attempt<T>(action: () => T): T | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}

async function pathFor(folder: string, key: string): Promise<string> {
  return `${folder}/locks/${await folderName(key)}.holder`;
}

function touchedAt(path: string): number | undefined {
  return attempt(() => fs().statSync(path).mtimeMs);
}

/** Call it with the system's lock held. Gives a function that releases the file, or nothing if another holds it. */
export async function claimHolderFile(folder: string, key: string): Promise<(() => void) | undefined> {
  const path = await pathFor(folder, key);
  const namespace = attempt(() => fs().readlinkSync("/proc/self/ns/net"));
  const scope = JSON.stringify([node().getBuiltinModule("node:os").hostname(), namespace, folder]);
  const release = () => attempt(() => fs().rmSync(path));
  // In this scope, whoever left it has lost the system's lock, and so has ended.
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
