// The saved conversations. Each is a saved session, whose name has its kind, its id and its title.

import { sessions } from "minnow-llm";
import { STORAGE_PREFIX } from "../page.js";

export type Kind = "chat" | "documents";

export interface Listing {
  kind: Kind;
  /** It is in the page's address, and so outlasts a change of title. */
  id: string;
  title: string;
}

const NAME = new RegExp(`^${STORAGE_PREFIX}(chat|documents)/(\\w+)/(.*)$`, "s");

export function sessionName({ kind, id, title }: Listing): string {
  return `${STORAGE_PREFIX}${kind}/${id}/${title}`;
}

export function newId(): string {
  return (crypto.getRandomValues(new BigUint64Array(1))[0] ?? 0n).toString(36);
}

export function toTitle(text: string): string {
  const [start = ""] = /^.{0,80}/su.exec(text.trim().replace(/\s+/g, " ")) ?? [];
  return start;
}

/** The most recent comes first. */
export async function listConversations(): Promise<Listing[]> {
  return (await sessions.list()).flatMap(({ name }) => {
    const [, kind, id, title] = NAME.exec(name) ?? [];
    return id ? [{ kind, id, title } as Listing] : [];
  });
}
