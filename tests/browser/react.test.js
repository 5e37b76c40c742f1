// The hooks of minnow-llm/react, under StrictMode in React's development build, on a tiny model.
// tests/package/react-example.js has the example app, and hot reload.

import assert from "node:assert/strict";
import { test } from "node:test";
import { build } from "esbuild";
import * as hooks from "minnow-llm/react";
import { createElement, StrictMode } from "react";
import { renderToString } from "react-dom/server";
import { root } from "../../scripts/lib/shell.js";
import { tinyGguf } from "../gguf.js";
import { TEXT_MODEL, tinyProjector } from "../vision-pair.js";
import { openPage } from "./support.js";

/** A turn waits for a model for as long as it takes, so a failed load would otherwise hang the test. */
const BOUNDED = { timeout: 120_000 };

const bundle = await build({
  stdin: {
    contents: `export * as React from "react"; export * as ReactDom from "react-dom/client"; export * as hooks from "./dist/react.js";`,
    resolveDir: root,
  },
  bundle: true,
  write: false,
  format: "esm",
  define: { "process.env.NODE_ENV": '"development"' },
});

/** Runs on the server and in the page. Its options are new objects at each render, as in an app. */
function Probe({ hooks, source, projector, chat: options, onRender }) {
  const loading = hooks.useModel(source, { threads: 1, adapters: {}, assetsUrl: "/dist/", projector });
  const again = hooks.useModel(source, { assetsUrl: "/dist/", adapters: {}, threads: 1, projector });
  const letters = Object.fromEntries(Array.from({ length: 26 }, (_, letter) => [100 + letter, 50]));
  const chat = hooks.useChat(again.model, { temperature: 0, maxTokens: 4, logitBias: letters, ...options });
  const saved = hooks.useSessions();
  onRender?.({ loading, chat, saved });
  return `${loading.status} ${chat.status} ${saved.status}: ${chat.messages.map(({ content }) => content)}`;
}

/** Runs in the page. `now` has what the hooks last returned, and `renders` all that they have. */
async function addReactHelpers([html, props]) {
  const { React, ReactDom, hooks } = await import("/dist/react/bundle.js");
  globalThis.workers = { started: 0, ended: 0 };
  const { postMessage, terminate } = Worker.prototype;
  const seen = new WeakSet();
  Worker.prototype.postMessage = function (message) {
    if (!seen.has(this)) workers.started++;
    seen.add(this);
    postMessage.call(this, message);
  };
  Worker.prototype.terminate = function () {
    workers.ended++;
    terminate.call(this);
  };
  let withhold;
  globalThis.Worker = class extends Worker {
    constructor(...parameters) {
      super(...parameters);
      this.addEventListener("message", (event) => withhold?.(this, event));
    }
  };
  /**
   * The tiny model can finish any reply before a test reacts, so this lets only the next reply's first text
   * through. It resolves when the model has finished, to a function that queues the rest all at once.
   */
  globalThis.holdNextReply = () =>
    new Promise((resolve) => {
      let id;
      const held = [];
      withhold = (worker, event) => {
        const { data } = event;
        if (id === undefined || data.id !== id) {
          if (data.type === "text") id ??= data.id;
          return;
        }
        event.stopImmediatePropagation();
        held.push(() => worker.dispatchEvent(new MessageEvent("message", { data })));
        if (data.type !== "result") return;
        resolve(() => {
          withhold = undefined;
          for (const deliver of held) setTimeout(deliver);
        });
      };
    });
  globalThis.renders = [];
  const onRender = (now) => renders.push(Object.assign(globalThis, { now }).now);
  const tree = (props) =>
    React.createElement(
      React.StrictMode,
      null,
      props && React.createElement(Probe, { ...props, hooks, onRender }),
    );
  const container = document.body.appendChild(document.createElement("div"));
  container.innerHTML = html;
  const root = ReactDom.hydrateRoot(container, tree(props));
  globalThis.until = async (condition) => {
    while (!globalThis.now || !condition()) await new Promise((resolve) => setTimeout(resolve, 2));
  };
  globalThis.render = (props) => {
    const count = renders.length;
    root.render(tree(props));
    return props && until(() => renders.length > count);
  };
  globalThis.texts = () => now.chat.messages.map(({ content }) => content);
  await until(() => true);
}

/** Renders `props` on the server, and hydrates that in a page. React's warnings fail the test. */
async function hydrate(t, props) {
  const html = renderToString(createElement(StrictMode, null, createElement(Probe, { ...props, hooks })));
  const site = { isDown: false };
  const { page, open } = await openPage(t, {
    intercept({ url }, response) {
      if (url === "/dist/react/bundle.js")
        return !!response.setHeader("Content-Type", "text/javascript").end(bundle.outputFiles[0].text);
      if (url === "/vision.gguf") return !!response.end(TEXT_MODEL);
      if (url === "/mmproj.gguf") return !!response.end(tinyProjector());
      return url.startsWith("/tiny") && !site.isDown && !!response.end(tinyGguf());
    },
  });
  const warnings = [];
  page.on(
    "console",
    (line) => line.type() === "error" && !/404/.test(line.text()) && warnings.push(line.text()),
  );
  t.after(() => assert.deepEqual(warnings, []));
  const start = async (tab) => {
    await tab.addScriptTag({ content: `${Probe}` });
    await tab.evaluate(addReactHelpers, [html, props]);
    return tab;
  };
  await start(page);
  return { page, html, site, openTab: async () => start(await open(await page.context().newPage())) };
}

test(
  "a server's markup hydrates, and one model loads, is shared, and is freed after the last unmount",
  BOUNDED,
  async (t) => {
    const messages = [{ role: "assistant", content: "Welcome" }];
    const { page, html, site } = await hydrate(t, { source: "/tiny.gguf", chat: { messages } });
    assert.equal(html, "loading ready loading: Welcome");
    const found = await page.evaluate(async () => {
      // It is sent before the model has loaded.
      const { text } = await now.chat.send("early");
      await until(() => now.chat.status === "ready");
      const { model } = now.loading;
      const conversation = texts();
      await render({ source: "/tiny.gguf?other", chat: {} });
      await until(() => now.loading.status === "ready" && workers.ended > 0);
      const carried = await now.chat.send("later");
      const kept = texts();
      render(null);
      await until(() => workers.ended === 2);
      return {
        conversation: conversation.join() === `Welcome,early,${text}`,
        carried: [kept.slice(0, 3).join() === conversation.join(), carried.usage.promptTokens > 60],
        hasProgress: renders.some(({ loading }) => loading.progress?.loaded > 0),
        started: workers.started,
        old: await model.generate("Hi").catch(({ code }) => code),
      };
    });
    assert.deepEqual(found, {
      conversation: true,
      carried: [true, true],
      hasProgress: true,
      started: 2,
      old: "disposed",
    });

    site.isDown = true;
    const code = await page.evaluate(async () => {
      await render({ source: "/tiny.gguf?third" });
      await until(() => now.loading.status === "error");
      return now.loading.error.code;
    });
    assert.equal(code, "http");
    site.isDown = false;
    await page.evaluate(() => now.loading.reload() ?? until(() => now.loading.status === "ready"));
  },
);

test(
  "a chat sends, stops, continues, edits and retries, and another tab follows it with no model",
  BOUNDED,
  async (t) => {
    const { page, openTab } = await hydrate(t, { source: null, chat: { persist: "chat" } });
    const other = await openTab();
    t.after(() => other.close());
    const act = (action) =>
      page.evaluate(async (action) => {
        await new Function(`return ${action}`)()(now.chat);
        await until(() => !["submitted", "streaming"].includes(now.chat.status));
        const { status, error, unsent } = now.chat;
        return { texts: texts(), status, code: error?.code, unsent };
      }, `${action}`);

    const unsent = await act((chat) => Promise.all([chat.send("no model"), chat.stop()]));
    assert.deepEqual([unsent.texts, unsent.status, unsent.unsent], [[], "ready", "no model"]);

    const sent = await act(async (chat) => {
      const prepareTurn = ({ question }) => ({ context: "notes", reply: { metadata: question } });
      await render({ source: "/tiny.gguf", chat: { persist: "chat", system: "Be brief.", prepareTurn } });
      renders.length = 0;
      await Promise.all([chat.send({ role: "user", content: "one", id: "q1" }), chat.send("two")]);
    });
    const [, first, , second] = sent.texts;
    assert.deepEqual([sent.texts, first.length], [["one", first, "two", second], 4]);
    const shown = await page.evaluate(() => renders.map(({ chat }) => [chat.status, chat.messages.length]));
    const counts = shown.map(([, count]) => count);
    // No message ever shows twice, or goes away.
    assert.deepEqual([counts, Math.max(...counts)], [counts.toSorted(), 4]);
    assert.ok(shown.some(([status]) => status === "streaming"));

    const stopped = await act(async (chat) => {
      holdNextReply();
      const turn = chat.send("three");
      await until(() => now.chat.status === "streaming");
      chat.stop();
      await turn;
    });
    const partial = stopped.texts[5];
    assert.ok(partial.length === 1 && stopped.status === "ready");
    const continued = (await act((chat) => chat.continueReply())).texts;
    assert.deepEqual([continued.length, continued[5].slice(0, -4)], [6, partial]);

    assert.deepEqual((await act((chat) => chat.regenerate(3))).texts, sent.texts);
    const failed = await act((chat) => chat.edit("q1", "a".repeat(5000)));
    assert.deepEqual([failed.texts, failed.status, failed.code], [sent.texts, "error", "context-overflow"]);
    const refused = await act(async (chat) => {
      await render({ source: "/tiny.gguf", chat: { persist: "chat", topP: 2 } });
      await chat.edit("q1", "edited");
    });
    assert.deepEqual([refused.code, refused.unsent.content], ["invalid-argument", "edited"]);
    const retried = await act(async (chat) => {
      await render({ source: "/tiny.gguf", chat: { persist: "chat" } });
      await chat.retry();
    });
    assert.deepEqual([retried.texts.length, retried.texts[0], retried.status], [2, "edited", "ready"]);
    await act((chat) => chat.setMessages(([question]) => [question, { role: "assistant", content: "mine" }]));

    await other.evaluate(() => until(() => texts()[1] === "mine" && now.saved.list[0]?.messageCount === 3));
    assert.deepEqual(await other.evaluate(() => [now.chat.messages[0], workers.started]), [
      { role: "user", content: "edited", id: "q1" },
      0,
    ]);

    // Leaving a chat stops its reply, and saves it.
    const left = await act(async (chat) => {
      holdNextReply();
      const turn = chat.send("leaving");
      await until(() => now.chat.status === "streaming");
      await render({ source: "/tiny.gguf", chat: { persist: "next" } });
      await turn;
    });
    assert.deepEqual(left.texts, []);
    await other.evaluate(() => until(() => texts()[2] === "leaving"));
    assert.equal(await other.evaluate(() => texts()[3].length), 1);
  },
);

test("text that queued up while the page was busy is shown in one render", BOUNDED, async (t) => {
  const { page } = await hydrate(t, { source: "/tiny.gguf", chat: { maxTokens: 200 } });
  const lengths = await page.evaluate(async () => {
    const finished = holdNextReply();
    const turn = now.chat.send("Hi");
    (await finished)();
    await turn;
    await until(() => now.chat.status === "ready");
    return renders.flatMap(({ chat }) => chat.messages[1]?.content.length ?? []);
  });
  assert.deepEqual([...new Set(lengths)], [1, 200]);
});

test("a chat takes a picture, which an edit of the text keeps", BOUNDED, async (t) => {
  const { page } = await hydrate(t, { source: "/vision.gguf", projector: "/mmproj.gguf" });
  const found = await page.evaluate(async () => {
    const content = [
      { type: "image", image: new ImageData(4, 4) },
      { type: "text", text: "Hi" },
    ];
    const questions = [];
    await render({
      source: "/vision.gguf",
      projector: "/mmproj.gguf",
      chat: { prepareTurn: ({ question }) => void questions.push(question) },
    });
    await now.chat.send({ role: "user", content });
    await now.chat.edit(0, "Hello");
    await until(() => (questions.length === 2 && now.chat.status === "ready") || now.chat.error);
    const [{ image }, { text }] = texts()[0];
    return [now.chat.error?.message, questions, texts().length, image.type, text];
  });
  assert.deepEqual(found, [undefined, ["Hi", "Hello"], 2, "image/png", "Hello"]);
});
