// The playground's Documents view, in Chromium: reading files as people save them, retrieval, and sources.

import assert from "node:assert/strict";
import { test } from "node:test";
import { toPassages } from "../../www/build/documents/passages.js";
import { indexPassages, search } from "../../www/build/documents/search.js";
import { assertAccessible, openPlayground } from "./playground.js";

const NOTES = "# Boats\n\nThe ferry leaves at 07:40.\n\n# Food\n\nThe café serves crêpes for €4.\n";

/** Drops files on the page. `files` has each one's bytes, by name. */
function drop(page, files) {
  const lists = Object.entries(files).map(([name, bytes]) => [name, Buffer.from(bytes).toString("base64")]);
  return page.evaluate((lists) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of lists) dataTransfer.items.add(new File([Uint8Array.fromBase64(bytes)], name));
    dispatchEvent(new DragEvent("drop", { dataTransfer, cancelable: true }));
  }, lists);
}

test("dropped files are kept, and an answer shows the passages that it was given", async (t) => {
  const { page, press, go, set, ask, idle, see } = await openPlayground(t, { model: "/letters.gguf" });
  const sources = () => page.locator(".sources").last().locator("details").allTextContents();
  await set({ "Token limit": "3" }, "Documents");
  await ask("Anything?");
  await see("#notices", "There is no file to answer from");
  await go("Chat");
  await drop(page, { "notes #1.md": NOTES, "<b>.txt": "Bicycles are in the shed." });
  await see("#files", "<b>.txt");
  await assertAccessible(page);
  await ask("When do the ferries leave?");
  const boats = "notes #1.md lines 1–3# Boats\n\nThe ferry leaves at 07:40.";
  assert.deepEqual(await sources(), [boats]);
  await ask("Why?");
  assert.deepEqual(await sources(), [boats]);

  await page.reload();
  await idle();
  await see(".sources", "notes #1.md");
  await ask("Where is my bicycle?");
  assert.deepEqual(await sources(), ["<b>.txt line 1Bicycles are in the shed."]);
  await assertAccessible(page);

  await press("Remove <b>.txt");
  await page.locator("#files li", { hasText: "<b>" }).waitFor({ state: "detached" });
  await press("New chat");
  await page.reload();
  await idle();
  await ask("Where is my bicycle?");
  await see(".sources", "No passage matched");
  assert.deepEqual(await page.locator("#files li").allTextContents(), ["notes #1.md"]);
});

test("a file is read in the form that it was saved in, or refused with the cause", async (t) => {
  const { page, see } = await openPlayground(t);
  const utf16 = Buffer.from(`\ufeff${NOTES}`, "utf16le");
  const readable = {
    "bom.txt": `\ufeff${NOTES}`,
    "windows.txt": NOTES.replaceAll("\n", "\r\n"),
    "old-mac.txt": NOTES.replaceAll("\n", "\r"),
    "terminal.log": NOTES.replace("ferry", "\x1b[1;32mferry\x1b[0m"),
    "utf-16le.txt": utf16,
    "utf-16be.txt": Buffer.from(utf16).swap16(),
  };
  await drop(page, {
    ...readable,
    "ansi.txt": Buffer.from(NOTES.replace("€", "\x80"), "latin1"),
    "no-bom.txt": utf16.subarray(2),
    "report.PDF": "%PDF-1.4",
    "big.log": Buffer.alloc(5.2e6, "a"),
    "empty.txt": " \n",
  });
  await see("#refused", "empty.txt");
  assert.deepEqual(
    await page.locator("#refused .error").evaluateAll((all) => all.map(({ firstChild }) => firstChild.data)),
    [
      "ansi.txt is not UTF-8 text, from line 7. Save it as UTF-8, or choose its encoding.",
      "no-bom.txt is not UTF-8 text, from line 1. Save it as UTF-8, or choose its encoding.",
      "report.PDF is not a text file. Save or export it as plain text first.",
      "big.log has 5.2 MB, and the limit is 5.0 MB. Split it.",
      "empty.txt is empty.",
    ],
  );
  for (const [name, encoding] of Object.entries({ "ansi.txt": "windows-1252", "no-bom.txt": "utf-16le" })) {
    await page.getByLabel(`Encoding of ${name}`).selectOption(encoding);
    await see("#files", name);
  }
  const stored = await page.evaluate(async () => {
    const cache = await caches.open("minnow-playground-v1/documents");
    return Promise.all((await cache.matchAll()).map((response) => response.text()));
  });
  assert.deepEqual(stored, Array(8).fill(NOTES));
});

test("passages are short, lose no text, and name the lines that they came from", () => {
  let state = 1;
  const random = (below) => {
    state = (state * 48271) % 2147483647;
    return state % below;
  };
  const parts = [
    "word ",
    "End. ",
    "\n",
    "\n\n",
    "\n# Heading\n",
    "🐟",
    "漢字。",
    "x".repeat(700),
    "text ".repeat(90),
  ];
  const squeezed = (text) => text.replace(/\s/g, "");
  for (let round = 0; round < 300; round++) {
    const text = Array.from({ length: random(40) }, () => parts[random(parts.length)]).join("");
    const lines = text.split("\n");
    const passages = toPassages("a.md", text);
    assert.equal(squeezed(passages.map(({ text }) => text).join("")), squeezed(text));
    for (const { text, firstLine, lastLine } of passages) {
      assert.ok([...text].length <= 802 && text.isWellFormed());
      assert.ok(squeezed(lines.slice(firstLine - 1, lastLine).join("")).includes(squeezed(text)));
    }
  }
});

test("search finds a row with its header, and words in any script, case or accent", async () => {
  const rows = Array.from({ length: 200 }, (_, index) => `item${index};${index}`);
  const files = {
    "stock.csv": ["sep=;", "Stock list;", "name;count", ...rows].join("\n"),
    "fr.txt": "Le Café a le Wi-Fi.".normalize("NFD"),
    "ja.txt": "会議は火曜日に始まります。",
    "ru.txt": "Паром уходит утром.",
  };
  const index = await indexPassages(Object.entries(files).flatMap(([name, text]) => toPassages(name, text)));
  const best = (query) => search(index, query)[0];
  assert.match(best("How many of item150?").text, /^name;count\n.*\bitem150;150\b/s);
  assert.deepEqual(
    ["cafe", "wifi", "会議はいつですか", "ПАРОМ", "What is it?"].map((query) => best(query)?.file),
    ["fr.txt", "fr.txt", "ja.txt", "ru.txt", undefined],
  );
});
