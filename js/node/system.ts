// Node's implementation of `System`: a folder as storage, and operating system locks.

import type { System } from "../storage/system.js";
import { node } from "./builtins.js";
import { changesIn } from "./changes.js";
import { openDirectory } from "./folder.js";
import { heartbeatFor } from "./lock-file.js";
import { locksFor } from "./locks.js";

/** In the same cache folder as the `minnow` command's downloads. */
function storeFolder(): string {
  const { env } = node();
  const { resolve } = node().getBuiltinModule("node:path");
  const cache = () =>
    env.XDG_CACHE_HOME || env.LOCALAPPDATA || resolve(node().getBuiltinModule("node:os").homedir(), ".cache");
  return resolve(env.MINNOW_CACHE || resolve(cache(), "minnow"), "store");
}

export function nodeSystem(): System {
  const folder = storeFolder();
  const storage = {
    getDirectory: async () => openDirectory(folder, true),
    async estimate() {
      openDirectory(folder, true);
      const { blocks, bavail, bsize } = node().getBuiltinModule("node:fs").statfsSync(folder);
      return { quota: blocks * bsize, usage: (blocks - bavail) * bsize };
    },
    persist: async () => true,
    persisted: async () => true,
  };
  const hardwareConcurrency = node().getBuiltinModule("node:os").availableParallelism();
  return {
    ...changesIn(folder),
    hardwareConcurrency,
    locks: locksFor(folder),
    storage,
    heartbeatFor: (key) => heartbeatFor(folder, key),
  };
}
