// What Minnow uses of the browser: storage, locks, messages between tabs and the number of cores. node/
// implements them for Node.

import { isNode } from "../node/builtins.js";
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
