// The playground's conversations, its Markdown and its settings, in Chromium.

import assert from "node:assert/strict";
import { test } from "node:test";
import { assertAccessible, letters, openPlayground, userOf } from "./playground.js";
import { modelUrl } from "./support.js";

const model = "/letters.gguf";

/** The texts of the most recent conversation, as the package has saved them. */
const saved = (page) =>
  page.evaluate(async () => {
    const { sessions } = await import("/dist/index.js");
    const [{ name }] = await sessions.list();
    return (await sessions.read(name)).map(({ content }) => content);
  });

test("conversations are edited, regenerated, continued, listed and kept, in every tab", async (t) => {
  const { page, origin, press, go, set, ask, idle, shown, see } = await openPlayground(t, { model });
  await assertAccessible(page);
  await set({ "Token limit": "3", "System prompt": "Be brief." });
  await ask("First");
  await ask("Second <b>one</b>");
  assert.deepEqual(await shown(), ["First", "abc", "Second <b>one</b>", "abc"]);

  await page.reload();
  await idle();
  await press("Continue").then(idle);
  assert.deepEqual(await saved(page), ["Be brief.", "First", "abc", "Second <b>one</b>", "abcdef"]);

  await set({ "Token limit": "2" });
  await press("Regenerate").then(idle);
  assert.deepEqual(await saved(page), ["Be brief.", "First", "abc", "Second <b>one</b>", "ab"]);

  await set({ "System prompt": "" });
  await page.getByRole("button", { name: "Edit" }).first().click();
  await assertAccessible(page);
  await page.getByLabel("Your question").fill("Edited");
  await press("Save and ask").then(idle);
  assert.deepEqual([await shown(), await saved(page)], Array(2).fill(["Edited", "ab"]));

  const tab = await page.context().newPage();
  t.after(() => tab.close());
  const other = userOf(tab);
  await tab.goto(origin);
  await other.go("First");
  await other.see(".user", "Edited");
  await ask("Third");
  await other.see(".user", "Third");
  await other.idle();
  await other.ask("From the other tab");
  await see(".user", "From the other tab");

  await press("New chat");
  await ask("Another");
  await page.getByRole("link", { name: "First" }).hover();
  await press("Rename First");
  await page.keyboard.type("A/new name");
  await page.keyboard.press("Enter");
  await other.see("#conversations a", "A/new name");
  await other.ask("After the rename");
  await go("A/new name");
  await see(".user", "After the rename");
  assert.equal((await shown()).length, 8);

  await page.setViewportSize({ width: 390, height: 700 });
  await press("Conversations");
  await page.getByRole("link", { name: "A/new name" }).hover();
  await press("Delete A/new name");
  await press("Delete");
  await other.see("#welcome", "A language model");
  assert.deepEqual(await tab.locator("#conversations a").allTextContents(), ["Another"]);
});

test("a reply that is stopped is in the history as it was shown, and can be continued", async (t) => {
  const { page, press, set, send, idle, shown, see } = await openPlayground(t, { model });
  // A reply takes minutes to fill this.
  await set({ Context: "131072" });
  await see("#status", "131,072");
  await send("Go on");
  await see("#speed", /First token .* tokens\/s/);
  await page.keyboard.press("Escape");
  await idle();
  const [, answer] = await shown();
  assert.deepEqual([answer.length > 0, await saved(page)], [true, ["Go on", answer]]);

  await set({ "Token limit": "5" });
  await press("Continue").then(idle);
  assert.deepEqual(await saved(page), ["Go on", letters(answer.length + 5)]);

  await set({ "Token limit": "" });
  await send("Cut off by a reload");
  await page.reload();
  await idle();
  assert.equal(await page.inputValue("#prompt"), "Cut off by a reload");
});

test("errors name the page's controls and lose nothing, and a setting is kept as it is typed", async (t) => {
  const { page, go, press, set, ask, idle, shown, see } = await openPlayground(t, { model });
  const notice = () => page.locator("#notices").textContent();
  await set({ "Token limit": "3", Context: "100" });
  await see("#status", "context of 100");
  await ask("Kept");
  const long = "word ".repeat(50).trim();
  await ask(long);
  assert.match(await notice(), /context of 100\. Shorten the message, or raise “Context” in Settings\.$/);
  assert.equal(await page.inputValue("#prompt"), long);

  await set({ "Token limit": "0" });
  await press("Edit");
  await page.getByLabel("Your question").fill("Refused");
  await press("Save and ask").then(idle);
  assert.match(await notice(), /^“Token limit” in Settings must be/);
  assert.equal(await page.getByLabel("Your question").inputValue(), "Refused");
  await press("Cancel");
  assert.deepEqual([await shown(), await saved(page)], Array(2).fill(["Kept", "abc"]));

  await page.getByLabel("Kind of answer").selectOption("json");
  for (const schema of ["{", '{ "type": "fish" }']) {
    await set({ "Token limit": "3", Schema: schema });
    await ask("JSON");
    assert.match(await notice(), /“Schema for JSON answers” in Settings/);
  }
  await set({ Context: "999999" });
  await see("#status", "“Context” in Settings is 999999, but the model allows at most 131072.");
  await go("Settings");
  await page.getByLabel("Back end").selectOption("webgpu");
  await see("#status", "Set “Back end” to Automatic in Settings.");
  await assertAccessible(page);

  await page.getByLabel("System prompt").pressSequentially("Half a sen");
  await page.reload();
  assert.equal(await page.getByLabel("System prompt").inputValue(), "Half a sen");
});

test("a model with no chat template continues the text, and a browser with no storage still chats", async (t) => {
  const setUp = () => {
    navigator.storage.getDirectory = () => Promise.reject(new DOMException("No", "SecurityError"));
  };
  const { set, ask, shown, see } = await openPlayground(t, { model: "/base.gguf", setUp });
  await set({ "Token limit": "3" });
  await ask("abc");
  await ask("abcd");
  assert.deepEqual(await shown(), ["abc", "def", "abcd", "efg"]);
  await see(".note", "This model cannot chat");
  await see("#notices", "cannot store this conversation");
});

test("a real model calls a tool in the Tools example, answers in JSON, and answers from a file", async (t) => {
  const { page, press, go, set, ask, idle, shown, see } = await openPlayground(t, {
    model: modelUrl("Q8_0"),
  });
  await set({ Temperature: "0", "Token limit": "60", Schema: '{ "enum": [{ "city": "Paris" }] }' });
  await press("Tools What is 1234 times 5678?").then(idle);
  assert.match(await page.locator(".call").first().textContent(), /^calculate\(\{.*1234.*\}\) → [\d.-]+$/);
  assert.match((await shown()).at(-1), /^The answer is[^<]+/);

  await press("New chat");
  await page.getByLabel("Kind of answer").selectOption("json");
  await ask("What is the capital of France?");
  assert.equal(await page.locator(".listing pre").textContent(), '{\n  "city": "Paris"\n}');

  await go("Documents");
  const buffer = Buffer.from("The name of our cat is Pickle.");
  await page.locator("#document-picker").setInputFiles({ name: "cat.txt", mimeType: "text/plain", buffer });
  await see("#files", "cat.txt");
  await ask("What is the name of our cat?");
  assert.match((await shown())[1], /Pickle/);
});

test("nothing that a model writes becomes HTML, and tables and JSON are readable on a phone", async (t) => {
  const { page, requests, go, see } = await openPlayground(t);
  const text = [
    "# Title\n\n**bold** `<i>` a &lt; b <img src=/leak onerror=alert(1)>",
    "<script>alert(1)</script>",
    "[bad](javascript:alert(1)) [good](https://example.org/) ![picture](/leak)",
    `- one\n- ${"unbroken".repeat(20)}`,
    "| Country | Population | Headquarters | Established |\n|-|-|-|-|\n| Switzerland | 1,234,567,890 | <b>b</b> | 1848 |",
    '```"><b>\n</pre><b>\n```',
  ].join("\n\n");
  const toolCalls = [{ id: "1", name: "calculate", arguments: { a: 6, operation: "multiply", b: 7 } }];
  const messages = [
    { role: "user", content: "Go" },
    { role: "assistant", content: "", toolCalls },
    { role: "tool", content: "<b>42</b>", toolCallId: "1" },
    { role: "assistant", content: text, reasoning: "<b>So</b>" },
    { role: "user", content: "As JSON", metadata: { mode: "json" } },
    { role: "assistant", content: JSON.stringify({ summary: "A long sentence. ".repeat(12) }) },
  ];
  await page.evaluate(
    async ([model, messages]) => {
      await (await load(model))
        .session({ persist: "minnow-playground-v1/chat/1/Written" })
        .setMessages(messages);
    },
    [model, messages],
  );
  // The page itself has loaded no model.
  await go("Written");
  await see(".call", 'calculate({ "a": 6, "operation": "multiply", "b": 7 }) → <b>42</b>');
  await page.setViewportSize({ width: 390, height: 700 });
  const found = await page.evaluate(() => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    const lineCount = (cell) => {
      const range = new Range();
      range.selectNodeContents(cell);
      return new Set([...range.getClientRects()].map(({ top }) => top)).size;
    };
    const [json] = all("pre.json");
    return {
      tags: [...new Set(all(".assistant *").map(({ localName }) => localName))].sort().join(" "),
      bold: all("#messages b").length,
      links: all("#messages a").map(({ href }) => href),
      reasoning: all("details:not([open], [hidden])").map(({ textContent }) => textContent),
      paragraph: all(".assistant p")[0].textContent,
      linesInCells: [...new Set(all("#messages :is(th, td)").map(lineCount))],
      hiddenJson: json.scrollWidth - json.clientWidth,
    };
  });
  assert.deepEqual(found, {
    tags: "a button code div h2 li p pre small span strong svg table tbody td th thead tr ul use",
    bold: 0,
    links: ["https://example.org/"],
    reasoning: ["Reasoning<b>So</b>"],
    paragraph: "bold <i> a < b <img src=/leak onerror=alert(1)>",
    linesInCells: [1],
    hiddenJson: 0,
  });
  assert.ok(!requests.includes("GET /leak"));
  await assertAccessible(page);
});

test("Markdown's HTML entities are all decoded, once, and only ever into text", async (t) => {
  const { page, requests } = await openPlayground(t);
  const render = (markdown) =>
    page.evaluate(async (markdown) => {
      const target = document.createElement("div");
      (await import("/build/markdown.js")).markdownView(target)(markdown);
      return {
        text: target.textContent,
        tags: [...target.querySelectorAll("p *")].map(({ localName }) => localName),
        links: [...target.querySelectorAll("a")].map(({ href }) => href),
      };
    }, markdown);
  for (const [markdown, text] of [
    ["&copy; &mdash; &Eacute; &frac12; &NotEqualTilde; &quot;", '© — É ½ \u2242\u0338 "'],
    ["&#39; &#x1F41F; &#X41; a&#32;b&nbsp;c &#0;", "' 🐟 A a b\u00a0c \ufffd"],
    ["&amp;lt; &#38;#60;", "&lt; &#60;"],
    ["AT&T &copy &notes; &unknown; &#; \\&copy;", "AT&T &copy &notes; &unknown; &#; &copy;"],
    ["&lt;img src=/leak&gt; &#60;b&#62;", "<img src=/leak> <b>"],
  ])
    assert.deepEqual(await render(markdown), { text, tags: [], links: [] });
  assert.equal((await render("`&copy;`")).text, "&copy;");
  const { links } = await render("[a](https://example.org/?b&amp;c) [d](&#106;avascript:void)");
  assert.deepEqual(links, ["https://example.org/?b&c"]);
  assert.ok(!requests.includes("GET /leak"));
});
