// Lists, locks and removes the sessions in the origin's storage. Each is a folder with its history and its KV cache.

import type { SavedSession, SavedSessions } from "../client/types.js";
import { invalidArgument } from "../rpc/arguments.js";
import { MinnowError } from "../rpc/errors.js";
import { HistoryLog, ifPresent, storageFailed } from "./history-log.js";
import { measure, SESSIONS_FOLDER } from "./layout.js";
import { withLock } from "./locks.js";
import { openFolder, whenUnlocked } from "./opfs.js";
import { sha256Hex } from "./sha256.js";
import { system } from "./system.js";

/**
 * Counts removals by name. A session that has never saved successfully has no file, so this is its only way
 * to notice one.
 */
const removals = new Map<string, number>();

/** How often this page has removed the session. */
export function removalCount(name: string): number {
  return removals.get(name) ?? 0;
}

/** No other tab or session uses the folder while `work` runs. */
function locked<T>(id: string, signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
  return withLock({ name: `minnow/${SESSIONS_FOLDER}/${id}`, what: "this saved session", signal }, work);
}

/** Runs `work` under the saved session's lock, with its folder's name. */
export async function withSavedSession<T>(
  name: string,
  signal: AbortSignal | undefined,
  work: (id: string) => Promise<T>,
): Promise<T> {
  if (typeof name !== "string" || name === "")
    throw invalidArgument("a saved session's name must be a string");
  if (!system().locks) throw storageFailed("the page is not in a secure context");
  const id = await sha256Hex(name);
  return locked(id, signal, () => work(id));
}

async function describe(id: string): Promise<SavedSession[]> {
  const log = new HistoryLog(id);
  let isReadable = true;
  await log.catchUp().catch((error: unknown) => {
    // One that is damaged is listed all the same, so that it can be removed.
    if (!(error instanceof MinnowError) || error.code === "backend-unavailable") throw error;
    isReadable = false;
  });
  const { name, savedAt, history } = log;
  const folder = await ifPresent(openFolder([SESSIONS_FOLDER, id], false));
  if (name === undefined || !folder || (isReadable && !history)) return [];
  const messageCount = history ? history.system.length + history.turns.length : 0;
  return [
    {
      name,
      savedAt,
      messageCount,
      tokenCount: history?.tokenCount ?? 0,
      bytes: (await measure(folder)).bytes,
    },
  ];
}

export const sessions: SavedSessions = {
  async list() {
    const found: SavedSession[] = [];
    const folder = await ifPresent(openFolder([SESSIONS_FOLDER], false));
    for await (const id of folder?.keys() ?? []) {
      // A file that is being written cannot be read. In that case, wait for the lock and read it again.
      found.push(...(await describe(id).catch(() => locked(id, undefined, () => describe(id)))));
    }
    return found.sort((first, second) => second.savedAt - first.savedAt);
  },

  remove: (name) =>
    withSavedSession(name, undefined, async (id) => {
      const remove = async () => {
        await (await openFolder([SESSIONS_FOLDER], false)).removeEntry(id, { recursive: true });
        return true;
      };
      const wasThere = (await ifPresent(whenUnlocked(remove))) ?? false;
      removals.set(name, removalCount(name) + 1);
      return wasThere;
    }),
};
