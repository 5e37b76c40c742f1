// A saved session's history: minnow/sessions-v1/<SHA-256 of its name>/history.jsonl.
//
// The first line is `{ version: 2, name, id }`, and each later one is a `Change`. Lines are only ever added, so a write
// that fails cannot harm earlier turns, and a turn reads and writes only what is new. A last line that is not whole was
// never reported as saved, and the next one goes over it. Version 1 kept the whole history in two files, and the first
// save moves it here.

import { invalid, toJson } from "./arguments.js";
import type { Caller } from "./caller.js";
import { MinnowError, messageOf } from "./errors.js";
import { isNamed, openFolder } from "./opfs.js";
import { HISTORY_FILE, SESSIONS_FOLDER } from "./protocol.js";
import type { Message, Tool } from "./types.js";

const VERSION_1_FILES = ["history.json", "history-copy.json"];
const LINE_FEED = 0x0a;

export interface History {
  /** The system and developer messages that come first. */
  system: readonly Message[];
  /** All the others. */
  turns: readonly Message[];
  tools?: readonly Tool[] | undefined;
  tokenCount: number;
  /**
   * How many of the oldest `turns` the last prompt left out, in a context of this length. The next prompt starts at the
   * same place, and so finds its KV cache.
   */
  window?: { dropped: number; contextLength: number } | undefined;
}

export const EMPTY_HISTORY: History = { system: [], turns: [], tokenCount: 0 };

/** Its `turns` are added to the history's. Its `system` and `tools` are there only if they changed. */
interface Change extends Omit<History, "system"> {
  system?: History["system"] | undefined;
  id: string;
  /** Milliseconds since 1970. */
  savedAt: number;
}

export function splitMessages(messages: readonly Message[]): Pick<History, "system" | "turns"> {
  const first = messages.findIndex((message) => message?.role !== "system" && message?.role !== "developer");
  const count = first < 0 ? messages.length : first;
  return { system: messages.slice(0, count), turns: messages.slice(count) };
}

export function storageFailed(cause: unknown): MinnowError {
  return new MinnowError(
    "backend-unavailable",
    `saved sessions need the origin's storage, which failed (${messageOf(cause)})`,
  );
}

/** Gives `undefined` if there is no such file or folder. */
export async function ifPresent<T>(finding: Promise<T>): Promise<T | undefined> {
  try {
    return await finding;
  } catch (cause) {
    if (isNamed(cause, "NotFoundError")) return undefined;
    throw storageFailed(cause);
  }
}

/** What it gives is frozen, or `undefined` if the text is not JSON. */
function parse<T>(text: string): T | undefined {
  try {
    return JSON.parse(text, (_key, value) => Object.freeze(value)) ?? undefined;
  } catch {
    return undefined;
  }
}

async function readBytes(file: File, start: number, end: number): Promise<Uint8Array> {
  return new Uint8Array((await ifPresent(file.slice(start, end).arrayBuffer())) ?? new ArrayBuffer(0));
}

/** One reader's view of the file. Its user holds the session's lock. */
export class HistoryLog {
  /** What is saved, as of the last read or write. */
  history: History | undefined;
  name: string | undefined;
  savedAt = 0;
  readonly #folder: string;
  /** The first line. Its random id tells this history from one that was saved under the name after a removal. */
  #header = "";
  /** The end of the last whole change, or 0 if the file has none. */
  #end = 0;
  /** That of a change whose write was reported to have failed. It may be there all the same. */
  #unconfirmedId: string | undefined;

  constructor(folder: string) {
    this.#folder = folder;
  }

  #open(name: string): Promise<File | undefined> {
    const folder = openFolder([SESSIONS_FOLDER, this.#folder], false);
    return ifPresent(folder.then(async (found) => (await found.getFileHandle(name)).getFile()));
  }

  /** Reads what others have saved. Says whether the history was removed meanwhile, and whether a failed save is in it. */
  async catchUp(): Promise<{ wasRemoved: boolean; hasFailedSave: boolean }> {
    const file = await this.#open(HISTORY_FILE);
    const headerBytes = new TextEncoder().encode(this.#header).length;
    const isSameFile =
      file &&
      file.size >= this.#end &&
      new TextDecoder().decode(await readBytes(file, 0, headerBytes)) === this.#header;
    const hadHistory = this.history !== undefined;
    const wasReplaced = this.#end > 0 && !isSameFile;
    if (this.#end === 0 || wasReplaced) {
      this.history = undefined;
      this.#header = "";
      this.#end = 0;
    }
    const ids = file ? this.#apply(await readBytes(file, this.#end, file.size)) : [];
    if (this.#end === 0) await this.#readVersion1();
    return {
      wasRemoved: wasReplaced || (hadHistory && !this.history),
      hasFailedSave: ids.includes(this.#unconfirmedId ?? ""),
    };
  }

  /** Takes the bytes from `#end` on. Gives the ids of the changes in them. */
  #apply(bytes: Uint8Array): string[] {
    const changes: Change[] = [];
    let header = this.#header;
    let wholeBytes = 0;
    for (
      let start = 0, end = bytes.indexOf(LINE_FEED) + 1;
      end > 0;
      start = end, end = bytes.indexOf(LINE_FEED, end) + 1
    ) {
      const line = new TextDecoder().decode(bytes.subarray(start, end));
      const value = parse<Change & { version?: number; name?: string }>(line);
      if (header === "" && typeof value?.name === "string") {
        this.name = value.name;
        if (value.version !== 2) throw invalid("the saved session is from a later version of minnow-llm");
        header = line;
      } else if (header !== "" && Array.isArray(value?.turns)) {
        changes.push(value);
        wholeBytes = end;
      } else if (end < bytes.length) {
        throw new MinnowError(
          "integrity",
          `the saved session is damaged at byte ${this.#end + start} of its ${HISTORY_FILE}; remove it, or use another name`,
        );
      }
    }
    const last = changes.at(-1);
    if (!last) return [];
    const before = this.history ?? EMPTY_HISTORY;
    this.history = {
      system: changes.findLast((change) => change.system)?.system ?? before.system,
      turns: before.turns.concat(changes.flatMap((change) => change.turns)),
      tools: changes.findLast((change) => change.tools)?.tools ?? before.tools,
      tokenCount: last.tokenCount,
      window: last.window,
    };
    this.savedAt = last.savedAt;
    this.#header = header;
    this.#end += wholeBytes;
    return changes.map((change) => change.id);
  }

  async #readVersion1(): Promise<void> {
    type Saved = Pick<History, "tools" | "tokenCount"> & {
      version: number;
      name: string;
      savedAt: number;
      messages: Message[];
    };
    for (const name of VERSION_1_FILES) {
      const saved = parse<Saved>((await ifPresent(this.#open(name).then((file) => file?.text()))) ?? "");
      if (saved?.version !== 1 || !Array.isArray(saved.messages)) continue;
      this.history = { ...splitMessages(saved.messages), tools: saved.tools, tokenCount: saved.tokenCount };
      this.name = saved.name;
      this.savedAt = saved.savedAt;
      return;
    }
  }

  /** `next` has all of the saved turns, and then more. */
  async save(caller: Caller, name: string, next: History): Promise<void> {
    const isNew = this.#end === 0;
    const isMigrating = isNew && this.history !== undefined;
    const before = (!isNew && this.history) || EMPTY_HISTORY;
    const ifChanged = <T>(value: T, old: T) => (toJson(value) === toJson(old) ? undefined : value);
    const change: Change = {
      ...next,
      system: ifChanged(next.system, before.system),
      turns: next.turns.slice(before.turns.length),
      tools: ifChanged(next.tools, before.tools),
      id: crypto.randomUUID(),
      savedAt: Date.now(),
    };
    const header = isNew ? `${toJson({ version: 2, name, id: crypto.randomUUID() })}\n` : this.#header;
    const text = `${isNew ? header : ""}${toJson(change)}\n`;
    this.#unconfirmedId = change.id;
    await caller.call("appendHistory", { id: this.#folder, at: this.#end, text });
    this.#unconfirmedId = undefined;
    this.#header = header;
    this.#end += new TextEncoder().encode(text).length;
    this.history = next;
    if (isMigrating) await this.#removeVersion1().catch(() => undefined);
  }

  /** If they stay, they are never read again. */
  async #removeVersion1(): Promise<void> {
    const folder = await openFolder([SESSIONS_FOLDER, this.#folder], false);
    for (const name of VERSION_1_FILES) await ifPresent(folder.removeEntry(name));
  }
}
