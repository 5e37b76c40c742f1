// Tracks the newer file versions that one load attempt has used. They replace the stored versions only once
// the whole load has succeeded, since a model, its LoRA adapters and its draft model must match each other.

import type { Entry } from "../../storage/layout.js";
import type { StoreLocation } from "./locate.js";
import { ModelFolder, openStore } from "./model-folder.js";

export class Replacements {
  /** Whether to try versions that `refresh` brought. One that `sha256` asks for is always used. */
  readonly takesOptional: boolean;
  /** Whether such a version was tried, in which case a failed load can fall back to the stored ones. */
  hasOptional = false;
  /** Why the stored version of something is used, and not the server's. */
  readonly reasons: string[] = [];
  readonly #tried: [StoreLocation, Entry][] = [];

  constructor(takesOptional: boolean) {
    this.takesOptional = takesOptional;
  }

  /** Call it before loading the folder's `next`. */
  async add(folder: ModelFolder, next: Entry): Promise<void> {
    this.#tried.push([folder.location, next]);
    await folder.setNext({ ...next, isTried: true });
  }

  /**
   * Makes the tried versions current. The model has loaded, so failures are ignored, and the next `refresh`
   * tries again.
   */
  async promote(): Promise<void> {
    const store = this.#tried.length > 0 ? await openStore(false) : undefined;
    for (const [location, { storedAt }] of this.#tried) {
      // Another tab may have brought yet another version meanwhile.
      const promote = async (folder: ModelFolder) =>
        folder.next?.storedAt === storedAt && folder.promote(folder.next);
      if (store) await ModelFolder.with(store, location, promote).catch(() => undefined);
    }
  }
}
