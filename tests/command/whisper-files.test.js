// Whisper's files: what `minnow convert` writes, whisper.cpp's `ggml-*.bin`, and the tools that take neither.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { toGgml } from "../../scripts/lib/ggml.js";
import { sha256 } from "../browser/host.js";
import { startHub } from "../hub.js";
import { recorded, scratchFolder, testFiles, whisperPath } from "../support.js";
import { assertFails, minnowJson, start } from "./support.js";

const folder = scratchFolder();
const save = (name, bytes) => {
  writeFileSync(join(folder, name), bytes);
  return join(folder, name);
};
const gguf = whisperPath("Q8_0");
const bytes = toGgml(testFiles.command, gguf);
const ggml = save("ggml-tiny-q8_0.bin", bytes);
const text = save(
  "text.txt",
  "  Don't stop: 1,234.5 naïve größer 東京の天気 привет مرحبا 🎵\n\n<|0.00|><|en|>",
);

test("convert gives the tensors and tokens that whisper.cpp's converter and quantiser do", () => {
  for (const [type, digest] of Object.entries(recorded("whisper_files.json").sha256)) {
    const file = toGgml(testFiles.command, whisperPath(type));
    // The mel filters are not from the checkpoint.
    assert.equal(sha256(file.fill(0, 56, 56 + 80 * 201 * 4)), digest, type);
  }
});

test("a ggml file is the same model as its GGUF file, and so are its shards", async () => {
  const { shards } = await minnowJson("split", ggml, "-o", join(folder, "tiny"), "--max-bytes", "30M");
  const describe = async (path) => {
    const { architecture, parameters, memoryBytes, metadata, tensors } = await minnowJson("inspect", path);
    const files = (path === shards[0].path ? shards : [{ path }]).map((file) => readFileSync(file.path));
    const digestOf = ({ shard, offset, bytes }) => sha256(files[shard].subarray(offset, offset + bytes));
    return {
      architecture,
      parameters,
      hasEstimate: memoryBytes > 0,
      sizes: Object.entries(metadata).filter(([key]) => key.startsWith("whisper.")),
      tensors: tensors.map((it) => `${it.name} ${it.type} ${it.shape} ${digestOf(it)}`).sort(),
      tokens: (await minnowJson("tokenize", path, "--file", text)).tokens,
    };
  };
  const expected = await describe(gguf);
  assert.ok(expected.hasEstimate && expected.tokens.every((token) => token < 50_257));
  assert.deepEqual(await describe(ggml), expected);
  assert.deepEqual(await describe(shards[0].path), expected);
});

test("a ggml file downloads once by its hf: name, and a truncated one is not kept", async (t) => {
  const hub = await startHub(t, {
    "ggml-tiny-q8_0.bin": bytes,
    "ggml-cut.bin": bytes.subarray(0, 5_000_000),
  });
  const env = { MINNOW_CACHE: scratchFolder(), HF_ENDPOINT: hub.origin };
  const inspect = (name) => start(testFiles.command, ["inspect", `hf:owner/repo${name}`], "", env);
  for (const name of ["/ggml-tiny-q8_0.bin", ":tiny-q8_0"])
    assert.match((await inspect(name)).stdout, /whisper/);
  assert.deepEqual(hub.downloads, ["ggml-tiny-q8_0.bin"]);
  assert.match((await inspect(":cut")).stderr, /truncated.*\[corrupt-model\]/);
  const store = join(env.MINNOW_CACHE, "downloads-v1");
  const sizes = readdirSync(store).map((name) => statSync(join(store, name)).size);
  assert.deepEqual(
    sizes.filter((size) => size > 1e6),
    [bytes.length],
  );
});

test("the tools for language models refuse a speech model", async () => {
  const output = ["-o", join(folder, "output.gguf")];
  for (const args of [
    ["quantize", gguf, ...output],
    ["prune", ggml, ...output, "--ratio", "0.2", "--calibration", text],
    ["finetune", gguf, ...output, "--data", text],
    ["eval", ggml, "--text", text],
    ["bench", gguf],
    ["parity", ggml],
  ])
    await assertFails(args, /is a speech model.*\[unsupported-model\]/);
});
