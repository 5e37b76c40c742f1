// The parts of `navigator` that Minnow uses. In Node, a folder and the system's locks stand in for them.

import { isNode } from "./node/builtins.js";
import { nodeSystem } from "./node/system.js";

/** A browser has no storage or locks outside a secure context, whatever the types say. */
export type System = Pick<typeof navigator, "hardwareConcurrency" | "locks" | "storage">;

export function system(): System {
  return isNode() ? nodeSystem() : navigator;
}
