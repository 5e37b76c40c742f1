// A conversation. Its history lives here, and the engine finds its cache again by the tokens.

import { invalid, splitOptions, toJson } from "./arguments.js";
import type { Caller } from "./caller.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { MinnowError } from "./errors.js";
import { generate, type Stream, whenAborted, withAnySignal } from "./requests.js";
import { type History, readHistory, withSaved } from "./saved-sessions.js";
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

type State = Pick<History, "messages" | "tools" | "tokenCount">;

/** Neither the caller's later changes nor a reader's can then reach the history. */
function frozenCopy<T>(value: T): T {
  return JSON.parse(toJson(value), (_key, item) => Object.freeze(item)) as T;
}

function countSystem(messages: readonly Message[]): number {
  const first = messages.findIndex(({ role }) => role !== "system" && role !== "developer");
  return first < 0 ? messages.length : first;
}

export function afterReply(messages: readonly Message[], reply: Reply): readonly Message[] {
  const { text: content, reasoning, toolCalls, droppedMessages = 0 } = reply;
  const system = countSystem(messages);
  return [
    ...messages.slice(0, system),
    ...messages.slice(system + droppedMessages),
    frozenCopy({ role: "assistant", content, reasoning, toolCalls } as Message),
  ];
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
  return frozenCopy({ system, tools, overflow, persist } as SessionOptions);
}

export function openSession(caller: Caller, options?: SessionOptions, start?: State): OpeningSession {
  const { system, tools, overflow, persist } = checked(options);
  if (persist != null && caller.whyNotSaving)
    throw invalid(`persist cannot be used here: ${caller.whyNotSaving}`);
  const disposal = new AbortController();
  let state: State;
  /** While the last turn is only in memory, the saved history is not to replace it. */
  let isUnsaved = false;

  function adopt(next: State): void {
    const turns = next.messages.slice(countSystem(next.messages));
    const messages =
      system == null ? next.messages : [{ role: "system", content: system } as const, ...turns];
    state = frozenCopy({ messages, tools: tools ?? next.tools, tokenCount: next.tokenCount });
  }
  adopt(start ?? { messages: [], tokenCount: 0 });

  /** Runs `work` on the latest history, which another tab may have added to, with its cache in place. */
  function inTurn<T>(signal: AbortSignal, work: (id?: string) => Promise<T>): Promise<T> {
    if (persist == null) return work();
    return withSaved(persist, signal, async (id) => {
      const saved = await readHistory(id);
      if (saved && !isUnsaved) adopt(saved);
      if (saved) await caller.call("restoreSession", id);
      return work(id);
    });
  }

  async function countFirstTokens(): Promise<void> {
    const { messages, tools, tokenCount } = state;
    const input = toJson(messages.length > 0 ? messages : "");
    // This also checks the tools. Some templates refuse a conversation that has no user yet.
    const count = await caller.call("countTokens", { input, options: toJson({ tools }) }).catch((error) => {
      if (error instanceof MinnowError && error.code === "template") return 0;
      throw error;
    });
    if (tokenCount === 0 && messages.length > 0) state = { ...state, tokenCount: count };
  }

  const opened = inTurn(disposal.signal, countFirstTokens);
  /** Settles when every turn so far has ended. */
  let queue: Promise<unknown> = opened.catch(() => undefined);

  async function answer(added: Message[], options: GenerateOptions, id?: string, stream?: Stream) {
    const messages = [...state.messages, ...added];
    const request = {
      ...options,
      tools: options.tools ?? state.tools,
      overflow: options.overflow ?? overflow ?? "drop-oldest",
    };
    const reply = await generate(caller, messages, request as GenerateOptions, stream);
    const tokenCount = reply.usage.promptTokens + reply.usage.completionTokens;
    state = { ...state, messages: Object.freeze(afterReply(messages, reply)), tokenCount };
    if (id === undefined || persist == null) return reply;
    isUnsaved = true;
    const history: History = { version: 1, name: persist, savedAt: Date.now(), ...state };
    const prompting = toJson({ tools: request.tools, thinking: options.thinking, adapter: options.adapter });
    await caller.call("saveSession", {
      id,
      history: toJson(history),
      input: toJson(state.messages),
      options: prompting,
    });
    isUnsaved = false;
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
      return state.messages;
    },
    get tokenCount() {
      return state.tokenCount;
    },
    generate: (input, options) => takeTurn(input, options),
    stream: (input, options) => createStream((stream) => takeTurn(input, options, stream)),
    clone(changes) {
      if (disposal.signal.aborted) throw disposal.signal.reason;
      return openSession(caller, { ...(overflow && { overflow }), ...changes }, state);
    },
    dispose,
    [ASYNC_DISPOSE]: dispose,
  };
  // A promise cannot resolve to a thenable, so `await` gives the twin that has no `then`.
  const then: OpeningSession["then"] = (resolve, reject) => opened.then(() => session).then(resolve, reject);
  return Object.defineProperties({ then }, Object.getOwnPropertyDescriptors(session)) as OpeningSession;
}
