// A file that llama-quantize writes, in types that Minnow only reads, against llama.cpp's own results.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { load } from "minnow-llm";
import { tinyFile } from "../gguf.js";
import { needsLlama, scratchFolder, testFiles } from "../support.js";
import { weights } from "../tiny.js";
import { minnowJson, start } from "./support.js";

/** A whole block of any type. */
const WIDTH = 256;
/** Its odd number of tokens takes both the matmul and the matvec. */
const TEXT = "minnows";
/** They share one file, since llama-quantize takes seconds to prepare for the IQ1 types. */
const TYPES = {
  attn_q: "TQ2_0",
  attn_k: "TQ1_0",
  attn_v: "Q1_0",
  attn_output: "TQ2_0",
  ffn_gate: "IQ1_S",
  ffn_up: "IQ1_M",
  ffn_down: "NVFP4",
};

async function llama(tool, ...args) {
  const { status, stderr } = await start(join(testFiles.llama, "bin", tool), args);
  assert.equal(status, 0, stderr);
}

const wideFile = (metadata) =>
  tinyFile({
    metadata: {
      "llama.embedding_length": WIDTH,
      "llama.feed_forward_length": WIDTH,
      "tokenizer.ggml.add_bos_token": false,
      ...metadata,
    },
    edit(tensors) {
      for (const [name, tensor] of tensors) {
        const shape = tensor.shape.map((side) => (side === 32 ? WIDTH : side));
        const values = shape[1] ? weights(name, WIDTH * shape[1], 0, 0.125) : weights(name, WIDTH, 1, 0.2);
        tensors.set(name, { shape, values });
      }
    },
  });

/** Not from llama-embedding, whose log can lose some of so many numbers. */
async function llamaEmbedding(file) {
  const folder = scratchFolder();
  await llama(
    "llama-debug",
    "-m",
    file,
    "-p",
    TEXT,
    "--embedding",
    "--save-logits",
    "--logits-output-dir",
    folder,
  );
  const bytes = readFileSync(join(folder, "llamacpp-model-embeddings.bin"));
  return new Float32Array(Uint8Array.from(bytes).buffer);
}

const cosine = (first, second) => first.reduce((sum, value, index) => sum + value * second[index], 0);

test("a file with every low-bit type gives llama.cpp's embedding", needsLlama, async (t) => {
  const folder = scratchFolder();
  const [text, imatrix, file] = ["text.txt", "imatrix.gguf", "model.gguf"].map((name) => join(folder, name));
  // The IQ1 types need an importance matrix.
  writeFileSync(text, "The_quick_brown_fox_jumps_over_the_lazy_dog.".repeat(4));
  await llama("llama-imatrix", "-m", wideFile(), "-f", text, "-o", imatrix, "-c", 64, "-t", 1);
  const source = wideFile({ "llama.pooling_type": 1 });
  const flags = Object.entries(TYPES).flatMap(([name, type]) => ["--tensor-type", `${name}=${type}`]);
  await llama(
    "llama-quantize",
    "--imatrix",
    imatrix,
    "--token-embedding-type",
    "Q1_0",
    ...flags,
    source,
    file,
    "Q8_0",
  );
  const { tensors } = await minnowJson("inspect", file);
  for (const [name, type] of Object.entries(TYPES))
    assert.equal(tensors.find((tensor) => tensor.name === `blk.0.${name}.weight`).type, type);

  const model = await load(file, { threads: 1 });
  const [ours] = await model.embed(TEXT).finally(model.dispose);
  const theirs = await llamaEmbedding(file);
  t.diagnostic(`cosine ${cosine(ours, theirs)}`);
  assert.ok(cosine(ours, theirs) > 0.9995);
  assert.ok(cosine(await llamaEmbedding(source), theirs) < 0.99, "the types must matter to this model");
});
