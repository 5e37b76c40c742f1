// The playground in Chromium: chat, Markdown, the model picker, offline use, the benchmark and accessibility.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import axe from "axe-core";
import { modelPath } from "../support.js";
import { modelUrl, openPage } from "./support.js";

const path = `/?model=${modelUrl("Q8_0")}`;

async function openPlayground(t, options) {
  const opened = await openPage(t, options);
  const { page } = opened;
  page.setDefaultTimeout(120_000);
  const press = (name) => page.getByRole("button", { name }).click();
  const go = (name) => page.getByRole("link", { name, exact: true }).click();
  const send = async (text) => {
    await page.getByLabel("Message").fill(text);
    await page.keyboard.press("Enter");
  };
  return { ...opened, press, go, send, idle: () => page.locator("#send:enabled").waitFor() };
}

/** Runs axe in light and dark mode, at a wide and a narrow viewport. */
async function assertAccessible(page) {
  await page.evaluate(axe.source);
  for (const [colorScheme, width] of [
    ["dark", 340],
    ["light", 1100],
  ]) {
    await Promise.all([page.emulateMedia({ colorScheme }), page.setViewportSize({ width, height: 700 })]);
    const found = await page.evaluate(async () => [
      ...(await axe.run()).violations.map(({ id, nodes }) => `${id}: ${nodes[0].html}`),
      ...[...document.querySelectorAll("html, section")]
        .filter((part) => part.scrollWidth > part.clientWidth)
        .map(({ id }) => `${id} is too wide`),
    ]);
    assert.deepEqual(found, []);
  }
}

test("the chat answers in text, JSON and with tools, shows its speed, and stops", async (t) => {
  const { page, press, go, send, idle } = await openPlayground(t, { path });
  await go("Settings");
  await page.getByLabel("Temperature").fill("0");
  await page.getByLabel("Token limit").fill("60");
  await page.getByLabel("Schema").fill('{ "enum": [{ "city": "Paris" }] }');
  await assertAccessible(page);
  await go("Chat");
  await idle();
  await assertAccessible(page);

  await send("Write a very long story about a fish. <b>Go on.</b>");
  await page.getByText(/First token .* tokens\/s/).waitFor();
  await page.keyboard.press("Escape");
  await idle();
  assert.notEqual(await page.locator(".assistant").textContent(), "");
  await press("New chat");

  await page.getByLabel("Kind of answer").selectOption("json");
  await send("What is the capital of France? <b>Be brief.</b>");
  await idle();
  assert.equal(await page.locator(".listing pre").textContent(), '{\n  "city": "Paris"\n}');
  assert.equal(await page.locator("#messages b, .error").count(), 0);
  await assertAccessible(page);
});

test("reasoning is folded, tools run, and nothing that a model writes becomes HTML", async (t) => {
  const { page, requests, send, idle } = await openPlayground(t, { path: "/" });
  const text = [
    "# Title\n\n**bold** `<i>` a &lt; b <img src=/leak onerror=alert(1)>",
    "<script>alert(1)</script>",
    "[bad](javascript:alert(1)) [good](https://example.org/) ![picture](/leak)",
    "- one\n- two",
    "| a |\n| - |\n| <b>b</b> |",
    '```"><b>\n</pre><b>\n```',
  ].join("\n\n");
  await page.evaluate(async (text) => {
    const usage = { promptTokens: 1, cachedTokens: 0 };
    const stream = (messages, { onReasoning }) => {
      const result = messages.find(({ role }) => role === "tool");
      const toolCalls = result
        ? undefined
        : [{ id: "1", name: "calculate", arguments: { a: 6, operation: "multiply", b: 7 } }];
      if (result) onReasoning(`<b>${result.content}</b>`);
      return Object.assign(result ? [...text] : [], {
        reply: { text: "", toolCalls, usage, timings: { firstTokenMs: 1, decodeTokensPerSecond: 1 } },
      });
    };
    new (await import("/build/chat.js")).Chat().use({ stream });
  }, text);
  await page.getByLabel("Kind of answer").selectOption("tools");
  await send("Go");
  await idle();
  const found = await page.evaluate(() => ({
    tags: [...new Set([...document.querySelectorAll("#messages *")].map(({ localName }) => localName))]
      .sort()
      .join(" "),
    links: [...document.querySelectorAll("#messages a")].map(({ href }) => href),
    reasoning: document.querySelector("details:not([open])").textContent,
    paragraph: document.querySelector(".assistant p").textContent,
  }));
  assert.deepEqual(found, {
    tags: "a button code details div h2 li p pre span strong summary table tbody td th thead tr ul",
    links: ["https://example.org/"],
    reasoning: "Reasoning<b>42</b>",
    paragraph: "bold <i> a < b <img src=/leak onerror=alert(1)>",
  });
  assert.ok(!requests.includes("GET /leak"));
  await assertAccessible(page);
});

test("Markdown's HTML entities are all decoded, once, and only ever into text", async (t) => {
  const { page, requests } = await openPlayground(t, { path: "/" });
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

test("on a plain static host it checks a model, stores it, becomes cross-origin isolated, and then works offline", async (t) => {
  let isDown = false;
  const intercept = (_, response) => isDown && Boolean(response.destroy());
  const { page, press, go, send, idle } = await openPlayground(t, { isolated: false, intercept });
  await page.goto(new URL("/", page.url()).href);
  await page.waitForFunction(() => crossOriginIsolated);
  await go("Choose a model");
  const check = async (source) => {
    await page.getByLabel("Model: a URL").fill(source);
    await page.keyboard.press("Enter");
  };
  await check("/<b>missing.gguf");
  await page.locator("#verdict .error", { hasText: "404" }).waitFor();
  assert.equal(await page.locator("#verdict strong").textContent(), "<b>missing cannot be used");
  await page.locator("#file").setInputFiles(modelPath("Q4_0"));
  await page.getByText("nothing to download").waitFor();
  await check(modelUrl("Q8_0"));
  await page.getByText("145 MB to download").waitFor();
  await assertAccessible(page);
  await press("Download and chat");
  await idle();

  isDown = true;
  await page.reload();
  await idle();
  await send("What is the capital of France?");
  await page.locator(".assistant", { hasText: /\w+ \w+/ }).waitFor();
  assert.equal(await page.evaluate(() => crossOriginIsolated), true);
  await go("Models");
  await press("Remove SmolLM2-135M-Instruct-Q8_0");
  await page.getByText("Nothing yet").waitFor();
});

test("the benchmark view plots and exports its figures", async (t) => {
  const { page, press } = await openPlayground(t, { path: `${path}#benchmark` });
  page.setDefaultTimeout(300_000);
  for (const length of ["2,048", "8,192"]) await page.getByLabel(length).uncheck();
  await press("Run");
  const download = page.waitForEvent("download");
  await press("Export JSON");
  const report = JSON.parse(readFileSync(await (await download).path(), "utf8"));
  assert.deepEqual(
    report.results.map((result) => result.promptTokens),
    [512],
  );
  assert.ok(
    report.warmStartMs > 0 && report.peakMemoryBytes > 140e6 && report.results[0].betweenTokensMs.p95 > 0,
  );
  assert.equal(await page.locator("meter").count(), 2);
  await assertAccessible(page);
});
