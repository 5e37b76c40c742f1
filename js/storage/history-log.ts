// A saved session's history, as an append-only log: minnow/sessions-v1/<SHA-256 of its name>/history.jsonl.
//
// The first line is `{ version: 2, name, id }`, and each later one is a `LogRecord`. A failed write cannot
// harm earlier turns, and a turn reads and writes only what is new. A truncated last line was never reported
// as saved, and the next write replaces it. Version 1 kept the whole history in two JSON files; the first
// save migrates it.

import type { Message, Tool } from "../client/types.js";
import { invalidArgument, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import { type SplitMessages, splitMessages } from "../rpc/history.js";
import { HISTORY_FILE, SESSIONS_FOLDER } from "./layout.js";
import { isDomException, openFolder } from "./opfs.js";

const VERSION_1_FILES = ["history.json", "history-copy.json"];
const LINE_FEED = 0x0a;

export interface History extends SplitMessages {
  tools?: readonly Tool[] | undefined;
  tokenCount: number;
  /**
   * How many of the oldest `turns` the last prompt dropped, at this context length. The next prompt starts at
   * the same turn, and so hits the prefix cache.
   */
  window?: { dropped: number; contextLength: number } | undefined;
}

export const EMPTY_HISTORY: History = { system: [], turns: [], tokenCount: 0 };

/**
 * One line of the log. Its `turns` are appended to the history. `system` and `tools` are present only if they
 * changed.
 */
interface LogRecord extends Omit<History, "system"> {
  system?: History["system"] | undefined;
  id: string;
  /** Milliseconds since 1970. */
  savedAt: number;
}

export function storageFailed(cause: unknown): MinnowError {
  return new MinnowError(
    "backend-unavailable",
    `saved sessions need the origin's storage, which failed (${messageOf(cause)})`,
  );
}

/** Resolves to `undefined` if the file or folder does not exist. */
export async function ifPresent<T>(lookup: Promise<T>): Promise<T | undefined> {
  try {
    return await lookup;
  } catch (cause) {
    if (isDomException(cause, "NotFoundError")) return undefined;
    throw storageFailed(cause);
  }
}

/** Returns a deeply frozen value, or `undefined` if the text is not JSON. */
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

/** One session's view of the log. The caller must hold the saved session's lock. */
export class HistoryLog {
  /** What is saved, as of the last read or write. */
  history: History | undefined;
  name: string | undefined;
  savedAt = 0;
  readonly #folder: string;
  /** The first line. Its random id tells this history from one that was saved under the name after a removal. */
  #header = "";
  /** The byte offset after the last complete record, or 0 if the file has none. */
  #end = 0;
  /** The id of a record whose write reported a failure. The record may be in the file all the same. */
  #unconfirmedId: string | undefined;

  constructor(folder: string) {
    this.#folder = folder;
  }

  #open(name: string): Promise<File | undefined> {
    const folder = openFolder([SESSIONS_FOLDER, this.#folder], false);
    return ifPresent(folder.then(async (found) => (await found.getFileHandle(name)).getFile()));
  }

  /**
   * Reads the records that other sessions have appended. Reports whether the history was removed meanwhile,
   * and whether a save that seemed to fail is in fact there.
   */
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

  /** Applies the file's bytes from `#end` on. Returns the ids of their records. */
  #apply(bytes: Uint8Array): string[] {
    const records: LogRecord[] = [];
    let header = this.#header;
    let completeBytes = 0;
    for (
      let start = 0, end = bytes.indexOf(LINE_FEED) + 1;
      end > 0;
      start = end, end = bytes.indexOf(LINE_FEED, end) + 1
    ) {
      const line = new TextDecoder().decode(bytes.subarray(start, end));
      const value = parse<LogRecord & { version?: number; name?: string }>(line);
      if (header === "" && typeof value?.name === "string") {
        this.name = value.name;
        if (value.version !== 2)
          throw invalidArgument("the saved session is from a later version of minnow-llm");
        header = line;
      } else if (header !== "" && Array.isArray(value?.turns)) {
        records.push(value);
        completeBytes = end;
      } else if (end < bytes.length) {
        throw new MinnowError(
          "integrity",
          `the saved session is damaged at byte ${this.#end + start} of its ${HISTORY_FILE}; remove it, or use another name`,
        );
      }
    }
    const last = records.at(-1);
    if (!last) return [];
    const before = this.history ?? EMPTY_HISTORY;
    this.history = {
      system: records.findLast((record) => record.system)?.system ?? before.system,
      turns: before.turns.concat(records.flatMap((record) => record.turns)),
      tools: records.findLast((record) => record.tools)?.tools ?? before.tools,
      tokenCount: last.tokenCount,
      window: last.window,
    };
    this.savedAt = last.savedAt;
    this.#header = header;
    this.#end += completeBytes;
    return records.map((record) => record.id);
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

  /**
   * Appends the difference between the saved history and `next`, which must start with all the saved turns.
   */
  async save(rpc: RpcClient, name: string, next: History): Promise<void> {
    const isNew = this.#end === 0;
    const isMigrating = isNew && this.history !== undefined;
    const before = (!isNew && this.history) || EMPTY_HISTORY;
    const ifChanged = <T>(value: T, old: T) => (toJson(value) === toJson(old) ? undefined : value);
    const record: LogRecord = {
      ...next,
      system: ifChanged(next.system, before.system),
      turns: next.turns.slice(before.turns.length),
      tools: ifChanged(next.tools, before.tools),
      id: crypto.randomUUID(),
      savedAt: Date.now(),
    };
    const header = isNew ? `${toJson({ version: 2, name, id: crypto.randomUUID() })}\n` : this.#header;
    const text = `${isNew ? header : ""}${toJson(record)}\n`;
    this.#unconfirmedId = record.id;
    await rpc.call("appendHistory", { id: this.#folder, at: this.#end, text });
    this.#unconfirmedId = undefined;
    this.#header = header;
    this.#end += new TextEncoder().encode(text).length;
    this.history = next;
    if (isMigrating) await this.#removeVersion1().catch(() => undefined);
  }

  /** A failure is harmless: once the log exists, these files are never read. */
  async #removeVersion1(): Promise<void> {
    const folder = await openFolder([SESSIONS_FOLDER, this.#folder], false);
    for (const name of VERSION_1_FILES) await ifPresent(folder.removeEntry(name));
  }
}
