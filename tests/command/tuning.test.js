// Quantising, pruning, training and evaluation thresholds, on a real model. llama.cpp must read all that they write.

import assert from "node:assert/strict";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { root } from "../../scripts/lib/shell.js";
import { tinyGguf } from "../gguf.js";
import { modelPath, needsLlama, scratchFolder, testFiles } from "../support.js";
import { assertFails, minnow, minnowJson, start } from "./support.js";

const folder = scratchFolder();
const path = (name) => join(folder, name);
const text = join(root, "LICENSE-APACHE");
const calibration = ["--calibration", text, "--tokens", 512];
const llama = (tool, ...args) => start(join(testFiles.llama, "bin", tool), args);

function jsonl(name, lines) {
  writeFileSync(path(name), lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
  return path(name);
}

/** Asserts that Minnow and llama.cpp agree on a model's perplexity, and returns it. */
async function assertLlamaAgrees(model, adapter) {
  const minnowFlags = adapter ? ["--adapter", adapter] : [];
  const llamaFlags = adapter ? ["--lora", adapter] : [];
  const { perplexity } = await minnowJson(
    "eval",
    model,
    "--text",
    text,
    "--context",
    128,
    "--chunks",
    2,
    ...minnowFlags,
  );
  const size = ["-c", 128, "-b", 128, "--chunks", 2, "--device", "none"];
  const { stdout, stderr } = await llama("llama-perplexity", "-m", model, "-f", text, ...size, ...llamaFlags);
  const theirs = Number(/Final estimate: PPL = ([\d.]+)/.exec(stdout + stderr)?.[1]);
  assert.ok(Math.abs(perplexity / theirs - 1) < 0.05, `${perplexity} and ${theirs}\n${stderr.slice(-500)}`);
  return perplexity;
}

const prune = (model, output, ratio, ...flags) =>
  minnowJson("prune", model, "-o", output, "--ratio", ratio, ...flags, ...calibration);

// Four of the model's 30 layers, which is far quicker to calibrate.
const small = path("small.gguf");
let pruning;
const makeSmall = () => (pruning ??= prune(modelPath("F16"), small, 0.85, "--kinds", "layers"));

test("llama.cpp runs a pruned model", needsLlama, async () => {
  const shallow = await makeSmall();
  assert.ok(shallow.ratio >= 0.85 && shallow.removed.layers.length > 0, JSON.stringify(shallow));
  const pruned = path("pruned.gguf");
  const narrow = await prune(small, pruned, 0.6, "--kinds", "channels,heads,layers", "--multiple", 64);
  const { channels, headGroups } = narrow.removed;
  assert.ok(narrow.ratio >= 0.6 && channels > 0 && headGroups > 0, JSON.stringify(narrow));
  await assertLlamaAgrees(pruned);
});

test("llama.cpp runs each type, and the two share importance matrices", needsLlama, async () => {
  await makeSmall();
  const out = path("out.gguf");
  await minnowJson("quantize", small, "-o", out, "--save-imatrix", path("ours.gguf"), ...calibration);
  await assertLlamaAgrees(out);
  const theirs = await llama("llama-quantize", "--imatrix", path("ours.gguf"), small, out, "Q4_0");
  assert.match(theirs.stdout + theirs.stderr, /have importance matrix data with \d\d+ entries/);
  assert.equal(theirs.status, 0, theirs.stderr);

  await llama("llama-imatrix", "-m", small, "-f", text, "-c", 128, "--chunks", 2, "-o", path("theirs.gguf"));
  // Only this model's last feed-forward matrices can take K-quants, and the Q2_K mix raises those.
  const stored = { Q5_K_M: "Q5_K", Q4_K_M: "Q4_K", IQ4_XS: "IQ4_XS", Q2_K: "Q3_K" };
  for (const type of Object.keys(stored)) {
    const result = await minnowJson(
      "quantize",
      small,
      "-o",
      out,
      "--type",
      type,
      "--imatrix",
      path("theirs.gguf"),
    );
    assert.ok(result.method === "imatrix" && result.tensorTypes[stored[type]], type);
    await assertLlamaAgrees(out);
  }
});

test("a full disk is found before the work, and the old output stays", {
  skip: process.platform === "win32",
}, async () => {
  const place = scratchFolder();
  writeFileSync(join(place, "out.gguf"), tinyGguf());
  const args = [
    testFiles.command,
    "quantize",
    modelPath("F16"),
    "-o",
    join(place, "out.gguf"),
    ...calibration,
  ];
  const { status, stderr } = await start("sh", [
    "-c",
    'trap "" XFSZ; ulimit -f 20000; exec "$0" "$@"',
    ...args,
  ]);
  assert.equal(status, 1);
  assert.match(stderr, /^minnow: cannot write .*free some space \[quota\]/);
  assert.deepEqual(readdirSync(place), ["out.gguf"]);
  assert.deepEqual(readFileSync(join(place, "out.gguf")), tinyGguf());
});

test("training resumes after a kill, and llama.cpp loads the adapter and the merge", needsLlama, async () => {
  const base = modelPath("Q4_0");
  const adapter = path("adapter.gguf");
  const turns = { system: "Chat.", user: "Password?", assistant: "Plaice." };
  const data = jsonl("chats.jsonl", [
    { messages: Object.entries(turns).map(([role, content]) => ({ role, content })) },
  ]);
  const args = [
    "finetune",
    base,
    "-o",
    adapter,
    "--data",
    data,
    "--steps",
    12,
    "--rank",
    4,
    "--save-every",
    0,
  ];
  const first = minnow(...args, "--learning-rate", 0.003);
  const lines = createInterface(first.child.stderr);
  lines.on("line", (line) => /Training: [3-9]\d%/.test(line) && first.child.kill("SIGKILL"));
  const { stderr } = await first;
  assert.ok(existsSync(`${adapter}.checkpoint`) && !existsSync(adapter), stderr);
  assert.ok((await minnowJson(...args, "--learning-rate", 0.003)).resumedAt > 0);

  const passRate = async (...model) => (await minnowJson("eval", ...model, "--suite", data)).suite.passRate;
  await minnowJson("merge", base, adapter, "-o", path("merged.gguf"));
  const rates = [
    await passRate(base),
    await passRate(base, "--adapter", adapter),
    await passRate(path("merged.gguf")),
  ];
  assert.deepEqual(rates, [0, 1, 1]);
  const unmerged = await assertLlamaAgrees(base, adapter);
  const merged = await assertLlamaAgrees(path("merged.gguf"));
  assert.ok(Math.abs(unmerged / merged - 1) < 0.05, `${unmerged} and ${merged}`);
});

test("JSONL under another extension is refused, unless --data-format says what it is", async () => {
  const messages = [
    { role: "user", content: "Password?" },
    { role: "assistant", content: "Plaice." },
  ];
  const data = jsonl("chats.txt", [{ messages }]);
  const finetune = ["finetune", modelPath("Q4_0"), "-o", path("from-txt.gguf"), "--data", data, "--steps", 1];
  await assertFails(finetune, /--data-format jsonl/);
  await assertFails(
    ["quantize", modelPath("F16"), "-o", path("refused.gguf"), "--calibration", data],
    /--data-format jsonl/,
  );
  assert.equal((await minnowJson(...finetune, "--data-format", "jsonl")).steps, 1);
});

test("a suite's thresholds decide the exit status, and its report escapes HTML", async () => {
  const options = { maxTokens: 12 };
  const suite = jsonl("suite.jsonl", [
    { group: "facts", prompt: "What is the capital of France?", contains: "Paris", regex: "^The", options },
    { group: "<i>", id: "<script>", prompt: "Hi", exact: "</td><img>", options: { regex: "<b>x</b>" } },
  ]);
  const args = ["eval", modelPath("Q4_0"), "--suite", suite, "--text", text, "--context", 128, "--chunks", 1];
  const compared = [...args, "--baseline", modelPath("Q8_0")];
  const result = await minnowJson(...compared, "--min-pass", 0.5, "--max-drop", 0, "--max-kld", 1);
  assert.deepEqual(
    [result.missed, result.suite.groups.facts.passed, result.baseline.suite.passRate],
    [[], 1, 0.5],
  );

  const limits = ["--min-pass", 0.51, "--max-kld", 0.001, "--max-perplexity", 1];
  const { status, stdout } = await minnow(...compared, ...limits, "--report", path("report.html"));
  assert.equal(status, 3);
  assert.equal(stdout.match(/^MISSED: /gm).length, 3);
  const page = readFileSync(path("report.html"), "utf8");
  assert.equal(page.match(/<circle /g).length, 6);
  assert.match(page, /&lt;b&gt;x&lt;\/b&gt;/);
  assert.doesNotMatch(page, /<(i|b|img|script)>|NaN|inf\b/);
});

test("a bad case is named by its line before any model is read", async () => {
  for (const [line, cause] of [
    [{ prompt: "x" }, /has no check/],
    [{ prompt: "x", exact: "y", contain: "z" }, /unknown field "contain"/],
    [{ prompt: "x", regex: "(" }, /its regex is wrong/],
    [{ prompt: "x", number: "3" }, /number must be a number/],
    [{ prompt: "x", schema: { type: "word" } }, /its schema is wrong/],
    [{ prompt: "x", schema: { $ref: `file://${join(root, "package.json")}` } }, /its schema is wrong/],
    [{ prompt: "x", exact: "y", options: { max_tokens: 3 } }, /did you mean maxTokens/],
  ]) {
    const args = ["eval", "absent.gguf", "--suite", jsonl("bad.jsonl", [{ prompt: "x", exact: "y" }, line])];
    await assertFails(args, new RegExp(`bad.jsonl, line 2: .*${cause.source}`));
  }
  await assertFails(["eval", modelPath("Q4_0"), "--text", text, "--min-pass", 1], /--suite/);
  await assertFails(["eval", "absent.gguf", "--suite", join(root, "examples", "suite.jsonl")], /absent.gguf/);
});
