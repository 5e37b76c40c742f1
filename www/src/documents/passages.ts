// Splits a file's text into passages that are short enough for a prompt, at paragraphs where it can.

export interface Passage {
  file: string;
  /** Lines count from 1. */
  firstLine: number;
  lastLine: number;
  text: string;
}

/** In characters. A passage ends at the first paragraph break after `SHORTEST`. */
const SHORTEST = 200;
const LONGEST = 600;

/** Cuts a long line after a sentence, or else after a word, or else anywhere. */
const PIECE = new RegExp(
  `.{1,${LONGEST}}(?:$|(?<=[.!?]\\s|[。！？]))|.{1,${LONGEST}}(?<=\\s)|.{1,${LONGEST}}`,
  "gsu",
);

export function toPassages(file: string, text: string): Passage[] {
  const lines = text.split("\n");
  // A table's rows mean little without the names of its columns. Excel may put a `sep=` line above them.
  const header = /\.[ct]sv$/i.test(file) && lines.find((line) => /^(?!sep=).*\S[,;\t]+\s*[^\s,;]/.test(line));
  const passages: Passage[] = [];
  let open: Passage | undefined;
  for (const [index, line] of lines.entries()) {
    if (line.trim() === "") continue;
    const number = index + 1;
    for (const piece of line.match(PIECE) ?? []) {
      const gap = open ? "\n".repeat(Math.min(number - open.lastLine, 2)) : "";
      const isBreak = (gap.length === 2 && (open?.text.length ?? 0) >= SHORTEST) || /^#{1,6} /.test(piece);
      // A heading stays with the text below it.
      const isHeading =
        open !== undefined && /^#{1,6} [^\n]*$/.test(open.text) && open.text.length < SHORTEST;
      if (open && (isHeading || (!isBreak && open.text.length + piece.length <= LONGEST))) {
        Object.assign(open, { text: open.text + gap + piece, lastLine: number });
        continue;
      }
      const above = open && header && header !== line && header.length <= SHORTEST ? `${header}\n` : "";
      open = { file, firstLine: number, lastLine: number, text: above + piece };
      passages.push(open);
    }
  }
  return passages;
}
