// What Minnow uses of the browser: storage, locks, messages between tabs and the number of cores. node/
// implements them for Node.

import { isNode, node } from "../node/builtins.js";
import { nodeSystem } from "../node/system.js";
import { browserChanges, type Changes } from "./changes.js";
import { browserHeartbeat, type Heartbeat } from "./heartbeat.js";

/** A browser has no storage or locks outside a secure context, whatever the types say. */
export interface System extends Changes, Pick<typeof navigator, "hardwareConcurrency" | "locks" | "storage"> {
  heartbeatFor(lockName: string): Promise<Heartbeat>;
}

export function system(): System {
  if (isNode()) return nodeSystem();
  const { hardwareConcurrency, locks, storage } = navigator;
  return {
    ...browserChanges,
    hardwareConcurrency,
    locks,
    storage,
    heartbeatFor: async (name) => browserHeartbeat(name),
  };
}

const GIB = 2 ** 30;

/** The device's memory. Of the browsers only Chromium reports it, so elsewhere a modest phone or computer is assumed. */
export function deviceBytes(): number {
  if (isNode())
    return Math.min(node().getBuiltinModule("node:os").totalmem(), node().constrainedMemory() || Infinity);
  const { deviceMemory } = navigator as { deviceMemory?: number };
  return GIB * (deviceMemory ?? (isMobile() ? 2 : 8));
}

export function isMobile(): boolean {
  const { userAgent = "", maxTouchPoints = 0 } = (globalThis.navigator ?? {}) as {
    userAgent?: string;
    maxTouchPoints?: number;
  };
  // An iPad says that it is a Mac.
  return /Mobi|Android/.test(userAgent) || (/Macintosh/.test(userAgent) && maxTouchPoints > 1);
}
