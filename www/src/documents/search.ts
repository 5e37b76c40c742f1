// Ranks passages against a question with BM25, which needs no second model.

import type { Passage } from "./passages.js";

/** BM25's usual term-frequency saturation and length normalisation. */
const K1 = 1.2;
const B = 0.75;
/** A passage that scores below this share of the best would only distract a small model. */
const LEAST_SHARE = 0.5;
const PASSAGES_PER_TASK = 200;

/** In a few short files, these are too rare for their inverse document frequency to discount them. */
const STOP_WORDS = new Set(
  `a about an and are as at be by can could did do does for from had has have how i in is it many me much my of
  on or should so that the their there these they this to was we were what when where which who why will with
  would you your`.split(/\s+/),
);

const words = new Intl.Segmenter(undefined, { granularity: "word" });

export interface IndexedPassage {
  passage: Passage;
  counts: Map<string, number>;
  length: number;
}

/** Words, with case, accents, invisible characters and English endings removed. "Wi-Fi" is also "wifi". */
function termsOf(text: string): string[] {
  const folded = text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/[\u0300-\u036f]|\p{Cf}|['’]s\b/gu, "")
    .replace(/[_.,;:]/g, " ")
    .replace(/\b([a-z]+)-([a-z]+)/g, "$1 $2 $1$2");
  return [...words.segment(folded)]
    .filter(({ segment, isWordLike }) => isWordLike && !STOP_WORDS.has(segment))
    .map(({ segment }) => segment.replace(/(?<=[a-z]{3})(ing|i?ed|i?es|e|y|(?<!s)s)$/, ""));
}

export async function indexPassages(passages: Passage[]): Promise<IndexedPassage[]> {
  const index: IndexedPassage[] = [];
  for (const passage of passages) {
    const terms = termsOf(`${passage.file} ${passage.text}`);
    const counts = new Map<string, number>();
    for (const term of terms) counts.set(term, (counts.get(term) ?? 0) + 1);
    index.push({ passage, counts, length: terms.length });
    // Keeps the page responsive on a long file.
    if (index.length % PASSAGES_PER_TASK === 0) await new Promise((resolve) => setTimeout(resolve));
  }
  return index;
}

/** The passages that match, best first. */
export function search(index: IndexedPassage[], query: string): Passage[] {
  const meanLength = index.reduce((sum, { length }) => sum + length, 0) / index.length;
  const scored = index.map((indexed) => ({ ...indexed, score: 0 }));
  for (const term of new Set(termsOf(query))) {
    const found = scored.filter(({ counts }) => counts.has(term));
    const idf = Math.log(1 + (index.length - found.length + 0.5) / (found.length + 0.5));
    for (const match of found) {
      const count = match.counts.get(term) ?? 0;
      match.score += (idf * count * (K1 + 1)) / (count + K1 * (1 - B + (B * match.length) / meanLength));
    }
  }
  const matches = scored.filter(({ score }) => score > 0).sort((first, second) => second.score - first.score);
  const least = LEAST_SHARE * (matches[0]?.score ?? 0);
  return matches.filter(({ score }) => score >= least).map(({ passage }) => passage);
}
