// Opens tabs that share a tiny model, and makes the owner's worker fall silent in the middle of a reply.

import assert from "node:assert/strict";
import { TEMPLATE, tinyGguf } from "../gguf.js";
import { eventually } from "../programs.js";
import { useLocalHub } from "./hub.js";
import { openPage } from "./support.js";

/** With `thinking`, its reply starts inside a reasoning block. */
export const MODEL = tinyGguf({
  metadata: {
    "tokenizer.chat_template": `${TEMPLATE}{% if enable_thinking %}<think>\n{% endif %}{# </think> #}`,
  },
});

/**
 * Runs in each worker. The model is too quick to be caught in the act, so after `cutAfter(counts)` the nth
 * reply posts `counts[n]` messages and no more, as if the tab had died just then. It reports a crash for a prompt with "CRASH", or a message of the type `crashOn`.
 */
function addControls(firstCounts) {
  const post = self.postMessage.bind(self);
  const left = new Map();
  let counts = [];
  let onCut;
  globalThis.calls = [];
  globalThis.cutAfter = (given) => {
    counts = [...given];
    globalThis.checkpointedTokens = 0;
    globalThis.cut = new Promise((resolve) => {
      onCut = resolve;
    });
  };
  cutAfter(firstCounts);
  addEventListener("message", ({ data }) => {
    calls.push(data.type);
    if (data.type === "generate" && counts.length > 0) left.set(data.id, counts.shift());
    if (data.argument?.input?.includes("CRASH") || data.type === globalThis.crashOn)
      post({ type: "crashed", message: "a test", isOutOfMemory: false });
  });
  self.postMessage = (message, transfer) => {
    if (!left.has(message.id) || message.type === "progress") return post(message, transfer);
    if (left.get(message.id) === 0) return;
    post(message);
    if (message.type === "checkpoint") checkpointedTokens += message.tokens.length;
    left.set(message.id, left.get(message.id) - 1);
    if (counts.length === 0 && [...left.values()].every((count) => count === 0)) onCut();
  };
}

/** Runs in each tab. */
function addTabHelpers() {
  globalThis.join = async (options, source = "/tiny.gguf") => {
    globalThis.model = await load(source, { shared: true, threads: 1, contextLength: 1024, ...options });
    return model.info;
  };
  /** Only letters, so that each token gives an event. */
  const logitBias = Object.fromEntries(Array.from({ length: 26 }, (_, letter) => [100 + letter, 50]));
  globalThis.LETTERS = { logitBias, temperature: 2, topP: 1, maxTokens: 80 };
  /** Records all that a request streams, and its reply. */
  globalThis.record = async (target, options, input = "Hi") => {
    const seen = { text: "", reasoning: "", calls: [] };
    const stream = target.stream(input, {
      ...options,
      onReasoning(text) {
        seen.reasoning += text;
      },
      onToolCall({ index, id, arguments: part }) {
        seen.calls[index] ??= { ids: [], json: "" };
        seen.calls[index].ids = [...new Set([...seen.calls[index].ids, id])];
        seen.calls[index].json += part;
      },
    });
    for await (const piece of stream) {
      seen.text += piece;
      globalThis.shown = seen.text;
    }
    return { seen, reply: await stream.reply };
  };
}

/**
 * Returns `newTab`, which opens a tab of one origin, and `cutNextWorker`, which is `cutAfter` for workers that
 * have yet to start. `routes` answer requests, by their paths.
 */
export async function openOrigin(t, routes = {}) {
  const all = { "/tiny.gguf": (response) => response.end(MODEL), ...routes };
  const intercept = (request, response) => !!all[request.url]?.(response, request);
  let firstCounts = [];
  const inWorker = { toString: () => `(${useLocalHub})(); (${addControls})([${firstCounts}])` };
  const { page, open, requests } = await openPage(t, { intercept, inWorker });
  const errors = [];
  const tabs = [];
  t.after(async () => {
    await Promise.all(tabs.map((tab) => tab.close()));
    assert.deepEqual(errors, []);
  });
  async function prepare(tab) {
    await (await open(tab)).evaluate(addTabHelpers);
    return tab;
  }
  async function newTab() {
    const tab = tabs.length === 0 ? page : await page.context().newPage();
    tabs.push(tab.on("pageerror", (error) => errors.push(error)));
    return prepare(tab);
  }
  const cutNextWorker = (counts) => {
    firstCounts = counts;
  };
  return { newTab, prepare, cutNextWorker, requests };
}

/** Waits until these tabs have these numbers of workers. */
export function untilWorkers(tabs, counts) {
  const found = () => tabs.map((tab) => tab.workers().length).join();
  return eventually(
    () => found() === counts.join(),
    () => `the tabs have ${found()} workers, and not ${counts}`,
  );
}

export async function workerOf(owner) {
  await untilWorkers([owner], [1]);
  const [worker] = owner.workers();
  await eventually(
    () => worker.evaluate(() => "cut" in globalThis),
    () => "the worker did not start",
  );
  return worker;
}

/** Waits until the owner's worker has cut its replies short. */
export async function cutOf(owner) {
  await (await workerOf(owner)).evaluate(() => cut);
}

/** Runs `start` in the client, and waits until the owner's worker has cut its replies short. */
export async function cutShort(owner, client, counts, start, argument) {
  await (await workerOf(owner)).evaluate((counts) => cutAfter(counts), counts);
  await client.evaluate(start, argument);
  await cutOf(owner);
}
