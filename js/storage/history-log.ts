// One reader's view of a saved history. It reads only the records that are new to it, and saves a change as
// an appended record if it can. history-file.ts describes the file.
//
// Version 1 kept the whole history in two JSON files. The first save migrates it.

import { onDemand } from "../client/on-demand.js";
import type { Message } from "../client/types.js";
import { toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { commonPrefixLength, joinMessages, splitMessages, withImageIds } from "../rpc/history.js";
import { imageId, imageParts } from "../rpc/images.js";
import {
  EMPTY_HISTORY,
  type Header,
  type History,
  ifPresent,
  LOG_START,
  type LogRecord,
  openSessionFile,
  parseFrozen,
  readLog,
  removeSessionFile,
  toLines,
  withHistoryLock,
} from "./history-file.js";
import { system } from "./system.js";

const VERSION_1_FILES = ["history.json", "history-copy.json"];

function applyRecords(before: History, records: LogRecord[], last: LogRecord): History {
  return {
    system: records.findLast((record) => record.system)?.system ?? before.system,
    turns: before.turns.concat(records.flatMap((record) => record.turns)),
    tools: records.findLast((record) => record.tools)?.tools ?? before.tools,
    tokenCount: last.tokenCount,
    window: last.window,
  };
}

export function versionFor(history: History): Header["version"] {
  return joinMessages(history).some(({ content }) => Array.isArray(content)) ? 3 : 2;
}

/** The record as its line has it. */
export function toSaved(record: LogRecord): LogRecord {
  return {
    ...record,
    system: record.system && withImageIds(record.system),
    turns: withImageIds(record.turns),
  };
}

/** The images that `history` has, and `saved` does not. */
export function newImages(history: History, saved = EMPTY_HISTORY): { id: string; image: Blob }[] {
  const byId = (of: History) =>
    new Map(imageParts(joinMessages(of)).map(({ image }) => [imageId(image as Blob), image as Blob]));
  const old = byId(saved);
  return [...byId(history)].flatMap(([id, image]) => (old.has(id) ? [] : { id, image }));
}

export class HistoryLog {
  /** What is saved, as of the last read or write. */
  history: History | undefined;
  name: string | undefined;
  savedAt = 0;
  readonly folder: string;
  #position = LOG_START;
  /** The id of a record whose write reported a failure. The record may be in the file all the same. */
  #unconfirmedId: string | undefined;
  readonly #skipsImages: boolean;

  /** With `skipsImages`, the history is good only for counting. */
  constructor(folder: string, { skipsImages = false } = {}) {
    this.folder = folder;
    this.#skipsImages = skipsImages;
  }

  get #header(): Header | undefined {
    return parseFrozen(this.#position.header);
  }

  /**
   * Reads what other sessions have saved. Reports whether the history was removed meanwhile, and whether a
   * save that seemed to fail is in fact there.
   */
  catchUp(signal?: AbortSignal): Promise<{ wasRemoved: boolean; hasFailedSave: boolean }> {
    const read = async () => {
      const { isReplaced, records, position, error } = await readLog(this.folder, this.#position);
      const header = parseFrozen<Header>(position.header);
      this.name = header?.name;
      if (error) throw error;
      const [before, id] = [this.history, this.#header?.id];
      const last = records.at(-1);
      if (position.end === 0) {
        await this.#readVersion1();
      } else if (last) {
        const isWholeLog = isReplaced || this.#position.end === 0;
        const known = joinMessages(before ?? EMPTY_HISTORY);
        const whole =
          header?.version === 3 && !this.#skipsImages
            ? await (await onDemand.historyImages()).withSavedImages(this.folder, records, known)
            : records;
        this.history = applyRecords((!isWholeLog && before) || EMPTY_HISTORY, whole, last);
        this.savedAt = last.savedAt;
      }
      this.#position = position;
      return {
        wasRemoved: (isReplaced && header?.id !== id) || (before !== undefined && !this.history),
        hasFailedSave: records.some((record) => record.id === this.#unconfirmedId),
      };
    };
    return withHistoryLock(this.folder, read, signal);
  }

  async #readVersion1(): Promise<void> {
    type Saved = Pick<History, "tools" | "tokenCount"> & {
      version: number;
      name: string;
      savedAt: number;
      messages: Message[];
    };
    for (const name of VERSION_1_FILES) {
      const file = await openSessionFile(this.folder, name);
      const saved = parseFrozen<Saved>((file && (await ifPresent(file.text()))) ?? "");
      if (saved?.version !== 1 || !Array.isArray(saved.messages)) continue;
      // A new object would say that another session has changed the history.
      if (!this.history || saved.savedAt !== this.savedAt)
        this.history = { ...splitMessages(saved.messages), tools: saved.tools, tokenCount: saved.tokenCount };
      this.name = saved.name;
      this.savedAt = saved.savedAt;
      return;
    }
    this.history = undefined;
  }

  /** Saves all of `next` or none of it. The caller must hold the session's lock, and have caught up. */
  async save(rpc: RpcClient, name: string, next: History): Promise<void> {
    const after = this.#position;
    const isMigrating = after.end === 0 && this.history !== undefined;
    const saved = joinMessages(this.history ?? EMPTY_HISTORY);
    const version = versionFor(next);
    const canAppend =
      version <= (this.#header?.version ?? 0) &&
      after.end > 0 &&
      commonPrefixLength(saved, joinMessages(next)) === saved.length;
    const before = (canAppend && this.history) || EMPTY_HISTORY;
    const ifChanged = <T>(value: T, old: T) => (toJson(value) === toJson(old) ? undefined : value);
    const record: LogRecord = {
      ...next,
      system: ifChanged(next.system, before.system),
      turns: next.turns.slice(before.turns.length),
      tools: ifChanged(next.tools, before.tools),
      id: crypto.randomUUID(),
      savedAt: Date.now(),
    };
    const id = this.#header?.id ?? crypto.randomUUID();
    const header = canAppend ? undefined : { version, name, id, revision: record.id };
    const text = toLines(header, toSaved(record));
    this.#unconfirmedId = record.id;
    await rpc.call("writeHistory", {
      folder: this.folder,
      after,
      recordId: record.id,
      text,
      isNewLog: !canAppend,
      images: newImages(next, this.history),
    });
    this.#unconfirmedId = undefined;
    const written = new TextEncoder().encode(text).length;
    this.#position = header
      ? { header: toLines(header), end: written }
      : { ...after, end: after.end + written };
    this.history = next;
    system().announceChange(this.folder);
    // A failure is harmless: once the log exists, these files are never read.
    if (isMigrating)
      for (const file of VERSION_1_FILES) await removeSessionFile(this.folder, file).catch(() => undefined);
  }
}
