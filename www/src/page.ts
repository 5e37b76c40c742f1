// DOM, formatting and Web Storage helpers for the views.

const SVG = "http://www.w3.org/2000/svg";

/** What everything that the playground stores is named with, since other apps may share its origin. */
export const STORAGE_PREFIX = "minnow-playground-v1/";

export function element<T extends HTMLElement>(id: string, kind: new () => T): T {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/** Text is never parsed as HTML. */
export function create<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  ...children: (string | Node)[]
): HTMLElementTagNameMap[K] {
  const created = document.createElement(tag);
  created.append(...children);
  return created;
}

export function styled<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  className: string,
  ...children: (string | Node)[]
): HTMLElementTagNameMap[K] {
  return Object.assign(create(tag, ...children), { className });
}

export function button(label: string | Node, className: string, onclick: () => unknown): HTMLButtonElement {
  return Object.assign(styled("button", className, label), { type: "button", onclick });
}

export function icon(name: string): SVGElement {
  const [svg, use] = [document.createElementNS(SVG, "svg"), document.createElementNS(SVG, "use")];
  use.setAttribute("href", `icons.svg#${name}`);
  svg.ariaHidden = "true";
  svg.append(use);
  return svg;
}

/** A button that shows only an icon. */
export function iconButton(name: string, label: string, onclick: () => unknown): HTMLButtonElement {
  return Object.assign(button(icon(name), "quiet", onclick), { ariaLabel: label, title: label });
}

export function copyButton(text: () => string): HTMLButtonElement {
  const label = create("span", "Copy");
  const copy = button(label, "quiet", async () => {
    try {
      await navigator.clipboard.writeText(text());
      label.textContent = "Copied";
    } catch {
      label.textContent = "Not allowed";
    }
  });
  copy.onblur = () => label.replaceChildren("Copy");
  copy.prepend(icon("copy"));
  return copy;
}

/** Enter submits the field's form, and Shift+Enter starts a new line. */
export function submitOnEnter(field: HTMLTextAreaElement): void {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form?.requestSubmit();
  });
}

export function onSubmit(form: HTMLFormElement, act: () => unknown): void {
  form.onsubmit = (event) => {
    event.preventDefault();
    act();
  };
}

export function figure(value: number, decimals = 0): string {
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export function megabytes(bytes: number): string {
  return `${figure(bytes / 1e6, bytes < 9.95e6 ? 1 : 0)} MB`;
}

export function megabytesOf(loaded: number, total: number): string {
  return `${megabytes(loaded)} of ${megabytes(total)}`;
}

type StorageName = "localStorage" | "sessionStorage";

/** A browser may refuse storage, and then nothing is kept. */
export function remember(key: string, value: unknown, storage: StorageName = "localStorage"): void {
  try {
    window[storage].setItem(STORAGE_PREFIX + key, JSON.stringify(value));
  } catch {}
}

export function recall<T>(key: string, storage: StorageName = "localStorage"): T | undefined {
  try {
    return JSON.parse(window[storage].getItem(STORAGE_PREFIX + key) ?? "") as T;
  } catch {
    return undefined;
  }
}
