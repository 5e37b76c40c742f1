// The Settings view. Each field is named after its option, and an empty one means the package's default.

import type { GenerateOptions, JsonSchema, LoadOptions, TranscribeOptions } from "minnow-llm";
import { element, onSubmit, recall, remember, STORAGE_PREFIX } from "./page.js";

const KEY = "settings";
const form = element("settings", HTMLFormElement);

function text(name: string): string {
  return `${new FormData(form).get(name) ?? ""}`.trim();
}

function numbers(...names: string[]): Record<string, number> {
  return Object.fromEntries(names.filter(text).map((name) => [name, Number(text(name))]));
}

/** The label of the field for this option, if there is one. */
export function labelOf(option: string): string | undefined {
  const field = form.elements.namedItem(option);
  return field instanceof Element ? field.previousElementSibling?.textContent : undefined;
}

export function loadOptions(): LoadOptions {
  return { backend: text("backend"), kvCache: text("kvCache"), ...numbers("contextLength") } as LoadOptions;
}

export function replyOptions(): GenerateOptions {
  return {
    ...numbers("temperature", "maxTokens"),
    ...(text("thinking") && { thinking: text("thinking") === "true" }),
  };
}

export function speechOptions(): Pick<TranscribeOptions, "language"> {
  return text("language") ? { language: text("language") } : {};
}

export function systemPrompt(): string {
  return text("system");
}

export function schema(): JsonSchema {
  try {
    return JSON.parse(text("schema") || "true");
  } catch (cause) {
    throw new Error(`“${labelOf("schema")}” in Settings is not JSON: ${(cause as SyntaxError).message}`);
  }
}

function restore(): void {
  for (const [name, value] of Object.entries(recall<Record<string, string>>(KEY) ?? {}))
    Object.assign(form.elements.namedItem(name) ?? {}, { value });
}

export function setUpSettings(onEngineChange: () => void): void {
  restore();
  let engine = JSON.stringify(loadOptions());
  const save = () => remember(KEY, Object.fromEntries(new FormData(form)));
  const commit = () => {
    save();
    const before = engine;
    engine = JSON.stringify(loadOptions());
    if (engine !== before) onEngineChange();
  };
  // Every keystroke is kept, but the model loads again only once the value is whole.
  form.oninput = save;
  form.onchange = commit;
  // The fields are reset after the event.
  form.onreset = () => setTimeout(commit);
  onSubmit(form, commit);
  // Otherwise the next keystroke here would undo what another tab has set.
  addEventListener("storage", ({ key }) => key === STORAGE_PREFIX + KEY && restore());
}
