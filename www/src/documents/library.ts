// The user's files, kept as text in the Cache API, and the retrieval of passages from them.

import type { Model } from "minnow-llm";
import { STORAGE_PREFIX } from "../page.js";
import { type Passage, toPassages } from "./passages.js";
import { type IndexedPassage, indexPassages, search } from "./search.js";

const CACHE = `${STORAGE_PREFIX}documents`;
const MAX_PASSAGES = 4;

export interface Sources {
  passages: Passage[];
  /** `false` if nothing matched the question, and these are the files' first passages. */
  isMatch: boolean;
}

function urlOf(name: string): string {
  return `/documents/${encodeURIComponent(name)}`;
}

export class Library {
  readonly #files = new Map<string, Promise<IndexedPassage[]>>();
  readonly ready = this.#restore();

  /** Where the browser gives no storage, the library starts empty. */
  async #restore(): Promise<void> {
    try {
      const cache = await caches.open(CACHE);
      for (const { url } of await cache.keys()) {
        const text = await (await cache.match(url))?.text();
        if (text) this.#index(decodeURIComponent(url.slice(url.lastIndexOf("/") + 1)), text);
      }
    } catch {}
  }

  #index(name: string, text: string): void {
    this.#files.set(name, indexPassages(toPassages(name, text)));
  }

  get names(): string[] {
    return [...this.#files.keys()];
  }

  /** Replaces any file of the same name. Resolves to whether it will outlive the page. */
  async add(name: string, text: string): Promise<boolean> {
    await this.ready;
    this.#index(name, text);
    try {
      await (await caches.open(CACHE)).put(urlOf(name), new Response(text));
      return true;
    } catch {
      return false;
    }
  }

  async remove(name: string): Promise<void> {
    this.#files.delete(name);
    try {
      await (await caches.open(CACHE)).delete(urlOf(name));
    } catch {}
  }

  /**
   * Finds the best passages that fit in half of the model's context. A follow-up such as "Why?" matches
   * nothing, and then the `earlier` question is used.
   */
  async retrieve(model: Model, question: string, earlier = ""): Promise<Sources> {
    await this.ready;
    const files = await Promise.all(this.#files.values());
    if (files.length === 0)
      throw new Error("There is no file to answer from. Use “Add files”, or drop one here.");
    const index = files.flat();
    const own = search(index, question);
    const matches = own.length > 0 ? own : search(index, earlier);
    const openings = files
      .flatMap((file) => [...file.slice(0, MAX_PASSAGES).entries()])
      .sort(([first], [second]) => first - second)
      .map(([, { passage }]) => passage);
    const passages: Passage[] = [];
    let room = model.info.contextLength / 2;
    for (const passage of (matches.length > 0 ? matches : openings).slice(0, MAX_PASSAGES)) {
      room -= (await model.tokenize(passage.text)).length;
      if (room < 0 && passages.length > 0) break;
      passages.push(passage);
    }
    return { passages, isMatch: matches.length > 0 };
  }
}
