// Checks that the CPU's tests and the GPU's share.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { recorded } from "../support.js";
import { convertTiny, tiny } from "../tiny.js";

/** The native tests' bound on a log-probability. */
const TOLERANCE = 0.02;

/** Runs the recorded sequences together, and compares their last rows with transformers'. */
export async function assertAgrees(page, name, options) {
  const file = readFileSync(convertTiny(tiny.models[name])).toString("base64");
  const replies = await page.evaluate(
    async ([file, lengths, options]) => {
      const model = await load(`data:;base64,${file}`, options);
      const ask = (length, first) =>
        model.generate(
          { tokens: Array.from({ length }, (_, position) => first + position) },
          { temperature: 0, maxTokens: 2, ignoreEos: true, logprobs: 64 },
        );
      const replies = await Promise.all(lengths.map(ask));
      await model.dispose();
      return replies;
    },
    [file, tiny.lengths, { contextLength: tiny.context, ...options }],
  );
  const expected = tiny.models[name].transformers.split(" ");
  let row = -1;
  for (const [index, { logprobs }] of replies.entries()) {
    row += tiny.lengths[index];
    for (let column = 0; column < tiny.columns; column++) {
      const { logprob } = logprobs[0].top.find(({ token }) => token === (7 * row + 23 * column) % 64);
      const wanted = expected[row * tiny.columns + column] / 1000;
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
