// DOM, formatting and `localStorage` helpers for the views.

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

export function figure(value: number, decimals = 0): string {
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export function megabytes(bytes: number): string {
  return `${figure(bytes / 1e6)} MB`;
}

export function describe(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** A browser may refuse storage, and then nothing is kept. */
export function remember(key: string, value: unknown): void {
  try {
    localStorage.setItem(`minnow-playground-v1/${key}`, JSON.stringify(value));
  } catch {}
}

export function recall<T>(key: string): T | undefined {
  try {
    return JSON.parse(localStorage.getItem(`minnow-playground-v1/${key}`) ?? "") as T;
  } catch {
    return undefined;
  }
}
