// The Documents view's own controls: adds and lists files, and says why one was refused.

import { explain } from "../errors.js";
import { create, element, icon, iconButton, styled } from "../page.js";
import type { Library } from "./library.js";
import { EncodingError, readText } from "./read.js";

const ENCODINGS = {
  "windows-1252": "Western European (Windows)",
  macintosh: "Western European (Mac)",
  "windows-1250": "Central European",
  "windows-1251": "Cyrillic",
  shift_jis: "Japanese",
  gb18030: "Simplified Chinese",
  big5: "Traditional Chinese",
  "euc-kr": "Korean",
  "utf-16le": "UTF-16",
  "utf-8": "UTF-8, with its damaged characters",
};

export class DocumentsView {
  readonly #refused = element("refused", HTMLElement);
  readonly #library: Library;

  constructor(library: Library) {
    this.#library = library;
    const picker = element("document-picker", HTMLInputElement);
    for (const opener of document.querySelectorAll<HTMLElement>("[data-picks]"))
      opener.onclick = () => picker.click();
    picker.onchange = () => {
      void this.add([...(picker.files ?? [])]);
      picker.value = "";
    };
    void library.ready.then(() => this.#showFiles());
  }

  async add(files: File[]): Promise<void> {
    this.#refused.replaceChildren();
    for (const file of files) await this.#addFile(file);
  }

  async #addFile(file: File, encoding?: string): Promise<void> {
    try {
      const isSaved = await this.#library.add(file.name, await readText(file, encoding));
      this.#showFiles();
      if (!isSaved) this.#warn(`The browser could not store ${file.name}, so a reload will forget it.`);
    } catch (error) {
      this.#warn(explain(error), error instanceof EncodingError ? file : undefined);
    }
  }

  /** With `file`, it offers to read that again in another encoding. */
  #warn(text: string, file?: File): void {
    const message = styled("div", "error", text);
    const alert = styled("div", "alert", message);
    alert.append(iconButton("close", "Dismiss", () => alert.remove()));
    this.#refused.append(alert);
    if (!file) return;
    const choices = Object.entries(ENCODINGS).map(([value, label]) => new Option(label, value));
    const select = styled("select", "small", new Option("Choose an encoding…", ""), ...choices);
    select.ariaLabel = `Encoding of ${file.name}`;
    select.onchange = () => {
      alert.remove();
      void this.#addFile(file, select.value);
    };
    message.append(select);
  }

  #showFiles(): void {
    const chip = (name: string) => {
      const remove = iconButton("close", `Remove ${name}`, async () => {
        await this.#library.remove(name);
        this.#showFiles();
        element("prompt", HTMLElement).focus();
      });
      return create("li", icon("document"), styled("span", "truncated", name), remove);
    };
    element("files", HTMLElement).replaceChildren(...this.#library.names.map(chip));
  }
}
