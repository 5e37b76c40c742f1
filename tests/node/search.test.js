// Search models with their real weights, against sentence-transformers.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { join } from "node:path";
import { test } from "node:test";
import { embedMany, rerank } from "ai";
import { minnow } from "minnow-llm/ai-sdk";
import { assertReranks } from "../openai.js";
import { recorded, testFiles } from "../support.js";
import { using } from "./support.js";

const expected = recorded("search.json");
const { query, documents } = expected;
const [multilingual, reranker] = ["multilingual-MiniLM", "ms-marco-MiniLM"].map((name) =>
  join(testFiles.models, `${name}-F16.gguf`),
);

/** It is over 1 if `vector` is longer than a unit. */
function cosine(vector, packed) {
  const wanted = packed.split(" ").map(Number);
  assert.equal(vector.length, wanted.length);
  return vector.reduce((sum, value, at) => sum + value * wanted[at], 0) / Math.hypot(...wanted);
}

const isAlike = (value) => value >= 0.999 && value < 1.00001;

test("the multilingual model gives sentence-transformers' tokens and vectors", async (t) => {
  const model = await using(t, multilingual);
  const texts = expected.embeddings.map(({ text }) => text);
  const vectors = await model.embed(texts);
  const cosines = vectors.map((vector, index) => cosine(vector, expected.embeddings[index].vector));
  t.diagnostic(`the worst cosine is ${Math.min(...cosines).toFixed(6)}`);
  assert.equal(cosines.filter(isAlike).length, 8, cosines.join());

  const [short] = await model.embed(texts[0], { dimensions: 64 });
  assert.ok(isAlike(cosine(short, expected.first64)));
  const providerOptions = { minnow: { dimensions: 64 } };
  const { embeddings } = await embedMany({
    model: minnow.embeddingModel(model),
    values: [texts[0]],
    providerOptions,
  });
  assert.deepEqual(embeddings, [[...short]]);
  for (const dimensions of [0, 1.5, 385])
    await assert.rejects(model.embed("a", { dimensions }), {
      code: "invalid-argument",
      message: /dimensions/,
    });
  await assert.rejects(model.rerank("a", ["b"]), { code: "unsupported-model", message: /needs a reranker/ });

  for (const [block, digest] of expected.everyCharacter.split(" ").entries()) {
    const codes = Array.from({ length: 4096 }, (_, index) => 4096 * block + index);
    const letters = codes
      .filter((code) => code < 0xd800 || code >= 0xe000)
      .map((code) => String.fromCodePoint(code));
    const text = letters.map((letter) => `a${letter}b ${letter.normalize("NFD")} `).join("");
    const listed = `[${(await model.tokenize(text)).join(", ")}]`;
    assert.equal(createHash("sha256").update(listed).digest("hex").slice(0, 8), digest, `block ${block}`);
  }
});

test("the reranker gives CrossEncoder's scores, best first", async (t) => {
  const model = await using(t, reranker);
  const ranked = await model.rerank(query, documents);
  const errors = ranked.map(({ index, score }) => Math.abs(score - expected.scores[index]));
  t.diagnostic(`the largest difference is ${Math.max(...errors).toFixed(4)}`);
  assert.ok(Math.max(...errors) <= 0.05, errors.join());
  assert.deepEqual(
    ranked.map(({ index }) => index),
    [1, 5, 2, 3, 4, 0],
  );
  assert.deepEqual(await model.rerank(query, documents, { topK: 2 }), ranked.slice(0, 2));
  assert.deepEqual(await model.rerank(query, []), []);
  await assertReranks(model.fetch, "");

  const { ranking } = await rerank({ model: minnow.rerankingModel(model), query, documents, topN: 2 });
  assert.deepEqual(
    ranking,
    ranked
      .slice(0, 2)
      .map(({ index, score }) => ({ originalIndex: index, score, document: documents[index] })),
  );
  const objects = documents.slice(0, 2).map((text) => ({ text }));
  const { rerankedDocuments } = await rerank({
    model: minnow.rerankingModel(model),
    query,
    documents: objects,
  });
  assert.deepEqual(rerankedDocuments, objects.toReversed());
});

test("a long pair is refused, or cut as CrossEncoder cuts it", async (t) => {
  const { context, pairs, scores } = expected.truncated;
  const model = await using(t, reranker, { contextLength: context });
  for (const [index, [first, second]] of pairs.entries()) {
    const [{ score }] = await model.rerank(first, [second], { truncate: true });
    assert.ok(Math.abs(score - scores[index]) <= 0.05, `${score} is not ${scores[index]}`);
  }
  // The long one is in the list's second call to the worker.
  await assert.rejects(model.rerank("a", [" ".repeat(1 << 18), "b", documents[5]]), {
    code: "context-overflow",
    message: /^document 2: .*truncate: true/,
  });
});

test("rerank refuses bad arguments, and can be aborted", async (t) => {
  const model = await using(t, reranker);
  const bad = [
    [[1, ["a"]], /query/],
    [["a", "b"], /documents/],
    [["a", [null]], /documents/],
    [["a", ["b"], { topK: 0 }], /topK/],
    [["a", ["b"], { top_n: 1 }], /unknown option "top_n"/],
    [["a", ["b"], { truncate: 1 }], /truncate/],
  ];
  for (const [args, message] of bad)
    await assert.rejects(model.rerank(...args), { code: "invalid-argument", message });
  await assert.rejects(model.embed("a"), { code: "unsupported-model", message: /needs an embedding model/ });
  await assert.rejects(model.generate("a"), { code: "unsupported-model", message: /use rerank/ });

  const controller = new AbortController();
  const many = model.rerank(query, new Array(500).fill(documents[5]), { signal: controller.signal });
  // A short request takes its turn, and does not wait for the long one to end.
  assert.equal((await model.rerank(query, ["a"])).length, 1);
  controller.abort();
  await assert.rejects(many, { name: "AbortError" });
  const { running, waiting, cachePages } = await model.stats();
  assert.deepEqual([running, waiting, cachePages.used], [0, 0, 0]);
});
