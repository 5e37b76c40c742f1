// Renders Markdown by building DOM elements. A model's text never becomes markup, and no image is fetched.

import { lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { copyButton, create, styled } from "./page.js";

/** A named, decimal or hexadecimal character reference. Markdown requires the semicolon. */
const ENTITY = /&(?:[a-z][a-z\d]*|#\d{1,7}|#x[\da-f]{1,6});/gi;

/**
 * Decodes HTML entities with the browser's own parser. The parser sees one entity at a time, which has no quote or
 * angle bracket, and the result is used only as text. The entity goes in an attribute, where an unknown name that
 * starts like a known one, such as `&notes;`, is left as it is.
 */
function decodeEntities(text: string): string {
  return text.replace(ENTITY, (entity) => {
    const { body } = new DOMParser().parseFromString(`<body title="${entity}">`, "text/html");
    return body.title;
  });
}

/** Lets a keyboard scroll it. */
function focusable(scroller: HTMLElement): HTMLElement {
  return Object.assign(scroller, { tabIndex: 0 });
}

export function codeBlock(text: string, language = ""): HTMLElement {
  const bar = create(
    "div",
    create("small", language),
    copyButton(() => text),
  );
  const lines = styled("pre", /^json/i.test(language) ? "code json" : "code", text);
  return styled("div", "listing", bar, focusable(lines));
}

function link(destination: string, children: (Node | string)[]): Node {
  const href = decodeEntities(destination);
  if (!/^https?:\/\//i.test(href)) return create("span", ...children);
  return Object.assign(create("a", ...children), {
    href,
    title: href,
    target: "_blank",
    rel: "noopener noreferrer",
  });
}

function table({ header, rows }: Tokens.Table): Node {
  const row = (tag: "th" | "td", cells: Tokens.TableCell[]) =>
    create("tr", ...cells.map((cell) => create(tag, ...nodes(cell.tokens))));
  const body = create("tbody", ...rows.map((cells) => row("td", cells)));
  return focusable(styled("div", "table", create("table", create("thead", row("th", header)), body)));
}

function node(token: MarkedToken): Node | string {
  const inside = () => nodes("tokens" in token ? token.tokens : []);
  switch (token.type) {
    case "paragraph":
      return create("p", ...inside());
    case "heading":
      return create("h2", ...inside());
    case "blockquote":
    case "del":
    case "em":
    case "strong":
      return create(token.type, ...inside());
    case "br":
    case "hr":
      return create(token.type);
    case "code":
      return codeBlock(token.text, token.lang);
    case "codespan":
      return create("code", token.text);
    case "link":
      return link(token.href, inside());
    case "image":
      return link(token.href, [decodeEntities(token.text) || "An image"]);
    case "list":
      return Object.assign(create(token.ordered ? "ol" : "ul", ...nodes(token.items)), {
        start: token.start || 1,
      });
    case "list_item":
      return create("li", ...inside());
    case "table":
      return table(token);
    case "text":
      return token.tokens ? create("span", ...inside()) : decodeEntities(token.raw);
    case "escape":
      return token.text;
    case "space":
    case "def":
      return "";
    case "html":
      return token.block ? create("p", token.raw) : token.raw;
    default:
      return token.raw;
  }
}

function nodes(tokens: Token[] = []): (Node | string)[] {
  return tokens.map((token) => node(token as MarkedToken));
}

/**
 * Returns a function that renders a growing text in `target`. Unchanged blocks are kept, with any selection
 * in them.
 */
export function markdownView(target: HTMLElement): (text: string) => void {
  let shown: string[] = [];
  return (text) => {
    const blocks = lexer(text).filter(({ type }) => type !== "space" && type !== "def");
    const changed = blocks.findIndex(({ raw }, index) => raw !== shown[index]);
    const kept = changed < 0 ? blocks.length : changed;
    while (target.childNodes.length > kept) target.lastChild?.remove();
    target.append(...nodes(blocks.slice(kept)));
    shown = blocks.map(({ raw }) => raw);
  };
}
