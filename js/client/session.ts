// `Model.session`: a multi-turn conversation.
//
// The session holds the whole history, and sends it with every turn. The runtime drops the oldest turns if
// they do not fit, and the engine's prefix cache avoids recomputing the rest. With `persist`, each turn also
// saves the history and the KV cache.

import { ensureKnownOptions, invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { MinnowError } from "../rpc/errors.js";
import { dropOldest, splitMessages } from "../rpc/history.js";
import { TurnQueue } from "../rpc/signals.js";
import { EMPTY_HISTORY, type History, HistoryLog } from "../storage/history-log.js";
import { requestPersistence } from "../storage/opfs.js";
import { removalCount, withSavedSession } from "../storage/saved-sessions.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { generate, type Stream } from "./requests.js";
import { resolveSchemas } from "./schemas.js";
import { createStream } from "./stream.js";
import type {
  GenerateOptions,
  Message,
  OpeningSession,
  Reply,
  Session,
  SessionInput,
  SessionOptions,
} from "./types.js";

/** A deep copy, so that neither the caller nor a reader of `messages` can change the history. */
function frozenCopy<T>(value: T): T {
  return JSON.parse(toJson(value), (_key, item) => Object.freeze(item)) as T;
}

export function toMessage({ text: content, reasoning, toolCalls }: Reply): Message {
  return frozenCopy({ role: "assistant", content, reasoning, toolCalls } as Message);
}

/** The model that a session runs on. */
export interface SessionHost {
  rpc: RpcClient;
  contextLength: number;
}

/**
 * `session()` throws at once, before the runtime sees any request, so `overflow` is checked here too.
 * tests/node/consistency.test.js checks that both accept the same values.
 */
function checkOptions(options: SessionOptions | undefined): SessionOptions {
  const [signal, { system, tools, overflow, persist, ...rest }] = splitOptions<
    SessionOptions & { signal?: never }
  >(options);
  ensureKnownOptions({ ...rest, ...(signal && { signal }) }, ["system", "tools", "overflow", "persist"]);
  if (system != null && typeof system !== "string") throw invalidArgument("system must be a string");
  if (overflow != null && overflow !== "drop-oldest" && overflow !== "error")
    throw invalidArgument('overflow must be "drop-oldest" or "error"');
  if (persist != null && (typeof persist !== "string" || persist === ""))
    throw invalidArgument("persist must be a name");
  return { system, tools, overflow, persist } as SessionOptions;
}

export function openSession(
  host: SessionHost,
  options?: SessionOptions,
  start = EMPTY_HISTORY,
): OpeningSession {
  const { rpc, contextLength } = host;
  const [resolved, checkToolCalls] = resolveSchemas(checkOptions(options));
  const { system, tools, overflow, persist } = frozenCopy(resolved);
  if (persist != null && rpc.noPersistenceReason)
    throw invalidArgument(`persist cannot be used here: ${rpc.noPersistenceReason}`);
  if (persist != null) requestPersistence();
  const disposal = new AbortController();
  /** The saved turns, followed by any that could not be saved. */
  let history: History;
  let messages: readonly Message[];
  let log: HistoryLog | undefined;
  let removals = removalCount(persist ?? "");
  /** Until the first turn, a saved history replaces the one that a clone starts with. */
  let hasTakenTurn = false;

  function setHistory(next: History): void {
    history = next;
    messages = Object.freeze([...next.system, ...next.turns]);
  }

  /** Takes `next` as the history. This session's own system message and tools override those in it. */
  function adopt(next: History): void {
    const own = system == null ? next.system : frozenCopy([{ role: "system", content: system } as const]);
    setHistory({ ...next, system: own, tools: tools ?? next.tools });
  }
  adopt(start);

  /** Merges in the turns that other tabs have saved. This session's unsaved turns go after theirs. */
  async function catchUp(name: string, log: HistoryLog): Promise<void> {
    const before = log.history;
    const { wasRemoved, hasFailedSave } = await log.catchUp();
    if (wasRemoved || removals !== removalCount(name)) {
      removals = removalCount(name);
      adopt(log.history ?? EMPTY_HISTORY);
    } else if (log.history && log.history !== before) {
      const unsaved = hasTakenTurn && !hasFailedSave ? history.turns.slice(before?.turns.length ?? 0) : [];
      adopt({ ...log.history, turns: [...log.history.turns, ...unsaved] });
    }
  }

  /**
   * Runs `work` on the latest history. For a saved session, it holds the lock and restores the KV cache
   * first.
   */
  function withLatestHistory<T>(signal: AbortSignal, work: (id?: string) => Promise<T>): Promise<T> {
    if (persist == null) return work();
    return withSavedSession(persist, signal, async (id) => {
      log ??= new HistoryLog(id);
      await catchUp(persist, log);
      if (log.history) await rpc.call("restoreCache", id);
      return work(id);
    });
  }

  async function countFirstTokens(): Promise<void> {
    const isUncounted = history.tokenCount === 0 && messages.length > 0;
    const argument = {
      input: toJson(isUncounted ? messages : ""),
      options: toJson({ tools: history.tools }),
    };
    // This also checks the tools. Some templates refuse a conversation that has no user yet.
    const tokenCount = await rpc.call("countTokens", argument).catch((error) => {
      if (error instanceof MinnowError && error.code === "template") return 0;
      throw error;
    });
    if (isUncounted) history = { ...history, tokenCount };
  }

  const opened = withLatestHistory(disposal.signal, countFirstTokens);
  const queue = new TurnQueue(opened.catch(() => undefined));

  async function runTurn(added: Message[], options: GenerateOptions, id?: string, stream?: Stream) {
    const request = {
      ...options,
      tools: options.tools ?? history.tools,
      overflow: options.overflow ?? overflow ?? "drop-oldest",
    };
    const { system, turns } = splitMessages([...messages, ...added]);
    const keepsWindow = request.overflow === "drop-oldest" && history.window?.contextLength === contextLength;
    const skipped = (keepsWindow && history.window?.dropped) || 0;
    const generated = await generate(
      rpc,
      dropOldest({ system, turns }, skipped),
      request as GenerateOptions,
      stream,
    );
    if (!options.tools) await checkToolCalls(generated);
    const dropped = skipped + (generated.droppedMessages ?? 0);
    const reply = { ...generated, ...(dropped > 0 && { droppedMessages: dropped }) };
    setHistory({
      system,
      turns: [...turns, toMessage(reply)],
      tools: history.tools,
      tokenCount: reply.usage.promptTokens + reply.usage.completionTokens,
      window: dropped > 0 ? { dropped, contextLength } : undefined,
    });
    hasTakenTurn = true;
    if (id === undefined || persist == null) return reply;
    await log?.save(rpc, persist, history);
    const [templateOptions] = resolveSchemas({
      tools: request.tools,
      thinking: options.thinking,
      adapter: options.adapter,
    });
    await rpc.call("saveCache", {
      id,
      input: toJson(dropOldest({ system, turns: history.turns }, dropped)),
      options: toJson(templateOptions),
    });
    return reply;
  }

  async function queueTurn(input: SessionInput, options?: GenerateOptions, stream?: Stream): Promise<Reply> {
    const [ownSignal, rest] = splitOptions(options);
    const added = frozenCopy(
      [typeof input === "string" ? { role: "user", content: input } : input].flat(),
    ) as Message[];
    if (added.length === 0) throw invalidArgument("the list of messages is empty");
    return queue.run([ownSignal, stream?.signal, disposal.signal], (signal) =>
      withLatestHistory(signal, (id) => runTurn(added, { ...rest, signal }, id, stream)),
    );
  }

  const dispose = async () => {
    disposal.abort(new MinnowError("disposed", "the session was disposed"));
    await queue.idle;
  };
  const session: Session = {
    get messages() {
      return messages;
    },
    get tokenCount() {
      return history.tokenCount;
    },
    generate: (input, options) => queueTurn(input, options),
    stream: (input, options) => createStream((stream) => queueTurn(input, options, stream)),
    clone(changes) {
      if (disposal.signal.aborted) throw disposal.signal.reason;
      return openSession(
        host,
        { ...(overflow && { overflow }), ...(tools && { tools: options?.tools ?? tools }), ...changes },
        history,
      );
    },
    dispose,
    [ASYNC_DISPOSE]: dispose,
  };
  // A promise cannot resolve to a thenable, so `await` yields `session`, and the caller gets a copy of it
  // with `then`.
  const then: OpeningSession["then"] = (resolve, reject) => opened.then(() => session).then(resolve, reject);
  return Object.defineProperties({ then }, Object.getOwnPropertyDescriptors(session)) as OpeningSession;
}
