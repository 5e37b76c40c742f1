// A real model against llama.cpp: its recorded results, and the program itself.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { load } from "minnow-llm";
import { tinyFile } from "../gguf.js";
import {
  dataFolder,
  modelPath,
  needsData,
  needsLlama,
  recorded,
  scratchFolder,
  testFiles,
} from "../support.js";
import { minnowJson, start } from "./support.js";

const expected = recorded("llama.json")["smollm2-135m"];
const text = join(dataFolder, "text", "wiki.test.raw");
const llama = (tool, ...args) => start(join(testFiles.llama, "bin", tool), args);

function assertWithin(found, wanted, tolerance) {
  assert.ok(
    Math.abs(found / wanted - 1) <= tolerance,
    `${found} is not within ${100 * tolerance}% of ${wanted}`,
  );
}

for (const type of ["F16", "Q8_0", "Q4_0"]) {
  test(`convert writes the same ${type} tensors as gguf-py and llama-quantize`, async () => {
    const { tensors } = await minnowJson("inspect", modelPath(type));
    const file = readFileSync(modelPath(type));
    const hash = createHash("sha256");
    for (const { offset, bytes } of tensors.toSorted((a, b) => (a.name < b.name ? -1 : 1)))
      hash.update(file.subarray(offset, offset + bytes));
    assert.equal(hash.digest("hex"), expected[type].tensorsSha256);
  });
}

test("Q4_0 and F16 have llama-perplexity's perplexity and divergence", needsData, async () => {
  const found = await minnowJson(
    "eval",
    modelPath("Q4_0"),
    "--text",
    text,
    "--chunks",
    8,
    "--baseline",
    modelPath("F16"),
  );
  assertWithin(found.perplexity, expected.Q4_0.perplexity, 0.01);
  assertWithin(found.baselinePerplexity, expected.F16.perplexity, 0.01);
  assertWithin(found.kld, expected.Q4_0.kld, 0.03);
  assertWithin(100 * found.sameTop, expected.Q4_0.sameTopPercent, 0.02);
});

for (const [type, needs] of [
  ["Q8_0", {}],
  ["Q4_K_M", needsLlama],
]) {
  test(`${type} has llama-perplexity's perplexity`, { skip: needsData.skip || needs.skip }, async () => {
    const found = await minnowJson("eval", modelPath(type), "--text", text, "--chunks", 8);
    assertWithin(found.perplexity, expected[type].perplexity, 0.01);
  });
}

test("llama.cpp runs a converted file, with its chat template", needsLlama, async () => {
  const question = ["-p", "What is the capital of France?", "-n", 12, "--temp", 0];
  const { stdout, stderr } = await llama(
    "llama-completion",
    "-m",
    modelPath("Q8_0"),
    "--jinja",
    "--single-turn",
    "--no-warmup",
    ...question,
  );
  assert.match(stdout, /assistant\s+The capital of France is Paris/, stderr);
});

async function assertTokenizesAsLlamaCpp(model, file) {
  const flags = ["--ids", "--no-escape", "--no-parse-special", "--no-bos", "--log-disable"];
  const { stdout } = await llama("llama-tokenize", "-m", model, "-f", file, ...flags);
  const { tokens } = await minnowJson("tokenize", model, "--file", file);
  assert.ok(tokens.length > 30_000);
  assert.ok(tokens.join() === JSON.parse(stdout).join(), `${model} on ${file}`);
}

test("a long text, and very long words, get llama.cpp's tokens", {
  skip: needsData.skip || needsLlama.skip,
}, async () => {
  const words = join(scratchFolder(), "words.txt");
  const letters = readFileSync(text, "utf8").replace(/[^a-z]/g, "");
  writeFileSync(
    words,
    [letters.slice(0, 200_000), "a".repeat(30_001), "=".repeat(20_003), "é小".repeat(9000)].join(" "),
  );
  for (const model of [modelPath("Q4_0"), join(dataFolder, "gguf", "stories260K.gguf")])
    for (const file of [text, words]) await assertTokenizesAsLlamaCpp(model, file);
});

test("attention.causal = false gives llama.cpp's embedding", needsLlama, async () => {
  const embed = async (isCausal) => {
    const metadata = {
      "qwen2.pooling_type": 1,
      "qwen2.attention.causal": isCausal,
      "tokenizer.ggml.add_bos_token": false,
    };
    const file = tinyFile({ architecture: "qwen2", metadata });
    const { stdout, stderr } = await llama(
      "llama-embedding",
      "-m",
      file,
      "-p",
      "minnow",
      "--embd-output-format",
      "array",
    );
    assert.match(stdout, /\[\[/, stderr);
    const model = await load(file, { threads: 1 });
    return { ours: (await model.embed("minnow").finally(model.dispose))[0], theirs: JSON.parse(stdout)[0] };
  };
  const cosine = (first, second) => first.reduce((sum, value, index) => sum + value * second[index], 0);
  const causal = await embed(true);
  const { ours, theirs } = await embed(false);
  assert.ok(
    cosine(ours, theirs) > 0.9999 && cosine(causal.ours, causal.theirs) > 0.9999,
    `${cosine(ours, theirs)}`,
  );
  assert.ok(cosine(causal.ours, theirs) < 0.99, "the flag must matter to this model");
});
