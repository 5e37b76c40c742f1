// One conversation: runs its turns in a saved session, with a tool call or retrieved passages.

import { type Message, type Model, type Reply, type Session, sessions, type TurnOptions } from "minnow-llm";
import type { Library, Sources } from "../documents/library.js";
import { explain, hasCode } from "../errors.js";
import { megabytesOf } from "../page.js";
import { replyOptions, schema, systemPrompt } from "../settings.js";
import { textOf, toContent } from "./pictures.js";
import { type Listing, sessionName, toTitle } from "./saved.js";
import { liveSpeed, totalSpeed } from "./speed.js";
import { runTool, TOOLS } from "./tools.js";

export type Mode = "text" | "json" | "tools";

/** What the playground keeps in a message's `metadata`. */
export interface Notes {
  /** On a question: the kind of answer that it asks for, and the passages that the model was given. */
  mode?: Mode;
  sources?: Sources;
  /** On an answer: it was stopped, or ran out of tokens. */
  isUnfinished?: boolean;
  /** On an answer: the model has no chat template, so it continued the question's text. */
  isCompletion?: boolean;
}

const READING = "Reading the prompt…";

/** Given a tool's result and no prefill, a small model imitates the call instead of answering. */
const AFTER_TOOL: Message = { role: "assistant", content: "The answer is", prefix: true };

export function notesOf(message: Message | undefined): Notes {
  return (message?.metadata ?? {}) as Notes;
}

function withoutSystem(messages: readonly Message[]): readonly Message[] {
  return messages.filter(({ role }) => role !== "system");
}

/** The options of every reply to this question. */
function optionsFor(question: Message | undefined): TurnOptions {
  const { mode, sources } = notesOf(question);
  return {
    ...replyOptions(),
    ...(mode === "json" && { schema: schema() }),
    ...(sources && { context: sources.passages.map(({ file, text }) => `From ${file}:\n${text}`) }),
  };
}

/** Fires `change` whenever there is something new to show. A turn goes on while another conversation is shown. */
export class Conversation extends EventTarget {
  listing: Listing;
  /** The history without its system message, and with any reply that is being written. */
  messages: readonly Message[] = [];
  speed = "";
  error = "";
  /** The browser refused to store it, so only this object has its history. */
  isUnsaved = false;
  readonly #library: Library;
  #turn: { controller: AbortController; done: Promise<unknown> } | undefined;

  constructor(listing: Listing, library: Library) {
    super();
    this.listing = listing;
    this.#library = library;
  }

  get isBusy(): boolean {
    return this.#turn !== undefined;
  }

  #show(messages = this.messages): void {
    this.messages = messages;
    this.dispatchEvent(new Event("change"));
  }

  /** Reads what is saved, which another tab may have changed. It needs no model. */
  async refresh(): Promise<void> {
    const before = this.messages;
    if (this.isBusy || this.isUnsaved) return;
    try {
      const saved = withoutSystem((await sessions.read(sessionName(this.listing))) ?? []);
      if (this.messages === before && !this.isBusy) this.#show(saved);
    } catch (error) {
      this.error = explain(error);
      this.#show();
    }
  }

  /** Resolves once the question, and as much of the answer as there is, are saved. */
  async stop(): Promise<void> {
    this.#turn?.controller.abort();
    await this.#turn?.done;
  }

  /**
   * Asks a question, in place of the messages from `replaceFrom` on if that is given. Resolves to whether the
   * question is in the history.
   */
  ask(
    model: Model,
    text: string,
    pictures: readonly Blob[],
    mode: Mode,
    replaceFrom?: number,
  ): Promise<boolean> {
    const content = toContent(text, pictures);
    const kept = this.messages.slice(0, replaceFrom);
    if (this.messages.length === 0) this.listing = { ...this.listing, title: toTitle(text) };
    const waiting: Message[] = [...kept, { role: "user", content }, { role: "assistant", content: "" }];
    return this.#run(model, waiting, async (session, signal) => {
      const earlier = textOf(kept.findLast(({ role }) => role === "user")) || undefined;
      const metadata: Notes =
        this.listing.kind === "documents"
          ? { sources: await this.#library.retrieve(model, text, earlier) }
          : { mode };
      const question: Message = { role: "user", content, metadata };
      const systemCount = session.messages.length - withoutSystem(session.messages).length;
      const options: TurnOptions = {
        ...optionsFor(question),
        // Left to choose, a small model does the sum by itself, and wrongly.
        ...(metadata.mode === "tools" && { tools: TOOLS, toolChoice: "required", maxToolCalls: 1 }),
        ...(replaceFrom !== undefined && { replaceFrom: systemCount + replaceFrom }),
        signal,
      };
      const reply = await this.#stream(session, [question], options, kept).catch((error: unknown) =>
        hasCode(error, "template") && metadata.mode === "text" && pictures.length === 0
          ? this.#complete(model, session, [...kept, question], signal)
          : Promise.reject(error),
      );
      const [call] = reply.toolCalls ?? [];
      if (!call) return reply;
      const result: Message = { role: "tool", toolCallId: call.id, content: runTool(call) };
      return this.#stream(session, [result, AFTER_TOOL], { ...optionsFor(question), signal });
    });
  }

  /** Extends the last answer. */
  continue(model: Model): Promise<boolean> {
    const question = this.messages.findLast(({ role }) => role === "user");
    return this.#run(model, this.messages, (session, signal) =>
      this.#stream(session, [], { ...optionsFor(question), continue: true, signal }),
    );
  }

  /** Shows `waiting` at once, and whatever the session holds once `answer` has ended. */
  #run(
    model: Model,
    waiting: readonly Message[],
    answer: (session: Session, signal: AbortSignal) => Promise<Reply>,
  ): Promise<boolean> {
    const controller = new AbortController();
    const { signal } = controller;
    const before = this.messages;
    const run = async () => {
      let session: Session | undefined;
      let opened: readonly Message[] | undefined;
      try {
        session = await this.#open(model, before);
        opened = session.messages;
        const reply = await answer(session, signal).catch((error) =>
          signal.aborted ? undefined : Promise.reject(error),
        );
        this.speed = reply ? totalSpeed(reply) : "";
        if (session.messages !== opened)
          await markLastAnswer(session, !reply || reply.finishReason === "length");
      } catch (error) {
        this.speed = "";
        this.error = explain(error);
        this.isUnsaved ||= hasCode(error, "quota");
      }
      await session?.dispose();
      this.#turn = undefined;
      this.#show(session ? withoutSystem(session.messages) : before);
      return session?.messages !== opened;
    };
    const done = run();
    this.#turn = { controller, done };
    this.error = "";
    this.speed = READING;
    this.#show(waiting);
    return done;
  }

  /** Opens the session for one turn, with the system prompt that Settings has now. */
  async #open(model: Model, messages: readonly Message[]): Promise<Session> {
    const system = systemPrompt();
    const options = { keepPartial: true, ...(system && { system }) };
    const session = model.session({ ...options, persist: sessionName(this.listing) });
    try {
      const saved = await session;
      // There may be room for it by now.
      if (this.isUnsaved) await saved.setMessages(messages);
      if (!system && saved.messages[0]?.role === "system") await saved.setMessages(withoutSystem);
      this.isUnsaved = false;
      return saved;
    } catch (error) {
      await session.dispose();
      if (!hasCode(error, "backend-unavailable", "quota")) throw error;
      this.isUnsaved = true;
      return model.session({ ...options, messages });
    }
  }

  /** Runs one turn of the session, and shows its reply after `kept` and `added` as it grows. */
  async #stream(
    session: Session,
    added: Message[],
    options: TurnOptions,
    kept = withoutSystem(session.messages),
  ): Promise<Reply> {
    const history = [...kept, ...added];
    const draft = this.#draft(history, options.continue || added.at(-1)?.prefix ? history.pop() : undefined);
    const stream = session.stream(added, {
      ...options,
      onReasoning: (piece) => draft("reasoning", piece),
      // A model from the hub fetches its projector with the first picture.
      onProgress: ({ loaded, total }) => {
        this.speed = loaded < total ? `Loading the image encoder: ${megabytesOf(loaded, total)}` : READING;
        this.#show();
      },
    });
    for await (const piece of stream) draft("content", piece);
    return stream.reply;
  }

  /** A base model cannot chat, but it can continue the last message's text. */
  async #complete(model: Model, session: Session, history: Message[], signal: AbortSignal): Promise<Reply> {
    const draft = this.#draft(history, { role: "assistant", content: "", metadata: { isCompletion: true } });
    const stream = model.stream({ prompt: textOf(history.at(-1)) }, { ...replyOptions(), signal });
    try {
      for await (const piece of stream) draft("content", piece);
      return await stream.reply;
    } finally {
      if (this.messages.at(-1)?.content) await session.setMessages(this.messages);
    }
  }

  /** Shows a reply after `history`, and returns a function that adds a piece to it. */
  #draft(history: Message[], reply: Message = { role: "assistant", content: "" }) {
    const countPiece = liveSpeed();
    let frame = 0;
    this.#show([...history, reply]);
    return (part: "content" | "reasoning", piece: string) => {
      reply = { ...reply, [part]: (part === "content" ? textOf(reply) : (reply.reasoning ?? "")) + piece };
      this.speed = countPiece();
      this.messages = [...history, reply];
      // A fast model writes many pieces in one frame.
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => this.#show());
    };
  }
}

/** Records whether the last answer can be continued, so that a reload still offers that. */
async function markLastAnswer(session: Session, isUnfinished: boolean): Promise<void> {
  const last = session.messages.at(-1);
  if (last?.role !== "assistant" || isUnfinished === (notesOf(last).isUnfinished ?? false)) return;
  const marked = { ...last, metadata: { ...notesOf(last), isUnfinished } };
  const { length } = session.messages;
  // Another tab may have taken a turn since.
  await session.setMessages((latest) => (latest.length === length ? latest.with(-1, marked) : latest));
}
