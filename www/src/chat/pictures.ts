// Pictures in a chat: those that wait in the composer, and those in a message.

import type { Message } from "minnow-llm";
import { create, element, iconButton } from "../page.js";

export function isPicture({ type }: Blob): boolean {
  return type.startsWith("image/");
}

export function textOf(message: Message | undefined): string {
  const content = message?.content ?? "";
  if (typeof content === "string") return content;
  return content.map((part) => (part.type === "text" ? part.text : "")).join("");
}

export function picturesOf(message: Message | undefined): Blob[] {
  const content = message?.content ?? "";
  if (typeof content === "string") return [];
  return content.flatMap((part) => (part.type === "image" && part.image instanceof Blob ? [part.image] : []));
}

/** Pictures go first, where models were trained to find them. */
export function toContent(text: string, pictures: readonly Blob[]): Message["content"] {
  if (pictures.length === 0) return text;
  return [...pictures.map((image) => ({ type: "image" as const, image })), { type: "text", text }];
}

export function thumbnail(picture: Blob, index: number): HTMLImageElement {
  const image = Object.assign(create("img"), {
    src: URL.createObjectURL(picture),
    alt: `Picture ${index + 1}`,
  });
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  return image;
}

/** The pictures that go with the next question. */
export class Attachments {
  readonly #list = element("attachments", HTMLElement);
  #pictures: readonly Blob[] = [];

  /** `offer` gets the pictures that the user picks, photographs or pastes into `prompt`. */
  constructor(prompt: HTMLTextAreaElement, offer: (pictures: File[]) => void) {
    for (const name of ["picture", "photo"]) {
      const picker = element(`${name}-picker`, HTMLInputElement);
      element(`add-${name}`, HTMLButtonElement).onclick = () => picker.click();
      picker.onchange = () => {
        offer([...(picker.files ?? [])]);
        picker.value = "";
      };
    }
    prompt.onpaste = (event) => {
      const pictures = [...(event.clipboardData?.files ?? [])].filter(isPicture);
      // Office programs copy a picture of their text along with it.
      if (pictures.length === 0 || event.clipboardData?.types.includes("text/rtf")) return;
      event.preventDefault();
      offer(pictures);
    };
  }

  get pictures(): readonly Blob[] {
    return this.#pictures;
  }

  set pictures(pictures: readonly Blob[]) {
    this.#pictures = pictures;
    const item = (picture: Blob, index: number) => {
      const remove = iconButton("close", `Remove picture ${index + 1}`, () => {
        this.pictures = pictures.toSpliced(index, 1);
        element("prompt", HTMLElement).focus();
      });
      return create("li", thumbnail(picture, index), remove);
    };
    this.#list.replaceChildren(...pictures.map(item));
  }
}
