// A session's history in memory, kept in step with the saved one if the session has `persist`.

import { toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { MinnowError } from "../rpc/errors.js";
import { commonPrefixLength, dropOldest, joinMessages, splitMessages } from "../rpc/history.js";
import { EMPTY_HISTORY, type History, removeSessionFile } from "../storage/history-file.js";
import { HistoryLog } from "../storage/history-log.js";
import { KV_CACHE_FILE } from "../storage/layout.js";
import { folderOf, removalCount, withSessionLock } from "../storage/saved-sessions.js";
import { system } from "../storage/system.js";
import { withBlobs } from "./content.js";
import { withInput } from "./requests.js";
import { frozenCopy, toPrompt, withoutPrefix } from "./turn.js";
import type { Message, SessionOptions } from "./types.js";

/** `history` with other messages. Its window stays if they are the same up to a point inside it. */
export function withMessages(history: History, messages: readonly Message[]): History {
  const { system, turns } = splitMessages(messages);
  const { window } = history;
  const keepsWindow = window && commonPrefixLength(history.turns, turns) > window.dropped;
  return { ...history, system, turns, window: keepsWindow ? window : undefined };
}

export class SessionHistory {
  /** The saved history, with any changes that could not be saved. */
  current = EMPTY_HISTORY;
  /** Its messages. The list is replaced only when they change. */
  messages: readonly Message[] = Object.freeze([]);
  readonly #rpc: RpcClient;
  readonly #name: string | undefined;
  readonly #onCatchUp: () => void;
  /** The session's own system message and tools, which override those of a saved history. */
  #system: readonly Message[] | undefined;
  readonly #tools: SessionOptions["tools"];
  #log: HistoryLog | undefined;
  #removals = 0;
  /** Until the session changes its history, a saved one replaces the one that it started with. */
  #hasChanged = false;

  /** `onCatchUp` is called after each read of the saved history. */
  constructor(rpc: RpcClient, options: SessionOptions, start: History, onCatchUp: () => void) {
    this.#rpc = rpc;
    this.#name = options.persist ?? undefined;
    this.#onCatchUp = onCatchUp;
    if (options.system != null)
      this.#system = frozenCopy([{ role: "system", content: options.system } as const]);
    this.#tools = options.tools;
    this.#adopt(start);
  }

  /** Whether the session has `persist`, and nothing is saved under its name. */
  get isUnsaved(): boolean {
    return this.#log !== undefined && !this.#log.history;
  }

  #take(next: History): void {
    this.current = next;
    const messages = joinMessages(next);
    const isSame =
      messages.length === this.messages.length &&
      commonPrefixLength(messages, this.messages) === messages.length;
    if (!isSame) this.messages = Object.freeze(messages);
  }

  #adopt(next: History): void {
    this.#take({ ...next, system: this.#system ?? next.system, tools: this.#tools ?? next.tools });
  }

  /** Reads the images of the messages that the session started with. */
  async readImages(): Promise<void> {
    this.#take({ ...this.current, ...splitMessages(await withBlobs(this.messages)) });
  }

  /** The history with other messages. If they have no system message, the present one stays. */
  edited(messages: readonly Message[]): History {
    const next = withMessages(this.current, messages);
    return next.system.length > 0 ? next : { ...next, system: this.current.system };
  }

  /** Takes a change that this session has made. */
  set(next: History): void {
    this.#hasChanged = true;
    if (this.#system) this.#system = next.system;
    this.#take(next);
  }

  async #openLog(): Promise<HistoryLog | undefined> {
    if (this.#name === undefined || this.#log) return this.#log;
    this.#log = new HistoryLog(await folderOf(this.#name));
    this.#removals = removalCount(this.#log.folder);
    return this.#log;
  }

  /** Merges in what other sessions have saved. This session's unsaved messages go after theirs. */
  async catchUp(signal?: AbortSignal): Promise<void> {
    const log = await this.#openLog();
    if (!log) return;
    const before = log.history;
    const { wasRemoved, hasFailedSave } = await log.catchUp(signal);
    if (wasRemoved || this.#removals !== removalCount(log.folder)) {
      this.#removals = removalCount(log.folder);
      this.#adopt(log.history ?? EMPTY_HISTORY);
    } else if (log.history && log.history !== before) {
      const { turns } = this.current;
      const unsaved =
        this.#hasChanged && !hasFailedSave ? turns.slice(commonPrefixLength(turns, before?.turns ?? [])) : [];
      const saved = unsaved.length > 0 ? withoutPrefix(log.history.turns) : log.history.turns;
      this.#adopt({ ...log.history, turns: [...saved, ...unsaved] });
    }
    this.#onCatchUp();
  }

  /** Calls `listener` when the saved history may have changed, until `signal` aborts. */
  async watch(listener: () => void, signal: AbortSignal): Promise<void> {
    if (this.#name === undefined) return;
    const own = await folderOf(this.#name);
    if (signal.aborted) return;
    signal.addEventListener(
      "abort",
      system().watchChanges((folder) => folder === own && listener()),
    );
    listener();
  }

  /**
   * Runs `work` on the latest history. For a saved session, it holds the lock and restores the KV cache
   * first.
   */
  async locked<T>(signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
    const log = await this.#openLog();
    if (!log) return work();
    const run = async () => {
      await this.catchUp(signal);
      if (log.history) await this.#rpc.call("restoreCache", log.folder);
      return work();
    };
    return withSessionLock(log.folder, run, { signal });
  }

  /** Restores the KV cache ahead of the first turn, unless another tab is in the middle of one. */
  async preloadKvCache(): Promise<void> {
    if (!this.#log?.history) return;
    const { folder } = this.#log;
    await withSessionLock(folder, () => this.#rpc.call("restoreCache", folder), { ifAvailable: true }).catch(
      (error: unknown) => (error instanceof MinnowError && error.code === "busy") || Promise.reject(error),
    );
  }

  /** Call it from `locked`. */
  async save(next: History): Promise<void> {
    if (this.#name !== undefined) await this.#log?.save(this.#rpc, this.#name, next);
  }

  /**
   * Makes the KV cache file match the history, which also erases the tokens of any deleted messages. Call it
   * from `locked`.
   */
  async saveKvCache(templateOptions: object): Promise<void> {
    if (!this.#log) return;
    // A chat template may refuse a conversation with no turn, and that would leave the file as it is.
    if (this.current.turns.length === 0) return this.removeKvCache();
    const messages = withoutPrefix(dropOldest(this.current, this.current.window?.dropped));
    const argument = { id: this.#log.folder, options: toJson(templateOptions) };
    await withInput(toPrompt(messages), (sent) => this.#rpc.call("saveCache", { ...sent, ...argument }));
  }

  /** Call it from `locked`. */
  async removeKvCache(): Promise<void> {
    if (this.#log) await removeSessionFile(this.#log.folder, KV_CACHE_FILE);
  }
}
