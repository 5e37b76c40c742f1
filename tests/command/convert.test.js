// `minnow convert` on a real checkpoint, and on ones that it must refuse before it downloads their weights.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { before, describe, test } from "node:test";
import { cacheFolder } from "../../scripts/lib/shell.js";
import { startHub } from "../hub.js";
import { needsLlama, recorded, scratchFolder, testFiles } from "../support.js";
import { convertTiny, tiny } from "../tiny.js";
import { assertFails, minnowJson, start } from "./support.js";

/** In F32, as the checkpoints are, so that rounding the weights adds no error. */
const convert = (source, file, env) =>
  start(testFiles.command, ["convert", source, "-o", file, "--type", "f32"], "", env);

describe("distilgpt2", () => {
  const { model, cases } = recorded("gpt2.json");
  const file = join(scratchFolder(), "distilgpt2.gguf");
  before(async () => {
    const { status, stderr } = await convert(`hf:${model}`, file, { MINNOW_CACHE: cacheFolder });
    assert.equal(status, 0, stderr);
  });

  test("it gives transformers' text and log-probabilities", async (t) => {
    for (const { prompt, text, logprobs } of cases) {
      const expected = logprobs.split(" ");
      const greedy = ["--temperature", 0, "--max-tokens", expected.length, "--logprobs", 0];
      const reply = await minnowJson("run", file, "--raw", prompt, ...greedy);
      assert.equal(reply.text, text);
      const error = Math.max(...expected.map((wanted, at) => Math.abs(reply.logprobs[at].logprob - wanted)));
      t.diagnostic(`the largest error is ${error.toFixed(4)}`);
      assert.ok(error <= 0.02, `${error}`);
    }
  });

  test("llama.cpp gives the same text from the converted file", needsLlama, async () => {
    const [{ prompt, text }] = cases;
    const args = ["-m", file, "-p", prompt, "-n", 12, "--temp", 0, "--no-warmup"];
    const { stdout, stderr } = await start(join(testFiles.llama, "bin", "llama-completion"), args);
    assert.equal(stdout.trim(), (prompt + text).trim(), stderr);
  });
});

test("an unsupported checkpoint is refused before its weights are downloaded", async (t) => {
  const hub = await startHub(t, {
    "tokenizer.json": JSON.stringify(tiny.tokenizer),
    "model.safetensors": "Not weights",
  });
  const env = { HF_ENDPOINT: hub.origin, MINNOW_CACHE: scratchFolder() };
  const outcome = async (name, changes) => {
    hub.files["config.json"] = JSON.stringify({ ...tiny.common, ...tiny.models[name].config, ...changes });
    return (await convert("hf:owner/repo", join(scratchFolder(), "out.gguf"), env)).stderr;
  };
  const labels = { id2label: { 0: "bad", 1: "good" } };
  for (const [name, changes, cause] of [
    ["bert", { model_type: "mpnet" }, /"mpnet"/],
    ["bert", { architectures: ["BertForTokenClassification"] }, /BertForTokenClassification/],
    ["bert", { architectures: ["BertForSequenceClassification"], ...labels }, /2 labels/],
    ["qwen2", { architectures: ["Qwen2ForSequenceClassification"] }, /Qwen2ForSequenceClassification/],
    ["qwen2", { is_causal: false }, /pooling/],
    ["gemma2", { query_pre_attn_scalar: 24 }, /query_pre_attn_scalar/],
    ["gemma2", { layer_types: ["full_attention", "sliding_attention"] }, /layer_types/],
    ["smollm3", { no_rope_layers: [1, 0, 1, 0] }, /no_rope_layers/],
    ["lfm2", { conv_bias: true }, /conv_bias/],
  ]) {
    const message = await outcome(name, changes);
    assert.match(message, cause);
    assert.match(message, /\[unsupported-model]/);
    assert.ok(!hub.downloads.includes("model.safetensors"), message);
  }
  assert.match(await outcome("bert"), /safetensors file is/);
  assert.ok(hub.downloads.includes("model.safetensors"));
});

test("llama.cpp describes a picture with SmolVLM's converted files", needsLlama, async () => {
  const path = (prefix = "") => join(testFiles.models, `${prefix}SmolVLM-256M-Instruct-Q8_0.gguf`);
  const picture = join(scratchFolder(), "red.ppm");
  writeFileSync(
    picture,
    Buffer.concat([Buffer.from("P6 64 64 255\n"), Buffer.alloc(3 * 64 * 64, Buffer.of(230, 0, 0))]),
  );
  // It would cut any picture into 17 tiles. With this key at 0 in a copy of the file, it takes one.
  const projector = readFileSync(path("mmproj-"));
  const key = "clip.vision.preproc_image_size";
  projector.writeUInt32LE(0, projector.indexOf(key) + key.length + 4);
  const copy = join(scratchFolder(), "mmproj.gguf");
  writeFileSync(copy, projector);
  const args = ["-m", path(), "--mmproj", copy, "--image", picture, "-p", "What color is this?"];
  const { stdout, stderr } = await start(join(testFiles.llama, "bin", "llama-mtmd-cli"), [
    ...args,
    "-n",
    12,
    "--temp",
    0,
    "--no-warmup",
  ]);
  assert.match(stdout, /\bred\b/i, stderr);
});

test("--projector refuses another model, and the model's own file, before it writes anything", async () => {
  const folder = scratchFolder();
  const [model, projector] = ["model.gguf", "mmproj.gguf"].map((name) => join(folder, name));
  const args = ["convert", dirname(convertTiny(tiny.models.qwen2)), "-o", model, "--projector"];
  await assertFails([...args, projector], /only SmolVLM's projector/);
  await assertFails([...args, model], /another file/);
  assert.deepEqual(readdirSync(folder), []);
});
