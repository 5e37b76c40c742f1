// The newer versions that one attempt at a load has used. They replace the stored ones only once all of it has worked,
// since a model, its adapters and its draft must fit each other.

import type { Entry } from "../../entries.js";
import type { Location } from "./locate.js";
import { openStore, Slot } from "./slot.js";

export class Replacements {
  /** Whether to try versions that `refresh` brought. One that `sha256` asks for is always used. */
  readonly takesOptional: boolean;
  /** Whether it has done so, and so has stored versions to fall back on. */
  hasOptional = false;
  /** Why the stored version of something is used, and not the server's. */
  readonly reasons: string[] = [];
  readonly #tried: [Location, Entry][] = [];

  constructor(takesOptional: boolean) {
    this.takesOptional = takesOptional;
  }

  /** Call it before loading the slot's `next`. */
  async add(slot: Slot, next: Entry): Promise<void> {
    this.#tried.push([slot.location, next]);
    await slot.setNext({ ...next, isTried: true });
  }

  /** The model has loaded, so nothing here is an error. What cannot be replaced now is at the next `refresh`. */
  async promote(): Promise<void> {
    const store = this.#tried.length > 0 ? await openStore(false) : undefined;
    for (const [location, { storedAt }] of this.#tried) {
      // Another tab may have brought yet another version meanwhile.
      const promote = async (slot: Slot) => slot.next?.storedAt === storedAt && slot.promote(slot.next);
      if (store) await Slot.with(store, location, promote).catch(() => undefined);
    }
  }
}
