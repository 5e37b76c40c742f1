// Checks that the CPU's tests and the GPU's share.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { recorded } from "../support.js";
import { convertTiny, convertTinyAdapter, ggufFiles, rebuildGguf, tiny } from "../tiny.js";

/** The same tolerance on a log-probability as in the native tests. */
const TOLERANCE = 0.02;

const models = { ...tiny.models, ...ggufFiles };

/** The tiny models that generate, as opposed to embedding or reranking. */
export const generating = Object.keys(models).filter((name) => name !== "bert" && !models[name].texts);

/** For a server to intercept: /tiny/NAME is a tiny model, and /tiny/adapter is one for llama-3.2. */
export function serveTiny(request, response) {
  const name = /^\/tiny\/(.*)/.exec(request.url)?.[1];
  if (name in ggufFiles) response.end(rebuildGguf(ggufFiles[name]));
  else if (name)
    response.end(
      readFileSync(name === "adapter" ? convertTinyAdapter("llama-3.2") : convertTiny(tiny.models[name])),
    );
  return Boolean(name);
}

export function assertAdapts(page, options) {
  const sample = recorded("adapters.json").adapters["llama-3.2"].peft;
  return assertAgrees(page, "llama-3.2", { ...options, adapters: { a: "/tiny/adapter" } }, sample);
}

/** Runs the recorded sequences together, and compares their last rows with the recording's `sample`. */
export async function assertAgrees(page, name, options, sample = models[name].transformers) {
  const replies = await page.evaluate(
    async ([name, lengths, options]) => {
      const model = await load(`/tiny/${name}`, options);
      const ask = (length, first) =>
        model.generate(
          { tokens: Array.from({ length }, (_, position) => first + position) },
          { temperature: 0, maxTokens: 2, ignoreEos: true, logprobs: 100, adapter: options.adapters && "a" },
        );
      const replies = await Promise.all(lengths.map(ask));
      await model.dispose();
      return replies;
    },
    [name, tiny.lengths, { contextLength: tiny.context, ...options }],
  );
  const expected = sample.split(" ");
  const vocabulary = name === "rwkv7" ? 272 : tiny.common.vocab_size;
  let row = -1;
  for (const [index, { logprobs }] of replies.entries()) {
    row += tiny.lengths[index];
    for (let column = 0; column < tiny.columns; column++) {
      const { top } = logprobs[0];
      const found = top.find(({ token }) => token === (7 * row + 23 * column) % vocabulary);
      const wanted = expected[row * tiny.columns + column] / 1000;
      // RWKV has more tokens than a reply can list. One that is left out must be less likely than the last.
      const logprob = found?.logprob ?? Math.min(wanted, top.at(-1).logprob);
      assert.ok(Math.abs(logprob - wanted) <= TOLERANCE, `${name}, row ${row}: ${logprob} is not ${wanted}`);
    }
  }
}

const { cases } = recorded("embeddings.json");

/** Embeds the first `count` recorded texts, and compares them with sentence-transformers'. */
export async function assertEmbeds(t, page, options, count = cases.length) {
  const vectors = await page.evaluate(
    async ([options, texts]) => {
      const model = await load("/models/MiniLM-F16.gguf", options);
      const vectors = await model.embed(texts);
      await model.dispose();
      return vectors.map((vector) => vector instanceof Float32Array && Array.from(vector));
    },
    [options, cases.slice(0, count).map(({ text }) => text)],
  );
  const cosines = vectors.map((vector, index) => {
    const wanted = cases[index].vector.split(" ").map(Number);
    return vector.reduce((sum, value, at) => sum + value * wanted[at], 0) / Math.hypot(...wanted);
  });
  t.diagnostic(`the worst cosine is ${Math.min(...cosines).toFixed(6)}`);
  assert.equal(cosines.filter((cosine) => cosine >= 0.999 && cosine < 1.00001).length, count, cosines.join());
}
