// `sessions`: lists, reads, renames and removes the sessions in the origin's storage, with no model. Each is a
// folder with its history, its images and its KV cache.

import { createChangeTarget } from "../client/change-target.js";
import type { ChangeTarget, SavedSession, SavedSessions } from "../client/types.js";
import { ensureKnownOptions, invalidArgument } from "../rpc/arguments.js";
import { callOnce } from "../rpc/connection.js";
import { MinnowError } from "../rpc/errors.js";
import { joinMessages } from "../rpc/history.js";
import { toAssetsUrl } from "../rpc/worker-script.js";
import {
  type History,
  ifPresent,
  LOG_START,
  type LogRecord,
  saveFailed,
  storageFailed,
  toLines,
  withHistoryLock,
} from "./history-file.js";
import { HistoryLog, newImages, toSaved, versionFor } from "./history-log.js";
import { HISTORY_FILE, IMAGE_FILE_PREFIX, KV_CACHE_FILE, measure, SESSIONS_FOLDER } from "./layout.js";
import { type LockRequest, withLock } from "./locks.js";
import { moveFile, openFolder, whenUnlocked } from "./opfs.js";
import { sha256Hex } from "./sha256.js";
import { system } from "./system.js";

/**
 * Counts removals by folder. A session that has never saved successfully has no file, so this is its only way
 * to notice one.
 */
const removals = new Map<string, number>();

/** How often this page has removed the session. */
export function removalCount(folder: string): number {
  return removals.get(folder) ?? 0;
}

/** The name of the saved session's folder. */
export async function folderOf(name: string): Promise<string> {
  if (typeof name !== "string" || name === "")
    throw invalidArgument("a saved session's name must be a string");
  if (!system().locks) throw storageFailed("the page is not in a secure context");
  return sha256Hex(name);
}

/** No other tab or session changes the history, or uses the KV cache file, while `work` runs. */
export function withSessionLock<T>(
  folder: string,
  work: () => Promise<T>,
  options?: Pick<LockRequest, "signal" | "ifAvailable">,
): Promise<T> {
  return withLock(
    { name: `minnow/${SESSIONS_FOLDER}/${folder}`, what: "this saved session", ...options },
    work,
  );
}

async function read(folder: string): Promise<HistoryLog> {
  const log = new HistoryLog(folder);
  await log.catchUp();
  return log;
}

async function describe(folder: string): Promise<SavedSession[]> {
  const log = new HistoryLog(folder, { skipsImages: true });
  await log.catchUp().catch((error: unknown) => {
    // One that is damaged is listed all the same, so that it can be removed.
    if (!(error instanceof MinnowError) || ["backend-unavailable", "busy"].includes(error.code)) throw error;
  });
  const { name, savedAt, history } = log;
  // Another tab may remove it meanwhile.
  const size = await ifPresent(openFolder([SESSIONS_FOLDER, folder], false).then(measure));
  if (name === undefined || !size) return [];
  const messageCount = history ? joinMessages(history).length : 0;
  return [{ name, savedAt, messageCount, tokenCount: history?.tokenCount ?? 0, bytes: size.bytes }];
}

/** Resolves to whether the folder was there. */
async function removeFolder(folder: string): Promise<boolean> {
  const remove = async () => {
    await (await openFolder([SESSIONS_FOLDER], false)).removeEntry(folder, { recursive: true });
    return true;
  };
  return (await withHistoryLock(folder, () => ifPresent(whenUnlocked(remove)))) ?? false;
}

async function removeSession(folder: string): Promise<boolean> {
  const wasThere = await removeFolder(folder);
  removals.set(folder, removalCount(folder) + 1);
  system().announceChange(folder);
  return wasThere;
}

async function createLog(
  folder: string,
  name: string,
  record: LogRecord & History,
  assetsUrl: string | undefined,
): Promise<void> {
  const text = toLines({ version: versionFor(record), name, id: crypto.randomUUID() }, toSaved(record));
  const images = newImages(record);
  // Node and older versions of Safari write only from a worker. An extension's service worker cannot start one.
  if (!globalThis.FileSystemFileHandle?.prototype.createWritable) {
    const write = { folder, after: LOG_START, recordId: record.id, text, isNewLog: true, images };
    await callOnce("writeHistory", write, { assetsUrl });
    return;
  }
  const write = async () => {
    const handle = await openFolder([SESSIONS_FOLDER, folder], true);
    const put = async (fileName: string, content: Blob) => {
      const file = await handle.getFileHandle(fileName, { create: true });
      await content.stream().pipeTo(await file.createWritable());
    };
    for (const { id, image } of images) await put(IMAGE_FILE_PREFIX + id, image);
    await put(HISTORY_FILE, new Blob([text]));
  };
  await withHistoryLock(folder, () => write().catch((cause: unknown) => Promise.reject(saveFailed(cause))));
}

async function moveKvCache(from: string, to: string): Promise<void> {
  const file = await (await openFolder([SESSIONS_FOLDER, from], false)).getFileHandle(KV_CACHE_FILE);
  await moveFile(file, await openFolder([SESSIONS_FOLDER, to], false), KV_CACHE_FILE);
}

/** The new name is saved before the old one is removed, so a crash may leave both, but never neither. */
async function moveSession(
  from: string,
  to: string,
  name: string,
  assetsUrl: string | undefined,
): Promise<boolean> {
  const { history, savedAt } = await read(from);
  if (!history) return false;
  if ((await read(to)).history)
    throw invalidArgument(`a saved session is already named "${name}"; remove it first, or use another name`);
  await createLog(to, name, { ...history, id: crypto.randomUUID(), savedAt }, assetsUrl);
  // Without its KV cache, the history is prefilled again.
  await moveKvCache(from, to).catch(() => undefined);
  await removeSession(from);
  system().announceChange(to);
  return true;
}

const methods: Omit<SavedSessions, keyof ChangeTarget> = {
  async list() {
    const found: SavedSession[] = [];
    const root = await ifPresent(openFolder([SESSIONS_FOLDER], false));
    for await (const folder of root?.keys() ?? []) found.push(...(await describe(folder)));
    return found.sort((first, second) => second.savedAt - first.savedAt);
  },

  async read(name) {
    const { history } = await read(await folderOf(name));
    return history && Object.freeze(joinMessages(history));
  },

  async rename(name, newName, options) {
    ensureKnownOptions(options ?? {}, ["assetsUrl"]);
    const assetsUrl = toAssetsUrl(options?.assetsUrl);
    const [from, to] = await Promise.all([folderOf(name), folderOf(newName)]);
    if (from === to) return (await read(from)).history !== undefined;
    // Locks are taken in one order, so that two renames cannot deadlock.
    const [first, second] = from < to ? [from, to] : [to, from];
    return withSessionLock(first, () =>
      withSessionLock(second, () => moveSession(from, to, newName, assetsUrl)),
    );
  },

  async remove(name) {
    const folder = await folderOf(name);
    return withSessionLock(folder, () => removeSession(folder));
  },
};

/** The sessions that are kept in this origin's storage. */
export const sessions: SavedSessions = createChangeTarget(methods, () =>
  system().watchChanges(() => sessions.dispatchEvent(new Event("change"))),
);
