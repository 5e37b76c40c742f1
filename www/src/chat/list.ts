// The list of saved conversations, where each can be opened, renamed or deleted.

import { explain } from "../errors.js";
import { create, element, icon, iconButton, onSubmit, styled } from "../page.js";
import { type Listing, toTitle } from "./saved.js";

export interface ListActions {
  rename(listing: Listing, title: string): Promise<void>;
  remove(listing: Listing): Promise<void>;
}

export class ConversationList {
  readonly #list = element("conversations", HTMLElement);
  readonly #note = element("history-note", HTMLElement);
  readonly #actions: ListActions;
  #shown: string | undefined;

  constructor(actions: ListActions) {
    this.#actions = actions;
  }

  /** An unchanged list is left alone, since it may have the focus or a title being typed. */
  show(listings: Listing[]): void {
    const key = JSON.stringify(listings);
    if (key === this.#shown) return;
    this.#shown = key;
    this.#list.replaceChildren(...listings.map((listing) => this.#row(listing)));
    this.say(listings.length === 0 ? "Your conversations are kept here, in this browser." : "");
    this.markCurrent();
  }

  say(text: string): void {
    this.#note.textContent = text;
  }

  markCurrent(): void {
    for (const link of this.#list.querySelectorAll("a"))
      link.ariaCurrent = link.hash === location.hash ? "page" : null;
  }

  #row(listing: Listing): HTMLElement {
    const { kind, id, title } = listing;
    const link = create("a", icon(kind === "chat" ? "chat" : "document"), styled("span", "truncated", title));
    Object.assign(link, { href: `#${kind}/${id}`, title });
    const row = create("li");
    const reset = () => row.replaceChildren(link, rename, remove);

    /** Puts a form in place of the row, until it is submitted or dismissed. */
    const ask = (subject: HTMLElement, verb: string, act: () => Promise<void>) => {
      const dismiss = () => {
        reset();
        link.focus();
      };
      const submit = styled("button", "small primary", verb);
      const form = create("form", subject, submit, iconButton("close", "Cancel", dismiss));
      form.onkeydown = ({ key }) => void (key === "Escape" && dismiss());
      onSubmit(form, async () => {
        await act().catch((error: unknown) => this.say(explain(error)));
        if (row.isConnected) dismiss();
        else
          (
            this.#list.querySelector<HTMLElement>(`[href$="/${id}"]`) ?? element("new-chat", HTMLElement)
          ).focus();
      });
      row.replaceChildren(form);
      (subject instanceof HTMLInputElement ? subject : submit).focus();
    };

    const rename = iconButton("edit", `Rename ${title}`, () => {
      const field = Object.assign(styled("input", "small"), { value: title, ariaLabel: "Title" });
      ask(field, "Save", () => this.#actions.rename(listing, toTitle(field.value) || title));
      field.select();
    });
    const remove = iconButton("delete", `Delete ${title}`, () =>
      ask(styled("span", "truncated", title), "Delete", () => this.#actions.remove(listing)),
    );
    reset();
    return row;
  }
}
