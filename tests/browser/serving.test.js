// Speculative decoding, LoRA adapters and long runs in Chromium.

import assert from "node:assert/strict";
import { test } from "node:test";
import { needsData } from "../support.js";
import { assertAdapts, serveTiny } from "./architectures.js";
import { modelUrl, openPage } from "./support.js";

test("speculative decoding, by draft model or lookup, gives a bit-identical reply", async (t) => {
  const { page } = await openPage(t);
  const [plain, ...guessed] = await page.evaluate(
    async ([url, small]) => {
      const replies = [];
      for (const draft of [false, undefined, small]) {
        const model = await load(url, { draft });
        const prompt = "One fish, two fish, red fish, blue fish. ".repeat(3);
        replies.push(
          await model.generate({ prompt }, { temperature: 0.5, seed: 1, maxTokens: 30, logprobs: 1 }),
        );
        await model.dispose();
      }
      return replies;
    },
    [modelUrl("F16"), modelUrl("Q4_0")],
  );
  for (const { logprobs, speculation } of guessed) {
    assert.deepEqual(logprobs, plain.logprobs);
    assert.ok(speculation.acceptedTokens > 0);
  }
});

test("a draft model with another vocabulary is refused, and both files stay stored", needsData, async (t) => {
  const { page } = await openPage(t);
  const [refusal, stored] = await page.evaluate(
    async (url) => [
      await failure(load(url, { draft: "/data/stories260K.gguf" })),
      (await storedModels()).length,
    ],
    modelUrl("Q4_0"),
  );
  assert.match(refusal, /^invalid-argument: the draft has another vocabulary/);
  assert.equal(stored, 2);
});

test("a LoRA adapter gives peft's log-probabilities, and a wrong one is refused", async (t) => {
  const { page } = await openPage(t, { intercept: serveTiny });
  await assertAdapts(page, {});
  const refusals = await page.evaluate(() =>
    Promise.all(
      [{ a: "/tiny/qwen35" }, { a: "/empty" }, ["/tiny/adapter"]].map((adapters) =>
        failure(load("/tiny/llama-3.2", { adapters })),
      ),
    ),
  );
  for (const [index, cause] of [
    /^invalid-argument: the adapter "a".*not a LoRA/,
    /^not-gguf/,
    /^invalid-argument: adapters/,
  ].entries())
    assert.match(refusals[index], cause);
});

test("1,000 mixed requests with aborts leave memory flat", async (t) => {
  const { page } = await openPage(t, { intercept: serveTiny });
  const { sizes, outcomes, stats } = await page.evaluate(async () => {
    const chatTemplate = "{% for m in messages %}{{ m.content }}{% endfor %}";
    const model = await load("/tiny/llama-3.2", {
      adapters: { a: "/tiny/adapter" },
      draft: "lookup",
      contextLength: 512,
      chatTemplate,
    });
    let state = 1;
    const below = (bound) => {
      state = (state * 48271) % 2147483647;
      return state % bound;
    };
    async function one() {
      const controller = new AbortController();
      const text = Array.from({ length: 1 + below(150) }, () => "ab"[below(2)]).join("");
      const kind = [{}, { adapter: "a" }, { regex: `[ab]{1,${1 + below(30)}}` }, { logprobs: 3 }][below(4)];
      const options = { maxTokens: 1 + below(60), seed: state, signal: controller.signal, ...kind };
      if (below(4) === 0) setTimeout(() => controller.abort(), below(4));
      if (below(3) === 0) return model.session().generate(text, options);
      if (below(2) === 0) return model.generate(text, options);
      for await (const _ of model.stream(text, options)) if (below(8) === 0) break;
    }
    const sizes = [];
    const outcomes = {};
    for (let round = 0; round < 100; round++) {
      for (const outcome of await Promise.all(Array.from({ length: 10 }, () => failure(one()))))
        outcomes[outcome.split(":")[0]] = (outcomes[outcome.split(":")[0]] ?? 0) + 1;
      sizes.push((await model.stats()).memoryBytes);
    }
    return { sizes, outcomes, stats: await model.stats() };
  });
  t.diagnostic(`${JSON.stringify(outcomes)}; ${sizes[19]} bytes after 200, and ${sizes[99]} after 1,000`);
  assert.deepEqual(Object.keys(outcomes).sort(), ["AbortError", "it worked"]);
  assert.equal(sizes[99], sizes[19]);
  assert.deepEqual([stats.cachePages, stats.running, stats.waiting], [{ used: 0, total: 32 }, 0, 0]);
  assert.ok(stats.firstTokenMs.p50 > 0 && stats.firstTokenMs.p50 <= stats.firstTokenMs.p99);
});
