// Words the package's errors for someone who sees this page's controls, and not the API's options.

import { type ErrorCode, MinnowError } from "minnow-llm";
import { labelOf } from "./settings.js";

/** A `MinnowError` reads "cause; remedy". These replace the remedies that only a program could follow. */
function remedyFor({ code, message }: MinnowError): string | undefined {
  if (/\bback end "auto"/.test(message)) return `Set “${labelOf("backend")}” to Automatic in Settings`;
  if (/\bin headers\b/.test(message))
    return "Check the name. If the model needs a login, download it yourself, and use “Open file…” in Models";
  const remedies: Partial<Record<ErrorCode, string>> = {
    "context-overflow": `Shorten the message, or raise “${labelOf("contextLength")}” in Settings`,
    "out-of-memory": `Choose a smaller model, or lower “${labelOf("contextLength")}” in Settings`,
    quota: "To make room, remove a model in Models, or delete some conversations",
    schema: `Change “${labelOf("schema")}” in Settings`,
  };
  return remedies[code];
}

/** Leaves alone a first word that is an address or a name. */
function sentence(text: string): string {
  return `${text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase()).replace(/\.$/, "")}.`;
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): boolean {
  return error instanceof MinnowError && codes.includes(error.code);
}

/** For a message that has no code, such as the `reason` of `inspect`. */
export function explainText(message: string): string {
  return sentence(
    message.replace(/^\w+(?= (is|must be) )/, (option) => {
      const label = labelOf(option);
      return label ? `“${label}” in Settings` : option;
    }),
  );
}

export function explain(error: unknown): string {
  if (!(error instanceof MinnowError)) return error instanceof Error ? error.message : String(error);
  const remedy = remedyFor(error);
  if (!remedy) return explainText(error.message);
  const cause = error.code === "schema" ? error.message : error.message.replace(/; [^;]*$/, "");
  return `${sentence(cause.replace("schema, regex or grammar", "schema"))} ${remedy}.`;
}
