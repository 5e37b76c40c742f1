// `Model.session`: a multi-turn conversation.
//
// The session holds the whole history, and sends it with every turn. The runtime drops the oldest turns if
// they do not fit, and the engine's prefix cache avoids recomputing the rest. So an edit needs no help from
// the engine: the next prompt shares its unchanged start with the last.

import { ensureKnownOptions, invalidArgument, splitOptions } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { MinnowError } from "../rpc/errors.js";
import { dropOldest, joinMessages } from "../rpc/history.js";
import { imageParts, mapImages } from "../rpc/images.js";
import { TurnQueue, withAnySignal } from "../rpc/signals.js";
import { EMPTY_HISTORY, type History } from "../storage/history-file.js";
import { requestPersistence } from "../storage/opfs.js";
import { createChangeTarget } from "./change-target.js";
import { withBlobs } from "./content.js";
import { ASYNC_DISPOSE } from "./dispose.js";
import { askAboutPrompt, ensureListeners, generate, type Stream } from "./requests.js";
import { resolveSchemas } from "./schemas.js";
import { SessionHistory, withMessages } from "./session-history.js";
import { createStream } from "./stream.js";
import {
  beginTurn,
  copyMessages,
  endTurn,
  ensureBoolean,
  frozenCopy,
  isEmpty,
  type PartialReply,
  type Turn,
  toPrompt,
  toTurn,
} from "./turn.js";
import type {
  ChangeTarget,
  GenerateOptions,
  Message,
  OpeningSession,
  Reply,
  Session,
  SessionInput,
  SessionOptions,
  TurnOptions,
} from "./types.js";

/** The model that a session runs on. */
export interface SessionHost {
  rpc: RpcClient;
  contextLength: number;
}

const OPTIONS = ["system", "messages", "tools", "overflow", "keepPartial", "imageTokens", "persist"];

/**
 * `session()` throws at once, before the runtime sees any request, so `overflow` is checked here too.
 * tests/node/consistency.test.js checks that both accept the same values.
 */
function checkOptions(options: SessionOptions | undefined): SessionOptions {
  const [signal, given] = splitOptions<SessionOptions & { signal?: never }>(options);
  ensureKnownOptions({ ...given, ...(signal && { signal }) }, OPTIONS);
  const { system, messages, overflow, keepPartial, persist } = given;
  if (system != null && typeof system !== "string") throw invalidArgument("system must be a string");
  if (overflow != null && overflow !== "drop-oldest" && overflow !== "error")
    throw invalidArgument('overflow must be "drop-oldest" or "error"');
  ensureBoolean(keepPartial, "keepPartial");
  if (persist != null && (typeof persist !== "string" || persist === ""))
    throw invalidArgument("persist must be a name");
  return { ...given, ...(messages != null && { messages: copyMessages(messages) }) };
}

/** Counts the tokens of a history. That is also how the runtime checks its messages and tools. */
async function countTokens(
  rpc: RpcClient,
  messages: readonly Message[],
  tools: History["tools"],
  imageTokens: number | undefined,
): Promise<number> {
  const input = messages.length > 0 ? toPrompt(messages) : "";
  try {
    const count = await askAboutPrompt(rpc, "countTokens", input, { tools, imageTokens } as GenerateOptions);
    return messages.length > 0 ? count : 0;
  } catch (error) {
    const code = error instanceof MinnowError && error.code;
    // Some templates refuse a conversation that has no user yet.
    if (code === "template") return 0;
    // A history may be longer than any one request.
    if (code !== "context-overflow" || messages.length < 2) throw error;
    const half = messages.length >> 1;
    const first = await countTokens(rpc, messages.slice(0, half), tools, imageTokens);
    return first + (await countTokens(rpc, messages.slice(half), undefined, imageTokens));
  }
}

/**
 * How many of the oldest turns to leave out from the start, because the last prompt did. That does not hold
 * if they made room for a much longer `context` than this turn's.
 */
function turnsToSkip({ window }: History, contextLength: number, context: string): number {
  const isReusable =
    window?.contextLength === contextLength && 2 * context.length >= (window.contextChars ?? 0);
  return isReusable ? window.dropped : 0;
}

/** `generate`, which also collects the streamed text and reasoning in `partial`. */
function generateInto(
  partial: PartialReply,
  rpc: RpcClient,
  prompt: Message[],
  options: GenerateOptions,
  { onText, signal }: { onText: Stream["onText"] | undefined; signal: AbortSignal },
): Promise<Reply> {
  const collect = (part: "text" | "reasoning", listener: Stream["onText"] | undefined) => (piece: string) => {
    partial[part] = (partial[part] ?? "") + piece;
    listener?.(piece);
  };
  const onReasoning = collect("reasoning", options.onReasoning);
  return generate(rpc, prompt, { ...options, onReasoning }, { onText: collect("text", onText), signal });
}

export function openSession(
  host: SessionHost,
  options?: SessionOptions,
  parent = EMPTY_HISTORY,
): OpeningSession {
  const { rpc, contextLength } = host;
  const [{ messages: first, ...resolved }, checkToolCalls] = resolveSchemas(checkOptions(options));
  const own = frozenCopy(resolved);
  const { tools, overflow, keepPartial, imageTokens, persist } = own;
  if (persist != null && rpc.noPersistenceReason)
    throw invalidArgument(`persist cannot be used here: ${rpc.noPersistenceReason}`);
  if (persist != null) requestPersistence();
  const disposal = new AbortController();
  const start = first ? { ...withMessages(parent, first), tokenCount: 0 } : parent;
  const history = new SessionHistory(rpc, own, start, announce);
  let announced = history.messages;
  /** The last turn's options that the saved KV cache depends on. */
  let templateOptions: object | undefined;

  function announce(): void {
    if (history.messages === announced) return;
    announced = history.messages;
    session.dispatchEvent(new Event("change"));
  }

  async function counted(next: History): Promise<History> {
    return { ...next, tokenCount: await countTokens(rpc, joinMessages(next), next.tools, imageTokens) };
  }

  async function open(): Promise<void> {
    await history.readImages();
    announce();
    await history.catchUp(disposal.signal);
    if (history.current.tokenCount === 0) history.current = await counted(history.current);
    else await countTokens(rpc, [], history.current.tools, imageTokens);
    if (!history.isUnsaved || start.turns.length === 0) return history.preloadKvCache();
    await history.locked(disposal.signal, async () => history.isUnsaved && history.save(history.current));
  }

  const opened = open();
  const queue = new TurnQueue(opened.catch(() => undefined));

  /** Runs `work` in its turn, on the latest history. The signals can abort only the wait for that. */
  function change<T>(signals: (AbortSignal | undefined)[], work: () => Promise<T>): Promise<T> {
    return queue.run(signals, (signal) => history.locked(signal, work).finally(announce));
  }

  function saveKvCache(): Promise<void> {
    return history.saveKvCache(templateOptions ?? { tools: history.current.tools, imageTokens });
  }

  /** A reply is too costly to lose, so it stays in the history even if it cannot be saved. */
  async function record(next: History, updateKvCache = saveKvCache): Promise<void> {
    history.set(next);
    await history.save(next).catch((error: unknown) => {
      if (!(error instanceof MinnowError)) throw error;
      const message = `${error.message}; the reply is in its messages, and the next turn tries again`;
      throw new MinnowError(error.code, message);
    });
    // The turn is saved by now, even if the model is disposed before its KV cache is.
    await updateKvCache().catch((error: unknown) => {
      if (!(error instanceof MinnowError && error.code === "disposed")) throw error;
    });
  }

  async function runTurn(
    turn: Turn,
    options: GenerateOptions & { signal: AbortSignal },
    onText?: Stream["onText"],
  ) {
    const { signal } = options;
    const asked = history.edited(await withBlobs(beginTurn(history.messages, turn)));
    const withReply = (reply: PartialReply) => history.edited(endTurn(joinMessages(asked), turn, reply));
    const request = {
      ...options,
      tools: options.tools ?? asked.tools,
      overflow: options.overflow ?? overflow ?? "drop-oldest",
      imageTokens: options.imageTokens ?? imageTokens,
    } as GenerateOptions;
    const skipped = request.overflow === "drop-oldest" ? turnsToSkip(asked, contextLength, turn.context) : 0;
    const [nextTemplateOptions] = resolveSchemas({
      tools: request.tools,
      thinking: options.thinking,
      adapter: options.adapter,
      imageTokens: request.imageTokens,
    });

    const partial: PartialReply = { text: "" };
    const prompt = toPrompt(dropOldest(asked, skipped), turn.context);
    let generated: Reply;
    try {
      generated = await (turn.keepPartial
        ? generateInto(partial, rpc, prompt, request, { onText, signal })
        : generate(rpc, prompt, request, onText && { onText, signal }));
    } catch (error) {
      if (!turn.keepPartial || !signal.aborted || error !== signal.reason) throw error;
      // A reply that had not begun to regenerate leaves the old one in place.
      if (isEmpty(partial) && turn.added.length === 0) throw error;
      const kept = isEmpty(partial) ? asked : withReply(partial);
      const inPrompt = dropOldest(kept, skipped);
      // Counting an image, or saving its KV cache, would make the abort wait for the projector's download.
      const skipsImages = imageParts(inPrompt).length > 0 && (await rpc.call("isProjectorPending", null));
      const toCount = skipsImages ? mapImages(inPrompt, () => ({ type: "text", text: "" })) : inPrompt;
      // The runtime may not have seen the question yet, so counting checks it too.
      const tokenCount = await countTokens(rpc, toCount, kept.tools, request.imageTokens);
      if (!isEmpty(partial)) templateOptions = nextTemplateOptions;
      await record({ ...kept, tokenCount }, skipsImages ? () => history.removeKvCache() : saveKvCache);
      throw error;
    }

    if (!options.tools) await checkToolCalls(generated);
    const dropped = skipped + (generated.droppedMessages ?? 0);
    const isSameWindow = dropped === skipped && asked.window;
    const window = isSameWindow || { dropped, contextLength, contextChars: turn.context.length };
    templateOptions = nextTemplateOptions;
    await record({
      ...withReply(generated),
      tokenCount: generated.usage.promptTokens + generated.usage.completionTokens,
      window: dropped > 0 ? window : undefined,
    });
    return { ...generated, ...(dropped > 0 && { droppedMessages: dropped }) };
  }

  async function queueTurn(input: SessionInput, options?: TurnOptions, stream?: Stream): Promise<Reply> {
    const [ownSignal, given] = splitOptions(options);
    const [turn, rest] = toTurn(input, given);
    ensureListeners(rest);
    turn.keepPartial ??= keepPartial;
    if (disposal.signal.aborted) throw disposal.signal.reason;
    return withAnySignal([ownSignal, stream?.signal, disposal.signal], (signal) =>
      // A question that is to be kept waits for its place in the history, even once it is aborted.
      change(turn.keepPartial && turn.added.length > 0 ? [] : [signal], () =>
        runTurn(turn, { ...rest, signal }, stream?.onText),
      ),
    );
  }

  const setMessages: Session["setMessages"] = async (messages) => {
    // A list is copied now, since the caller may change it while this waits.
    const given = typeof messages === "function" ? messages : copyMessages(messages);
    await change([disposal.signal], async () => {
      const list = typeof given === "function" ? given(history.messages) : given;
      if (list === history.messages) return;
      const copy = await withBlobs(list === given ? list : copyMessages(list));
      // A function is given the system message, so leaving that out is a choice.
      const next = await counted(list === given ? history.edited(copy) : withMessages(history.current, copy));
      await history.save(next);
      history.set(next);
      // The next prompt will start at a turn that is not yet known.
      const willOverflow = next.tokenCount > contextLength && !next.window;
      await (willOverflow ? history.removeKvCache() : saveKvCache());
    });
  };

  const dispose = async () => {
    disposal.abort(new MinnowError("disposed", "the session was disposed"));
    await queue.idle;
  };

  const members: Omit<Session, keyof ChangeTarget> = {
    get messages() {
      return history.messages;
    },
    get tokenCount() {
      return history.current.tokenCount;
    },
    generate: (input, options) => queueTurn(input, options),
    stream: (input, options) => createStream((stream) => queueTurn(input, options, stream)),
    setMessages,
    clone(changes) {
      if (disposal.signal.aborted) throw disposal.signal.reason;
      const inherited = {
        overflow,
        keepPartial,
        imageTokens,
        tools: tools && (options?.tools ?? tools),
      } as SessionOptions;
      const { messages } = checkOptions(changes);
      const branch = messages && { messages: joinMessages(history.edited(messages)) };
      return openSession(host, { ...inherited, ...changes, ...branch }, history.current);
    },
    dispose,
    [ASYNC_DISPOSE]: dispose,
  };
  // If the saved history cannot be read, the next turn reports it.
  const follow = () =>
    void queue.run([disposal.signal], (signal) => history.catchUp(signal)).catch(() => undefined);
  const session = createChangeTarget(
    members,
    () => void history.watch(follow, disposal.signal).catch(() => undefined),
  );
  // A promise cannot resolve to a thenable, so `await` yields `session`, and the caller gets a copy of it
  // with `then`.
  const then: OpeningSession["then"] = (resolve, reject) => opened.then(() => session).then(resolve, reject);
  return Object.assign(Object.create(EventTarget.prototype, Object.getOwnPropertyDescriptors(session)), {
    then,
  });
}
