// Turns a file into text, or says why it cannot.

import { megabytes } from "../page.js";

const MAX_BYTES = 5e6;
/** A terminal's saved output has these, and they would stick to its words. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: each starts with the escape character.
const COLOUR_CODE = /\x1b\[[\d;]*m/g;

/** The bytes may be text, but the file does not say in which encoding. */
export class EncodingError extends Error {}

/** The browser takes UTF-8 or UTF-16 from a byte-order mark, and otherwise uses `encoding`. */
function decode(file: File, encoding: string): Promise<string> {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result as string);
    reader.onerror = () =>
      reject(new Error(`${file.name} cannot be read. If it is a folder, drop its files.`));
    reader.readAsText(file, encoding);
  });
}

/** Without `encoding`, a file that is not valid Unicode is refused, since a guess could change its words. */
export async function readText(file: File, encoding?: string): Promise<string> {
  const { name, size } = file;
  if (/\.(pdf|rtf|docx?|xlsx?|pptx?|od[tsp]|pages|numbers|epub|zip|png|jpe?g|gif|webp|heic)$/i.test(name))
    throw new Error(`${name} is not a text file. Save or export it as plain text first.`);
  if (size > MAX_BYTES)
    throw new Error(`${name} has ${megabytes(size)}, and the limit is ${megabytes(MAX_BYTES)}. Split it.`);
  const text = (await decode(file, encoding ?? "utf-8")).replace(/\r\n?/g, "\n").replace(COLOUR_CODE, "");
  const badAt = text.search(encoding ? /\0/ : /[\0\ufffd]/);
  if (badAt >= 0) {
    const line = text.slice(0, badAt).split("\n").length;
    throw new EncodingError(
      `${name} is not ${encoding ?? "UTF-8"} text, from line ${line}. Save it as UTF-8, or choose its encoding.`,
    );
  }
  if (text.trim() === "") throw new Error(`${name} is empty.`);
  return text;
}
