// Finds the passages of a chat's documents that are nearest in meaning to a question.

import type { Message, Model } from "minnow-llm";

export interface Passage {
  file: string;
  text: string;
}

/**
 * A message's `metadata`. Documents are attached to a question, so they are saved with the chat, and every tab
 * has them. An answer has the passages that it was given.
 */
export interface Notes {
  attached?: Passage[];
  sources?: Passage[];
}

const PASSAGES_PER_ANSWER = 2;

export function notesOf(message: Message): Notes {
  return (message.metadata as Notes | undefined) ?? {};
}

/** A passage is a paragraph, or up to 120 words of a longer one. */
export async function readPassages(file: File): Promise<Passage[]> {
  const paragraphs = (await file.text()).split(/\n\s*\n/);
  const texts = paragraphs.flatMap((paragraph) => paragraph.match(/\S{1,80}(\s+\S{1,80}){0,119}/g) ?? []);
  return texts.map((text) => ({ file: file.name, text }));
}

const vectors = new Map<string, Float32Array>();

export async function findSources(
  embedder: Model,
  passages: Passage[],
  question: string,
  signal: AbortSignal,
): Promise<Passage[]> {
  const texts = [question, ...passages.map(({ text }) => text)].filter((text) => !vectors.has(text));
  const added = texts.length > 0 ? await embedder.embed(texts, { truncate: true, signal }) : [];
  for (const [index, vector] of added.entries()) vectors.set(texts[index] as string, vector);
  const query = vectors.get(question) ?? [];
  const similarity = ({ text }: Passage) =>
    vectors.get(text)?.reduce((sum, value, index) => sum + value * (query[index] ?? 0), 0) ?? 0;
  return passages
    .map((passage) => ({ passage, score: similarity(passage) }))
    .sort((first, second) => second.score - first.score)
    .slice(0, PASSAGES_PER_ANSWER)
    .map(({ passage }) => passage);
}
