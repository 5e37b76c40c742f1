// The state behind `useChat`: a session's messages, with the turns in progress laid over them.
//
// The session comes and goes with the model. While there is none, a saved chat is read from storage, and turns
// wait.

import { textOf } from "../client/content.js";
import { forward } from "../client/stream.js";
import {
  beginTurn,
  endTurn,
  isEmpty,
  type PartialReply,
  type Turn,
  toTurn,
  withoutPrefix,
} from "../client/turn.js";
import type { Message, Model, Reply, Session, SessionInput, TurnOptions } from "../client/types.js";
import { MinnowError } from "../rpc/errors.js";
import { splitMessages } from "../rpc/history.js";
import { TurnQueue, whenAborted } from "../rpc/signals.js";
import { sessions } from "../storage/saved-sessions.js";
import { Store, toError } from "./store.js";

/** The hook chooses the others. */
export type ChatTurnOptions = Omit<TurnOptions, "signal" | "replaceFrom" | "continue">;

/** A turn that is about to be answered. */
export interface PendingTurn {
  /** The text of the last user message. */
  question: string;
  /** The conversation, with the turn's input. */
  messages: readonly Message[];
  /** Aborts when the turn is stopped. */
  signal: AbortSignal;
}

/** Options that are not listed here are those of each turn. All may change from one render to the next. */
export interface ChatOptions extends Omit<ChatTurnOptions, "reply"> {
  system?: string | undefined;
  /** The messages that a new chat starts with. */
  messages?: readonly Message[] | undefined;
  /** Saves the chat under this name, and follows other tabs that use it. Another name is another chat. */
  persist?: string | undefined;
  /** Gives more options for a turn that is about to run, such as retrieved `context`. */
  prepareTurn?(turn: PendingTurn): ChatTurnOptions | undefined | Promise<ChatTurnOptions | undefined>;
}

export interface ChatState {
  /** The conversation without its system message, with any reply that is being written. */
  messages: readonly Message[];
  /** `"loading"` until a saved chat has been read, and `"submitted"` from a turn's start to its first text. */
  status: "loading" | "ready" | "submitted" | "streaming" | "error";
  /** Why the last action failed. The next action clears it. */
  error: Error | undefined;
  /** The input of a turn that did not reach the history, so that the app can give it back to the user. */
  unsent: SessionInput | undefined;
  /** The last turn's reply, if it ran to its end. */
  reply: Reply | undefined;
}

/** A turn as an action asks for it. Its `replaceFrom` is an index into the state's messages. */
export interface TurnRequest {
  input: SessionInput;
  options: ChatTurnOptions & { replaceFrom?: number; continue?: boolean };
}

interface QueuedTurn {
  turn: Turn;
  partial: PartialReply;
  controller: AbortController;
}

function turnsOf(messages: readonly Message[] | undefined): readonly Message[] {
  return Array.isArray(messages) ? splitMessages(messages).turns : [];
}

function withQueuedTurn(history: readonly Message[], { turn, partial }: QueuedTurn): readonly Message[] {
  try {
    const asked = beginTurn(history, turn);
    return isEmpty(partial) ? withoutPrefix(asked) : endTurn(asked, turn, partial);
  } catch {
    // The session refuses the turn, and that is reported.
    return history;
  }
}

export class ChatStore extends Store<ChatState> {
  readonly persist: string | undefined;
  #options: ChatOptions;
  #model: Model | undefined;
  #onModel: (() => void) | undefined;
  #open: { session: Session; model: Model; system: string | undefined } | undefined;
  /** The session's messages, or with no session the last that are known. `undefined` until they are read. */
  #history: readonly Message[] | undefined;
  #queued: QueuedTurn[] = [];
  /** Ends the waits of edits for a model. */
  #edits = new AbortController();
  /** While a turn runs, the history is updated together with it, so that its messages never show twice. */
  #isInTurn = false;
  #outcome: Partial<Pick<ChatState, "error" | "unsent" | "reply">> = {};
  #failed: TurnRequest | undefined;
  #updateTimer: ReturnType<typeof setTimeout> | undefined;
  readonly #queue = new TurnQueue();

  constructor(options: ChatOptions) {
    const isSaved = options.persist != null;
    super({
      messages: isSaved ? [] : turnsOf(options.messages),
      status: isSaved ? "loading" : "ready",
      error: undefined,
      unsent: undefined,
      reply: undefined,
    });
    this.persist = options.persist;
    this.#options = options;
    this.#history = isSaved ? undefined : (options.messages ?? []);
  }

  #update(): void {
    clearTimeout(this.#updateTimer);
    this.#updateTimer = undefined;
    const { error, unsent, reply } = this.#outcome;
    const [first] = this.#queued;
    const atRest = error ? "error" : this.#history ? "ready" : "loading";
    const status = first ? (isEmpty(first.partial) ? "submitted" : "streaming") : atRest;
    const messages = this.#queued.reduce(withQueuedTurn, turnsOf(this.#history));
    this.publish({ messages, status, error, unsent, reply });
  }

  /**
   * Updates after the tasks that are already queued. React renders at each update, so with one for each
   * token, a page that renders more slowly than the model writes would fall ever further behind.
   */
  #updateSoon(): void {
    this.#updateTimer ??= setTimeout(() => this.#update());
  }

  #fail(thrown: unknown): void {
    this.#outcome = { error: toError(thrown) };
    this.#update();
  }

  #show(messages: readonly Message[]): void {
    if (this.#isInTurn || messages === this.#history) return;
    this.#history = messages;
    this.#update();
  }

  readonly #readSaved = async () => {
    if (this.persist == null || this.#open) return;
    try {
      const messages = await sessions.read(this.persist);
      if (!this.#open) this.#show(messages ?? this.#options.messages ?? []);
    } catch (thrown) {
      this.#fail(thrown);
    }
  };

  protected start(): void {
    if (this.persist != null) sessions.addEventListener("change", this.#readSaved);
    void this.#readSaved();
    this.#reconnectWhenIdle();
  }

  protected release(): void {
    sessions.removeEventListener("change", this.#readSaved);
    this.stop();
    this.#reconnectWhenIdle();
  }

  /** Takes the hook's latest arguments. */
  configure(model: Model | undefined, options: ChatOptions): void {
    const needsNewSession = model !== this.#model || options.system !== this.#options.system;
    // The old model may be about to be disposed, and a stopped turn keeps its text.
    if (this.#model && model !== this.#model) this.stop();
    this.#model = model;
    this.#options = options;
    if (model) this.#onModel?.();
    if (needsNewSession) this.#reconnectWhenIdle();
  }

  #reconnectWhenIdle(): void {
    const reconnect = async () => (this.isActive && this.#model ? this.#connect(this.#model) : this.#close());
    this.#queue.run([], reconnect).catch((thrown: unknown) => this.#fail(thrown));
  }

  #close(): undefined {
    if (!this.#open) return;
    // The next session brings its own system message, or has none.
    if (this.#open.system != null) this.#history &&= turnsOf(this.#history);
    void this.#open.session.dispose();
    this.#open = undefined;
  }

  /** Resolves to a session on this model, with the current system message. Call it from the queue. */
  async #connect(model: Model): Promise<Session> {
    const { persist } = this;
    const { system } = this.#options;
    if (this.#open?.model === model && this.#open.system === system) return this.#open.session;
    this.#close();
    const messages = persist == null ? this.#history : this.#options.messages;
    const session = await model.session({
      ...(system != null && { system }),
      ...(messages != null && { messages }),
      ...(persist != null && { persist }),
    });
    this.#open = { session, model, system };
    session.addEventListener("change", () => this.#show(session.messages));
    this.#show(session.messages);
    return session;
  }

  /** Waits for a model. If there is one, an abort is left to the session, which may keep the turn. */
  async #session(signal: AbortSignal): Promise<Session> {
    while (!this.#model) {
      const arrival = new Promise<void>((resolve) => {
        this.#onModel = resolve;
      });
      await Promise.race([arrival, whenAborted(signal)]);
    }
    return this.#connect(this.#model);
  }

  async #answer(session: Session, { options }: TurnRequest, queued: QueuedTurn): Promise<Reply> {
    const { signal } = queued.controller;
    const {
      system: _system,
      messages: _messages,
      persist: _persist,
      prepareTurn,
      ...defaults
    } = this.#options;
    const messages = withoutPrefix(beginTurn(turnsOf(session.messages), queued.turn));
    const question = textOf(messages.findLast(({ role }) => role === "user")?.content ?? "");
    const prepare = async () => (signal.aborted ? undefined : prepareTurn?.({ question, messages, signal }));
    const prepared = await Promise.race([prepare(), whenAborted(signal)]).catch((thrown: unknown) =>
      signal.aborted ? undefined : Promise.reject(thrown),
    );
    const all = { keepPartial: true, ...defaults, ...prepared, ...options };
    queued.turn = { ...toTurn([], all)[0], added: queued.turn.added };
    const grow = (part: "text" | "reasoning", piece: string) => {
      const isFirst = isEmpty(queued.partial);
      queued.partial[part] = (queued.partial[part] ?? "") + piece;
      // Another tab's turn may have come first.
      this.#history = session.messages;
      if (isFirst) this.#update();
      else this.#updateSoon();
    };
    const systemCount = splitMessages(session.messages).system.length;
    const stream = session.stream(queued.turn.added, {
      ...all,
      ...(options.replaceFrom !== undefined && { replaceFrom: systemCount + options.replaceFrom }),
      signal,
      onReasoning(piece) {
        grow("reasoning", piece);
        all.onReasoning?.(piece);
      },
    });
    return forward(stream, (piece) => grow("text", piece));
  }

  async #runQueued(request: TurnRequest, queued: QueuedTurn): Promise<Reply | undefined> {
    const { signal } = queued.controller;
    let session: Session | undefined;
    let reply: Reply | undefined;
    try {
      session = await this.#session(signal);
      this.#isInTurn = true;
      reply = await this.#answer(session, request, queued);
      this.#outcome = { ...this.#outcome, reply };
    } catch (thrown) {
      const isStop = signal.aborted && thrown === signal.reason;
      // A reply that could not be saved is in the history all the same.
      const isQuota = thrown instanceof MinnowError && thrown.code === "quota";
      const isKept = session !== undefined && (isStop ? queued.turn.keepPartial : isQuota);
      this.#failed = isKept ? undefined : request;
      this.#outcome = {
        error: isStop ? undefined : toError(thrown),
        unsent: isKept || queued.turn.added.length === 0 ? undefined : request.input,
      };
    }
    this.#isInTurn = false;
    this.#history = session?.messages ?? this.#history;
    this.#queued = this.#queued.filter((other) => other !== queued);
    this.#update();
    return reply;
  }

  /** Queues the turn that `plan` makes of the messages on show. A failure goes into the state. */
  async run(plan: (messages: readonly Message[]) => TurnRequest): Promise<Reply | undefined> {
    try {
      const request = plan(this.getSnapshot().messages);
      const [turn] = toTurn(request.input, request.options);
      const queued = { turn, partial: { text: "" }, controller: new AbortController() };
      // A turn that rewrites the conversation makes those in progress pointless.
      if (turn.replaceFrom !== undefined) this.stop();
      this.#queued.push(queued);
      this.#outcome = {};
      this.#failed = undefined;
      this.#update();
      return await this.#queue.run([], () => this.#runQueued(request, queued));
    } catch (thrown) {
      this.#fail(thrown);
      return undefined;
    }
  }

  async retry(): Promise<Reply | undefined> {
    const failed = this.#failed;
    return failed && this.run(() => failed);
  }

  stop(): void {
    for (const { controller } of this.#queued) controller.abort();
    this.#edits.abort();
    this.#edits = new AbortController();
  }

  async setMessages(given: Parameters<Session["setMessages"]>[0]): Promise<void> {
    const keepSystem = (latest: readonly Message[]) => {
      const { system, turns } = splitMessages(latest);
      const list = typeof given === "function" ? given(turns) : given;
      return Array.isArray(list) && splitMessages(list).system.length === 0 ? [...system, ...list] : list;
    };
    // A function waits for the turns in progress, since it is given their messages.
    if (typeof given !== "function") this.stop();
    const { signal } = this.#edits;
    try {
      await this.#queue.run([], async () => (await this.#session(signal)).setMessages(keepSystem));
      this.#outcome = {};
      this.#failed = undefined;
      this.#update();
    } catch (thrown) {
      if (thrown !== signal.reason) this.#fail(thrown);
    }
  }
}
