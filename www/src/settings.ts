// The settings view. An empty field means the package's default.

import type { GenerateOptions, JsonSchema, LoadOptions } from "minnow-llm";
import { describe, element, recall, remember } from "./page.js";

const KEY = "settings";
const form = element("settings", HTMLFormElement);

function text(name: string): string {
  return `${new FormData(form).get(name) ?? ""}`.trim();
}

function numbers(...names: string[]): Record<string, number> {
  return Object.fromEntries(names.filter(text).map((name) => [name, Number(text(name))]));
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

export function systemPrompt(): string {
  return text("system");
}

export function schema(): JsonSchema {
  try {
    return JSON.parse(text("schema") || "true");
  } catch (cause) {
    throw new Error(`The schema in Settings is not JSON: ${describe(cause)}`);
  }
}

export function setUpSettings(onEngineChange: () => void): void {
  for (const [name, value] of Object.entries(recall<Record<string, string>>(KEY) ?? {}))
    Object.assign(form.elements.namedItem(name) ?? {}, { value });
  let engine = JSON.stringify(loadOptions());
  const save = () => {
    remember(KEY, Object.fromEntries(new FormData(form)));
    const before = engine;
    engine = JSON.stringify(loadOptions());
    if (engine !== before) onEngineChange();
  };
  form.onchange = save;
  // The fields are reset after the event.
  form.onreset = () => setTimeout(save);
  form.onsubmit = (event) => event.preventDefault();
}
