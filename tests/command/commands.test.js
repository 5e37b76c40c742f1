// The basics of each command: run, inspect, tokenize, bench and convert, and their errors.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { modelPath, needsLlama, scratchFolder, testFiles } from "../support.js";
import { assertFails, minnow, minnowJson, start } from "./support.js";

const model = modelPath("Q4_0");
const QUESTION = "What is the capital of France?";
const GREEDY = ["--temperature", 0, "--max-tokens", 8];

function fileOf(contents) {
  const path = join(scratchFolder(), "file");
  writeFileSync(path, contents);
  return path;
}

test("run prints a reply, as text or as JSON, from an argument or standard input", async () => {
  const reply = await minnowJson("run", model, QUESTION, ...GREEDY);
  assert.match(reply.text, /Paris/);
  assert.equal(reply.usage.completionTokens, reply.tokens.length);
  assert.equal(
    (await start(testFiles.command, ["run", model, ...GREEDY], QUESTION)).stdout,
    `${reply.text}\n`,
  );
  assert.match((await minnowJson("run", model, "1, 2, 3,", "--raw", ...GREEDY)).text, /^ 4, 5/);
});

test("any shard of llama-gguf-split's finds the rest", needsLlama, async () => {
  const shard = readdirSync(testFiles.models).find((name) => name.startsWith("split-00002"));
  const [split, whole] = await Promise.all(
    [join(testFiles.models, shard), model].map((path) => minnowJson("run", path, QUESTION, ...GREEDY)),
  );
  assert.deepEqual(split.tokens, whole.tokens);
});

test("inspect gives the types and the memory", async () => {
  const found = await minnowJson("inspect", model);
  assert.deepEqual(
    [found.architecture, found.parameters, found.cacheBytesPerToken],
    ["llama", 134_515_008, 23_040],
  );
  assert.deepEqual(Object.keys(found.tensorTypes), ["F32", "Q4_0", "Q8_0"]);
  assert.match((await minnow("inspect", model)).stdout, /Memory .* context of 4096/);
});

test("tokenize reads text as editors save it, and parses no special token", async () => {
  const text = "Café 🙂\r\n<|im_end|>";
  const tokenize = async (bytes) => (await minnowJson("tokenize", model, "--file", fileOf(bytes))).tokens;
  const tokens = await tokenize(text);
  assert.ok(!tokens.includes(2));
  assert.deepEqual(await tokenize(`\ufeff${text}`), tokens);
  assert.deepEqual(await tokenize(Buffer.from(`\ufeff${text}`, "utf16le")), tokens);
  await assertFails(
    ["tokenize", model, "--file", fileOf(Buffer.from("a\nCafé", "latin1"))],
    /line 2 is not UTF-8/,
  );
});

test("bench reports every measurement, for a file or a shape", async () => {
  for (const source of [[model], ["--shape", "smollm2-135m", "--type", "q4_k"]]) {
    const found = await minnowJson("bench", ...source, "--prompt", "8,20", "--tokens", 3, "--repeats", 2);
    assert.deepEqual(
      found.results.map((row) => [row.promptTokens, row.runs]),
      [
        [8, 2],
        [20, 2],
      ],
    );
    for (const row of found.results)
      assert.ok(row.decodeTokensPerSecond > 0 && row.betweenTokensMs.p95 >= row.betweenTokensMs.p50);
  }
});

test("bench says what it is doing from its start", async () => {
  const { stderr } = await minnow("bench", "--shape", "smollm2-135m", "--prompt", 1, "--tokens", 1);
  const steps = new Set(stderr.match(/^.*(?=: \d+%$)/gm));
  assert.deepEqual([...steps], ["Writing random weights", "Starting cold, then warm", "Timing"]);
});

test("failures name their cause", async () => {
  await assertFails(["run", "missing.gguf", "hi"], /cannot read missing\.gguf/);
  await assertFails(["run", fileOf("<!doctype html>"), "hi"], /HTML.*not-gguf/);
  await assertFails(["run", fileOf(""), "hi"], /empty.*not-gguf/);
  await assertFails(["run", fileOf(readFileSync(model).subarray(0, 5e6)), "hi"], /truncated.*corrupt-model/);
  await assertFails(["run", model, "hi", "--temperature", "-1"], /temperature.*invalid-argument/);
  await assertFails(["run", model, "hi", "--temperature", "NaN"], /finite/);
  await assertFails(["run", model, "hi", "--context", 8], /context-overflow/);
  await assertFails(
    ["run", model, "hi", "--backend", "cpu", "--gpu-layers", 2],
    /--gpu-layers.*invalid-argument/,
  );
  await assertFails(["eval", model, "--text", fileOf("short")], /fewer than one chunk/);
  await assertFails(["bench", "--shape", "huge"], /smollm2-135m/);
  const folder = scratchFolder();
  await assertFails(["convert", scratchFolder(), "-o", join(folder, "out.gguf")], /no config\.json/);
  assert.deepEqual(readdirSync(folder), []);
});

test("an interrupted convert leaves no file", {
  skip: process.platform === "win32" && "it needs signals",
}, async () => {
  const folder = scratchFolder();
  const converting = start(testFiles.command, [
    "convert",
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "-o",
    join(folder, "out.gguf"),
  ]);
  converting.child.stderr.once("data", () => converting.child.kill("SIGINT"));
  assert.equal((await converting).status, 130);
  assert.deepEqual(readdirSync(folder), []);
});
