// The Chat and Documents views: shows one conversation, and passes it what the user asks for.

import { type Model, sessions } from "minnow-llm";
import type { Library } from "../documents/library.js";
import { explain } from "../errors.js";
import type { CurrentModel } from "../models/current.js";
import { element, onSubmit, recall, remember, styled, submitOnEnter } from "../page.js";
import { Conversation, type Mode, notesOf } from "./conversation.js";
import { ConversationList } from "./list.js";
import { Attachments, picturesOf, textOf } from "./pictures.js";
import { type Kind, type Listing, listConversations, newId, sessionName } from "./saved.js";
import { Transcript } from "./transcript.js";

const UNSAVED = "The browser cannot store this conversation, so a reload will forget it.";
const TEXT_ONLY = "Pictures need a model that reads them, such as SmolVLM. Choose one under Models.";

/** Each tab has its own, which outlasts a reload. */
function keepDraft(text: string): void {
  remember("draft", text, "sessionStorage");
}

export class ChatView {
  readonly #prompt = element("prompt", HTMLTextAreaElement);
  readonly #mode = element("mode", HTMLSelectElement);
  readonly #send = element("send", HTMLButtonElement);
  readonly #stop = element("stop", HTMLButtonElement);
  readonly #notices = element("notices", HTMLElement);
  readonly #attachments = new Attachments(this.#prompt, (pictures) => this.attach(pictures));
  readonly #current: CurrentModel;
  readonly #library: Library;
  /** Those that this page has shown, by id. */
  readonly #opened = new Map<string, Conversation>();
  #conversation: Conversation;
  /** The conversation that is shown, until its saved history has been read. */
  #unread: Conversation | undefined;
  #listed: Promise<Listing[]> = Promise.resolve([]);

  readonly #transcript = new Transcript({
    edit: (index, content) => this.#askAgain(index, content),
    regenerate: () => {
      const { messages } = this.#conversation;
      const index = messages.findLastIndex(({ role }) => role === "user");
      void this.#askAgain(index, textOf(messages[index]));
    },
    continue: () => {
      this.focus();
      if (this.#model) void this.#conversation.continue(this.#model);
    },
  });

  readonly list = new ConversationList({
    rename: async (listing, title) => {
      const conversation = this.#opened.get(listing.id);
      if (title === listing.title) return;
      await conversation?.stop();
      await sessions.rename(sessionName(listing), sessionName({ ...listing, title }));
      await this.#refresh();
    },
    remove: async (listing) => {
      await this.#opened.get(listing.id)?.stop();
      await sessions.remove(sessionName(listing));
      await this.#refresh();
    },
  });

  constructor(current: CurrentModel, library: Library) {
    this.#current = current;
    this.#library = library;
    this.#conversation = this.#open({ kind: "chat", id: newId(), title: "" });
    const form = element("composer", HTMLFormElement);
    onSubmit(form, () => this.#submit());
    submitOnEnter(this.#prompt);
    this.#prompt.value = recall<string>("draft", "sessionStorage") ?? "";
    this.#prompt.oninput = () => keepDraft(this.#prompt.value);
    for (const starter of document.querySelectorAll<HTMLElement>("#starters button")) {
      starter.onclick = () => {
        this.#prompt.value = starter.lastChild?.textContent ?? "";
        this.#mode.value = starter.dataset.mode ?? "text";
        form.requestSubmit();
      };
    }
    this.#stop.onclick = () => this.#conversation.stop();
    form.onkeydown = ({ key }) => void (key === "Escape" && this.#conversation.stop());
    current.addEventListener("change", () => this.#render());
    current.beforeUnload = async () => {
      await Promise.all([...this.#opened.values()].map((conversation) => conversation.stop()));
    };
    sessions.addEventListener("change", () => this.#refresh());
    void this.#refresh();
  }

  /** The model, if the conversation can take a turn with it now. */
  get #model(): Model | undefined {
    return this.#unread || this.#conversation.isBusy ? undefined : this.#current.model;
  }

  get #takesPictures(): boolean {
    return this.kind === "chat" && this.#current.model?.info.inputs.includes("image") === true;
  }

  get kind(): Kind {
    return this.#conversation.listing.kind;
  }

  /** The address of what is shown. A conversation has its own from its first message. */
  get hash(): string {
    const { listing, messages } = this.#conversation;
    return messages.length > 0 || this.#unread ? `#${listing.kind}/${listing.id}` : `#${listing.kind}`;
  }

  /** Moves the focus to the composer, but not where that would cover the reply with a keyboard. */
  focus(): void {
    if (!matchMedia("(pointer: coarse)").matches) this.#prompt.focus();
  }

  /** Adds pictures to the next question. */
  attach(pictures: File[]): void {
    if (this.#takesPictures) this.#attachments.pictures = [...this.#attachments.pictures, ...pictures];
    this.#conversation.error = this.#takesPictures ? "" : TEXT_ONLY;
    this.#render();
    this.focus();
  }

  #open(listing: Listing): Conversation {
    const conversation = new Conversation(listing, this.#library);
    conversation.addEventListener("change", () => conversation === this.#conversation && this.#render());
    this.#opened.set(listing.id, conversation);
    return conversation;
  }

  /** Shows the conversation with this id, or a new one. */
  async show(kind: Kind, id?: string): Promise<void> {
    const known = id === undefined ? undefined : this.#opened.get(id);
    if (known !== this.#conversation) this.#transcript.clear();
    const conversation = known ?? this.#open({ kind, id: id ?? newId(), title: "" });
    this.#conversation = conversation;
    this.#unread = id === undefined || known?.messages.length ? undefined : conversation;
    for (const part of document.querySelectorAll<HTMLElement>("[data-kind]"))
      part.hidden = part.dataset.kind !== this.kind;
    element("chat-view", HTMLElement).ariaLabel = this.kind === "chat" ? "Chat" : "Documents";
    this.#prompt.placeholder = this.kind === "chat" ? "Ask something" : "Ask about your files";
    this.#render();
    await this.#read();
    if (this.#unread !== conversation) return;
    this.#unread = undefined;
    this.#render();
  }

  /** Brings the conversation that is shown up to date with what is saved. */
  async #read(): Promise<void> {
    const conversation = this.#conversation;
    const listing = (await this.#listed).find(({ id }) => id === conversation.listing.id);
    if (listing) conversation.listing = listing;
    if (conversation.listing.title) await conversation.refresh();
  }

  async #refresh(): Promise<void> {
    const listed = listConversations().catch((error: unknown) => {
      this.list.say(explain(error));
      return undefined;
    });
    const latest = listed.then((listings) => listings ?? []);
    this.#listed = latest;
    const listings = await listed;
    if (!listings || this.#listed !== latest) return;
    this.list.show(listings);
    await this.#read();
  }

  /** Replaces the question at `index`, and keeps its pictures and its kind of answer. */
  #askAgain(index: number, content: string): Promise<boolean> {
    const question = this.#conversation.messages[index];
    return this.#ask(content, picturesOf(question), notesOf(question).mode, index);
  }

  async #ask(
    content: string,
    pictures: readonly Blob[],
    mode: Mode = "text",
    replaceFrom?: number,
  ): Promise<boolean> {
    const model = this.#model;
    if (!model) return false;
    // The control that had the focus is about to be hidden.
    this.focus();
    const asked = this.#conversation.ask(model, content, pictures, mode, replaceFrom);
    history.replaceState(null, "", this.hash);
    this.#transcript.scrollToEnd();
    return asked;
  }

  async #submit(): Promise<void> {
    const content = this.#prompt.value.trim();
    if (!this.#model || content === "") return;
    // A turn is saved when it ends. Until then the question stays as the draft, in case of a reload.
    keepDraft(content);
    this.#prompt.value = "";
    const pictures = this.kind === "chat" ? this.#attachments.pictures : [];
    if (pictures.length > 0) this.#attachments.pictures = [];
    if (!(await this.#ask(content, pictures, this.#mode.value as Mode))) {
      this.#prompt.value ||= content;
      this.#attachments.pictures = [...pictures, ...this.#attachments.pictures];
    }
    keepDraft(this.#prompt.value);
  }

  #render(): void {
    const { messages, isBusy, speed, error, isUnsaved } = this.#conversation;
    const { model, state } = this.#current;
    if (document.activeElement === this.#stop && !isBusy) this.focus();
    this.#transcript.keepingPlace(() => {
      this.#transcript.show(messages, { isBusy, canAnswer: this.#model !== undefined });
      element("welcome", HTMLElement).hidden = messages.length > 0 || this.#unread !== undefined;
      element("starters", HTMLElement).hidden = !model;
      element("choose", HTMLElement).hidden = state !== "absent" && state !== "failed";
      element("add-pictures", HTMLElement).hidden = !this.#takesPictures;
      element("speed", HTMLElement).textContent = speed;
      const notices = [error, isUnsaved ? UNSAVED : ""].filter(Boolean);
      if (notices.join("") !== this.#notices.textContent)
        this.#notices.replaceChildren(...notices.map((text) => styled("p", "alert error", text)));
    });
    this.#send.disabled = !this.#model;
    this.#send.hidden = isBusy;
    this.#stop.hidden = !isBusy;
  }
}
