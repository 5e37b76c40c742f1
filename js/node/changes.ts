// Tells the processes that share a store that a saved session has changed, through a folder that they watch.

import type { Changes } from "../storage/changes.js";
import { node } from "./builtins.js";

const fs = () => node().getBuiltinModule("node:fs");

export function changesIn(store: string): Changes {
  const watched = `${store}/changes`;
  return {
    announceChange(folder) {
      // The file's name is the whole message.
      const path = `${watched}/${folder}.${crypto.randomUUID()}`;
      try {
        fs().writeFileSync(path, "");
        fs().rmSync(path);
      } catch {
        // No process has ever watched, or the disk is full. Every turn reads the history in any case.
      }
    },
    watchChanges(listener) {
      fs().mkdirSync(watched, { recursive: true, mode: 0o700 });
      // A file is reported when it is made, and may be again when it is removed.
      const seen = new Set<string>();
      const watcher = fs().watch(watched, { persistent: false }, (event, name) => {
        if (event !== "rename" || !name || seen.delete(name)) return;
        seen.add(name);
        listener(name.replace(/\..*/, ""));
      });
      watcher.on("error", () => watcher.close());
      return () => watcher.close();
    },
  };
}
