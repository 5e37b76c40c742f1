// Translates a JavaScript regular expression into the syntax of Rust's `regex`, which the grammar compiler
// takes.
//
// The two look alike but differ in meaning: in Rust `\d` and `\w` match any script's digits and letters, `.`
// matches a carriage return, and case folding covers more letters. So only groups, alternations and
// quantifiers carry over. Each atom that matches one character becomes an explicit class of the ranges that
// JavaScript's own engine matches.

const ESCAPE = /\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u[\da-fA-F]{4}|x[\da-fA-F]{2}|c[a-zA-Z]|.)/.source;
const UNICODE_ESCAPE = /\\(?:u\{[\da-fA-F]+\}|[pP]\{[^}]*\})/.source;
const CLASS = /\[(?:\\.|[^\\\]])*\]/.source;
const OPERATOR = /\(\?(?:<?[=!]|<[^>]*>|[a-z-]*:)|\{\d+(?:,\d*)?\}/.source;

/** The code points on each side of the surrogates, and those that take two UTF-16 units. */
const BELOW = alphabet(0, 0xd800);
const ABOVE = alphabet(0xe000, 0x1_0000);
const ASTRAL = alphabet(0x1_0000, 0x11_0000);

/** Returns a function that gives a string of these code points in order, built on first use. */
function alphabet(start: number, end: number): () => string {
  const block = Array<number>(256);
  let text = "";
  let next = start;
  return () => {
    while (next < end) {
      for (let index = 0; index < block.length; index++) block[index] = next++;
      text += String.fromCodePoint(...block);
    }
    return text;
  };
}

/** A class of every character that `atom` matches. */
function rangesOf(atom: string, flags: string): string {
  // The quantifier is bounded, since an engine keeps a backtracking entry for each repeat.
  const runs = new RegExp(`(?:${atom}){1,4096}`, `${flags.replace(/[^isuv]/g, "")}g`);
  const ranges: [first: number, last: number][] = [];
  const search = (all: string) => {
    for (const run of all.match(runs) ?? []) {
      const first = run.codePointAt(0) ?? 0;
      const last = [...run.slice(-2)].at(-1)?.codePointAt(0) ?? 0;
      const previous = ranges.at(-1);
      if (previous?.[1] === first - 1) previous[1] = last;
      else ranges.push([first, last]);
    }
  };
  search(BELOW());
  search(ABOVE());
  // Without these flags, a character of two units would count as two.
  if (/[uv]/.test(flags) || ranges.length === 0) search(ASTRAL());
  const members = ranges.map((ends) => ends.map((end) => `\\u{${end.toString(16)}}`).join("-"));
  return `[${members.join("") || "^\\u{0}-\\u{10ffff}"}]`;
}

/** The result is for a match of the whole text. It is `undefined` if the expression uses what a token mask cannot. */
export function toRustRegex({ source, flags }: RegExp): string | undefined {
  const escapes = /[uv]/.test(flags) ? `${UNICODE_ESCAPE}|${ESCAPE}` : ESCAPE;
  const tokens: string[] = source.match(new RegExp(`${escapes}|${CLASS}|${OPERATOR}|.`, "gsu")) ?? [];
  const classes = new Map<string, string>();

  function translate(token: string, index: number): string | undefined {
    // The whole text must match anyway, so an anchor at the edge of an alternative is redundant.
    if (token === "^" || token === "$") {
      const neighbour =
        token === "^"
          ? tokens.slice(0, index).findLast((other) => other[0] !== "(")
          : tokens.slice(index + 1).find((other) => other !== ")");
      return (neighbour ?? "|") === "|" ? "" : undefined;
    }
    // Unsupported: word boundaries, back-references, and with the `v` flag nested classes and string literals
    // in classes.
    if (/^\\[1-9bBk]/.test(token) || (flags.includes("v") && /^\[.*(\[|\\q)/.test(token))) return undefined;
    if (token.startsWith("(?")) return /^\(\?(:|<[^=!])/.test(token) ? "(?:" : undefined;
    if (/^([()|*+?]|\{.+\})$/.test(token)) return token;
    if (!classes.has(token)) classes.set(token, rangesOf(token, flags));
    return classes.get(token);
  }
  const parts = tokens.map(translate);
  return parts.includes(undefined) ? undefined : parts.join("");
}
