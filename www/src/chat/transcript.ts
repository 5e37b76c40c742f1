// Keeps the page's list of messages in step with a conversation, and touches only those that changed.

import type { Message } from "minnow-llm";
import { element } from "../page.js";
import { notesOf } from "./conversation.js";
import { type Actions, answerView, type MessageView, questionView, resultView } from "./messages.js";

/** A reader this many pixels from the end is following it. */
const NEAR_END = 40;

export class Transcript {
  readonly #scroller = element("scroller", HTMLElement);
  readonly #log = element("messages", HTMLElement);
  readonly #actions: Actions;
  readonly #shown: { kind: string; view: MessageView; message?: Message }[] = [];

  constructor(actions: Actions) {
    this.#actions = actions;
  }

  #create({ role }: Message, index: number): MessageView {
    if (role === "user") return questionView(index, this.#actions);
    if (role === "assistant") return answerView(this.#actions);
    return resultView(this.#actions, (id) =>
      this.#shown
        .slice(0, index)
        .flatMap(({ message }) => message?.toolCalls ?? [])
        .findLast((call) => call.id === id),
    );
  }

  #truncate(length: number): void {
    for (const { view } of this.#shown.splice(length)) view.node.remove();
  }

  clear(): void {
    this.#truncate(0);
  }

  scrollToEnd(): void {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** Runs `change`, and follows the end unless the reader has scrolled away from it. */
  keepingPlace(change: () => void): void {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    change();
    if (this.#shown.length > 0 && scrollHeight - scrollTop - clientHeight < NEAR_END) this.scrollToEnd();
  }

  show(messages: readonly Message[], { isBusy, canAnswer }: { isBusy: boolean; canAnswer: boolean }): void {
    // A screen reader then reads an answer once, when it is whole.
    this.#log.ariaBusy = `${isBusy}`;
    this.#log.classList.toggle("can-answer", canAnswer);
    let question: Message | undefined;
    for (const [index, message] of messages.entries()) {
      const kind = message.role === "assistant" && notesOf(question).mode === "json" ? "json" : message.role;
      if (this.#shown[index]?.kind !== kind) {
        this.#truncate(index);
        const view = this.#create(message, index);
        this.#shown.push({ kind, view });
        this.#log.append(view.node);
      }
      const shown = this.#shown[index];
      if (shown && shown.message !== message) {
        shown.message = message;
        shown.view.update(message, question);
      }
      if (message.role === "user") question = message;
    }
    this.#truncate(messages.length);
  }
}
