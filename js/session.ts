// A conversation. Its whole history lives here, the prompt has as much of it as fits, and the engine finds its KV cache
// again by the tokens.

import { invalid, splitOptions, toJson } from "./arguments.js";
import type { Caller } from "./caller.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { MinnowError } from "./errors.js";
import { EMPTY_HISTORY, type History, HistoryLog, splitMessages } from "./history-log.js";
import { requestPersistence } from "./persistence.js";
import { generate, type Stream } from "./requests.js";
import { removalCount, withSaved } from "./saved-sessions.js";
import { resolveSchemas } from "./schemas.js";
import { whenAborted, withAnySignal } from "./signals.js";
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

/** Neither the caller's later changes nor a reader's can then reach the history. */
function frozenCopy<T>(value: T): T {
  return JSON.parse(toJson(value), (_key, item) => Object.freeze(item)) as T;
}

export function toMessage({ text: content, reasoning, toolCalls }: Reply): Message {
  return frozenCopy({ role: "assistant", content, reasoning, toolCalls } as Message);
}

/** The model that a session runs on. */
export interface SessionHost {
  caller: Caller;
  contextLength: number;
}

function checked(options: SessionOptions | undefined): SessionOptions {
  const [signal, { system, tools, overflow, persist, ...rest }] = splitOptions<
    SessionOptions & { signal?: never }
  >(options);
  const [unknown] = [...Object.keys(rest), ...(signal ? ["signal"] : [])];
  if (unknown) throw invalid(`unknown option "${unknown}"; the choices are system, tools, overflow, persist`);
  if (system != null && typeof system !== "string") throw invalid("system must be a string");
  if (overflow != null && overflow !== "drop-oldest" && overflow !== "error")
    throw invalid('overflow must be "drop-oldest" or "error"');
  if (persist != null && (typeof persist !== "string" || persist === ""))
    throw invalid("persist must be a name");
  return { system, tools, overflow, persist } as SessionOptions;
}

export function openSession(
  host: SessionHost,
  options?: SessionOptions,
  start = EMPTY_HISTORY,
): OpeningSession {
  const { caller, contextLength } = host;
  const [resolved, checkToolCalls] = resolveSchemas(checked(options));
  const { system, tools, overflow, persist } = frozenCopy(resolved);
  if (persist != null && caller.whyNotSaving)
    throw invalid(`persist cannot be used here: ${caller.whyNotSaving}`);
  if (persist != null) requestPersistence();
  const disposal = new AbortController();
  /** What is saved, and then any turns that could not be. */
  let history: History;
  let messages: readonly Message[];
  let log: HistoryLog | undefined;
  let removals = removalCount(persist ?? "");
  /** Until then, a saved history replaces the one that a clone starts with. */
  let hasTakenTurn = false;

  function setHistory(next: History): void {
    history = next;
    messages = Object.freeze([...next.system, ...next.turns]);
  }

  /** This session's own system message and tools go over those in `next`. */
  function adopt(next: History): void {
    const own = system == null ? next.system : frozenCopy([{ role: "system", content: system } as const]);
    setHistory({ ...next, system: own, tools: tools ?? next.tools });
  }
  adopt(start);

  /** Takes in what other tabs have saved. Turns that this one could not save go after theirs. */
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

  /** Runs `work` on the latest history, with its cache in place. */
  function inTurn<T>(signal: AbortSignal, work: (id?: string) => Promise<T>): Promise<T> {
    if (persist == null) return work();
    return withSaved(persist, signal, async (id) => {
      log ??= new HistoryLog(id);
      await catchUp(persist, log);
      if (log.history) await caller.call("restoreCache", id);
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
    const tokenCount = await caller.call("countTokens", argument).catch((error) => {
      if (error instanceof MinnowError && error.code === "template") return 0;
      throw error;
    });
    if (isUncounted) history = { ...history, tokenCount };
  }

  const opened = inTurn(disposal.signal, countFirstTokens);
  /** Settles when every turn so far has ended. */
  let queue: Promise<unknown> = opened.catch(() => undefined);

  async function answer(added: Message[], options: GenerateOptions, id?: string, stream?: Stream) {
    const request = {
      ...options,
      tools: options.tools ?? history.tools,
      overflow: options.overflow ?? overflow ?? "drop-oldest",
    };
    const { system, turns } = splitMessages([...messages, ...added]);
    const promptFrom = (turns: readonly Message[], dropped: number) => [...system, ...turns.slice(dropped)];
    const keepsWindow = request.overflow === "drop-oldest" && history.window?.contextLength === contextLength;
    const skipped = (keepsWindow && history.window?.dropped) || 0;
    const generated = await generate(caller, promptFrom(turns, skipped), request as GenerateOptions, stream);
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
    await log?.save(caller, persist, history);
    const [prompting] = resolveSchemas({
      tools: request.tools,
      thinking: options.thinking,
      adapter: options.adapter,
    });
    await caller.call("saveCache", {
      id,
      input: toJson(promptFrom(history.turns, dropped)),
      options: toJson(prompting),
    });
    return reply;
  }

  async function takeTurn(input: SessionInput, options?: GenerateOptions, stream?: Stream): Promise<Reply> {
    const [ownSignal, rest] = splitOptions(options);
    const added = frozenCopy(
      [typeof input === "string" ? { role: "user", content: input } : input].flat(),
    ) as Message[];
    if (added.length === 0) throw invalid("the list of messages is empty");
    const earlier = queue;
    const turn = withAnySignal([ownSignal, stream?.signal, disposal.signal], async (signal) => {
      await Promise.race([earlier, whenAborted(signal)]);
      return inTurn(signal, (id) => answer(added, { ...rest, signal }, id, stream));
    });
    queue = Promise.allSettled([earlier, turn]).then(() => undefined);
    return turn;
  }

  const dispose = async () => {
    disposal.abort(new MinnowError("disposed", "the session was disposed"));
    await queue;
  };
  const session: Session = {
    get messages() {
      return messages;
    },
    get tokenCount() {
      return history.tokenCount;
    },
    generate: (input, options) => takeTurn(input, options),
    stream: (input, options) => createStream((stream) => takeTurn(input, options, stream)),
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
  // A promise cannot resolve to a thenable, so `await` gives the twin that has no `then`.
  const then: OpeningSession["then"] = (resolve, reject) => opened.then(() => session).then(resolve, reject);
  return Object.defineProperties({ then }, Object.getOwnPropertyDescriptors(session)) as OpeningSession;
}
