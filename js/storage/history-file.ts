// The file of a saved session's history: minnow/sessions-v1/<SHA-256 of its name>/history.jsonl.
//
// It is a log. The first line is a `Header`, and each later one is a `LogRecord`. A turn appends a record, so
// a failed write cannot harm earlier turns. A truncated last line was never reported as saved, and the next
// write replaces it.
//
// An edit replaces the whole log, so that no deleted text stays on disk. Not every browser can rename a file
// over another, so the new log is first written to a journal. A complete journal takes the log's place for
// readers, until a writer has copied it there.
//
// An image is a file of its own, which is written before the record that names it: `image: { id, type }`.

import type { Tool } from "../client/types.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { SplitMessages } from "../rpc/history.js";
import type { WithImages } from "../rpc/images.js";
import { HISTORY_FILE, JOURNAL_FILE, SESSIONS_FOLDER } from "./layout.js";
import { withLock } from "./locks.js";
import { isDomException, openFolder } from "./opfs.js";

const LINE_FEED = 0x0a;

export interface History extends SplitMessages {
  tools?: readonly Tool[] | undefined;
  tokenCount: number;
  /**
   * How many of the oldest `turns` the last prompt dropped, at this context length and beside a turn's
   * `context` of this many characters. The next prompt starts at the same turn, and so hits the prefix cache.
   */
  window?: { dropped: number; contextLength: number; contextChars?: number } | undefined;
}

export const EMPTY_HISTORY: History = { system: [], turns: [], tokenCount: 0 };

export interface Header {
  /** 3 if a message may have content in parts. A history without any stays at 2, which older releases read. */
  version: 2 | 3;
  name: string;
  /** Random. It tells this history from one that was saved under the name after a removal. */
  id: string;
  /** Random. It tells this log from the one that an edit replaced. */
  revision?: string;
}

/** Its `turns` are appended to the history. `system` and `tools` are present only if they changed. */
export interface LogRecord extends Omit<History, "system"> {
  system?: History["system"] | undefined;
  id: string;
  /** Milliseconds since 1970. */
  savedAt: number;
}

/** How far a log has been read. */
export interface LogPosition {
  /** The log's first line. */
  header: string;
  /** The byte offset after the last complete record. */
  end: number;
}

/** The position in a log that is missing, or has no complete record. */
export const LOG_START: LogPosition = { header: "", end: 0 };

/** A record to save, on condition that the log still ends at `after`. Its `images` are those not yet saved. */
export interface HistoryWrite extends WithImages {
  folder: string;
  after: LogPosition;
  recordId: string;
  /** The record's line, after a header if `isNewLog`. */
  text: string;
  isNewLog: boolean;
}

export function storageFailed(cause: unknown): MinnowError {
  return new MinnowError(
    "backend-unavailable",
    `saved sessions need the origin's storage, which failed (${messageOf(cause)})`,
  );
}

export function saveFailed(cause: unknown): MinnowError {
  return new MinnowError("quota", `the browser cannot save the session (${messageOf(cause)})`);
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
export function parseFrozen<T>(text: string): T | undefined {
  try {
    return JSON.parse(text, (_key, value) => Object.freeze(value)) ?? undefined;
  } catch {
    return undefined;
  }
}

/** The text of a header or a record, or of several. */
export function toLines(...values: (Header | LogRecord | undefined)[]): string {
  return values.map((value) => (value ? `${JSON.stringify(value)}\n` : "")).join("");
}

/**
 * Held for each read and each write of the history. A turn holds another lock for as long as it runs, which
 * readers do not wait for.
 */
export function withHistoryLock<T>(folder: string, work: () => Promise<T>, signal?: AbortSignal): Promise<T> {
  const name = `minnow/${SESSIONS_FOLDER}/${folder}/${HISTORY_FILE}`;
  return withLock({ name, what: "this saved session", signal }, work);
}

export function openSessionFile(folder: string, name: string): Promise<File | undefined> {
  const opening = openFolder([SESSIONS_FOLDER, folder], false);
  return ifPresent(opening.then(async (found) => (await found.getFileHandle(name)).getFile()));
}

export async function removeSessionFile(folder: string, name: string): Promise<void> {
  await ifPresent(openFolder([SESSIONS_FOLDER, folder], false).then((found) => found.removeEntry(name)));
}

/** Resolves to the journal only if all of it was written: a header and one record. */
export async function openJournal(folder: string): Promise<File | undefined> {
  const file = await openSessionFile(folder, JOURNAL_FILE);
  const [header = "", record = "", rest] = (file && (await ifPresent(file.text())))?.split("\n") ?? [];
  return rest === "" && parseFrozen(header) && parseFrozen(record) ? file : undefined;
}

async function readBytes(file: File | undefined, start: number, end = file?.size): Promise<Uint8Array> {
  const bytes = file && (await ifPresent(file.slice(start, end).arrayBuffer()));
  return new Uint8Array(bytes ?? new ArrayBuffer(0));
}

export interface LogTail {
  /** Whether the log is no longer the one that was being read. Its records then run from its start. */
  isReplaced: boolean;
  records: LogRecord[];
  position: LogPosition;
  /** Why the rest of the log cannot be read. The records before that point must not be used. */
  error?: MinnowError;
}

/** Reads the records that follow `after`. The caller must hold the history's lock. */
export async function readLog(folder: string, after: LogPosition): Promise<LogTail> {
  const file = (await openJournal(folder)) ?? (await openSessionFile(folder, HISTORY_FILE));
  const decoder = new TextDecoder();
  const isReplaced =
    (file?.size ?? 0) < after.end ||
    decoder.decode(await readBytes(file, 0, new TextEncoder().encode(after.header).length)) !== after.header;
  const from = isReplaced ? LOG_START : after;
  const bytes = await readBytes(file, from.end);
  const records: LogRecord[] = [];
  let { header, end } = from;
  const fail = (error: MinnowError) => ({ isReplaced, records, position: { header, end }, error });
  for (let start = 0, next = 0; bytes.includes(LINE_FEED, start); start = next) {
    next = bytes.indexOf(LINE_FEED, start) + 1;
    const line = decoder.decode(bytes.subarray(start, next));
    const value = parseFrozen<LogRecord & Header>(line);
    if (header === "" && typeof value?.name === "string") {
      header = line;
      if (value.version !== 2 && value.version !== 3)
        return fail(
          new MinnowError("invalid-argument", "the saved session is from a later version of minnow-llm"),
        );
    } else if (header !== "" && Array.isArray(value?.turns)) {
      records.push(value);
      end = from.end + next;
    } else if (next < bytes.length) {
      const message = `the saved session is damaged at byte ${from.end + start} of its ${HISTORY_FILE}; remove it, or use another name`;
      return fail(new MinnowError("integrity", message));
    }
  }
  return { isReplaced, records, position: end > 0 ? { header, end } : LOG_START };
}
