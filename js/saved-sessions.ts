// Sessions in the origin's storage.
//
// Each is the folder minnow/sessions-v1/<SHA-256 of its name>, with its cache and two copies of its history. They are
// written one after the other, so one is whole whenever the page closes.

import { invalid } from "./arguments.js";
import { MinnowError, messageOf } from "./errors.js";
import { folderName } from "./names.js";
import { isNamed, openFolder, whenUnlocked } from "./opfs.js";
import { CACHE_FILE, HISTORY_FILES, SESSIONS_FOLDER } from "./protocol.js";
import { system } from "./system.js";
import type { Message, SavedSession, SavedSessions, Tool } from "./types.js";

export interface History {
  version: 1;
  name: string;
  /** Milliseconds since 1970. */
  savedAt: number;
  messages: readonly Message[];
  tools?: readonly Tool[] | undefined;
  tokenCount: number;
}

function unavailable(cause: unknown): MinnowError {
  return new MinnowError(
    "backend-unavailable",
    `saved sessions need the origin's storage, which failed (${messageOf(cause)})`,
  );
}

/** Gives `undefined` if there is no such file or folder. */
async function ifPresent<T>(finding: Promise<T>): Promise<T | undefined> {
  try {
    return await finding;
  } catch (cause) {
    if (isNamed(cause, "NotFoundError")) return undefined;
    throw unavailable(cause);
  }
}

function readFile(id: string, name: string): Promise<File | undefined> {
  const folder = openFolder([SESSIONS_FOLDER, id], false);
  return ifPresent(folder.then(async (found) => (await found.getFileHandle(name)).getFile()));
}

function parseHistory(text: string | undefined): History | undefined {
  try {
    const history = JSON.parse(text ?? "") as History;
    return history.version === 1 && Array.isArray(history.messages) ? history : undefined;
  } catch {
    return undefined;
  }
}

export async function readHistory(id: string): Promise<History | undefined> {
  for (const name of HISTORY_FILES) {
    const history = parseHistory(await ifPresent(readFile(id, name).then((file) => file?.text())));
    if (history) return history;
  }
  return undefined;
}

/** No other tab or session uses the folder while `work` runs. */
function locked<T>(id: string, signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
  return system().locks.request(`minnow/${SESSIONS_FOLDER}/${id}`, signal ? { signal } : {}, work);
}

/** `work` gets the name of the session's folder. */
export async function withSaved<T>(
  name: string,
  signal: AbortSignal | undefined,
  work: (id: string) => Promise<T>,
): Promise<T> {
  if (typeof name !== "string" || name === "") throw invalid("a saved session's name must be a string");
  if (!system().locks) throw unavailable("the page is not in a secure context");
  const id = await folderName(name);
  return locked(id, signal, () => work(id));
}

async function describe(id: string): Promise<SavedSession[]> {
  const history = await readHistory(id);
  if (!history) return [];
  const files = await Promise.all([CACHE_FILE, ...HISTORY_FILES].map((name) => readFile(id, name)));
  const bytes = files.reduce((sum, file) => sum + (file?.size ?? 0), 0);
  const { name, savedAt, messages, tokenCount } = history;
  return [{ name, savedAt, messageCount: messages.length, tokenCount, bytes }];
}

export const sessions: SavedSessions = {
  async list() {
    const found: SavedSession[] = [];
    const folder = await ifPresent(openFolder([SESSIONS_FOLDER], false));
    for await (const id of folder?.keys() ?? []) {
      // A file that is being written cannot be read, so then it waits for that turn to end.
      found.push(...(await describe(id).catch(() => locked(id, undefined, () => describe(id)))));
    }
    return found.sort((first, second) => second.savedAt - first.savedAt);
  },

  remove: (name) =>
    withSaved(name, undefined, async (id) => {
      const remove = async () => {
        await (await openFolder([SESSIONS_FOLDER], false)).removeEntry(id, { recursive: true });
        return true;
      };
      return (await ifPresent(whenUnlocked(remove))) ?? false;
    }),
};
