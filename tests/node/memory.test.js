// Input that is far too large, memory that runs out, and memory that grows under other threads.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { start } from "../command/support.js";
import { tinyFile } from "../gguf.js";
import { modelPath, needs, testFiles } from "../support.js";
import { using } from "./support.js";

const HUGE = [
  ["a", 20e6],
  ["小", 7e6],
  ['say "hi"\n', 2e6],
  ["a", 3e6],
].map(([text, count]) => text.repeat(count));

async function assertGrowsLittle(model, work) {
  const before = (await model.stats()).memoryBytes;
  await work();
  const grown = (await model.stats()).memoryBytes - before;
  assert.ok(grown < 64e6, `${grown} bytes`);
}

test("a huge message is a context-overflow that costs little memory", async (t) => {
  const model = await using(t, modelPath("Q4_0"));
  await assertGrowsLittle(model, async () => {
    for (const content of HUGE) {
      const attempts = [
        model.generate(content),
        model.generate({ prompt: content }),
        model.session().generate(content),
        model.chat.completions.create({ messages: [{ role: "user", content }] }),
        ...(content.length > 5e6 ? [model.countTokens(content)] : []),
      ];
      await Promise.all(attempts.map((attempt) => assert.rejects(attempt, { code: "context-overflow" })));
    }
    // The longest word that is still tokenized.
    await assert.rejects(model.generate("a".repeat(1e6)), { message: /has \d+ tokens/ });
  });
});

test("drop-oldest leaves out a huge message, or very many, as it would any others", async (t) => {
  const model = await using(t, tinyFile(), { contextLength: 256 });
  const turn = (content) => [
    { role: "user", content },
    { role: "assistant", content: "Yes" },
  ];
  const many = Array.from({ length: 100_000 }, () => turn("Again and again")).flat();
  await assertGrowsLittle(model, async () => {
    for (const earlier of [...HUGE.map(turn), many]) {
      const system = { role: "system", content: "Hi" };
      const turns = [...earlier, ...turn("One"), turn("Two")[0]];
      const { droppedMessages, usage } = await model.generate([system, ...turns], {
        overflow: "drop-oldest",
        maxTokens: 1,
      });
      assert.ok(droppedMessages >= 2 && droppedMessages <= earlier.length);
      assert.equal(usage.promptTokens, await model.countTokens([system, ...turns.slice(droppedMessages)]));
    }
  });
});

test("a huge text to embed is refused, or truncated, and costs little memory", async (t) => {
  const model = await using(t, join(testFiles.models, "MiniLM-Q8_0.gguf"), { contextLength: 64 });
  await assertGrowsLittle(model, async () => {
    for (const text of HUGE) {
      await assert.rejects(model.embed(text), { code: "context-overflow" });
      await assert.rejects(model.embeddings.create({ input: text }), { code: "context-overflow" });
      assert.deepEqual(
        await model.embed(text, { truncate: true }),
        await model.embed(text.slice(0, 1000), { truncate: true }),
      );
    }
  });
});

for (const threads of [1, 2]) {
  test(`an allocation that fails is out-of-memory, with ${threads} thread(s)`, async () => {
    const script = `
      import { load } from "minnow-llm";
      const model = await load(${JSON.stringify(tinyFile())}, { threads: ${threads} });
      console.log(model.info.threads, await model.tokenize("a".repeat(1e8)).catch(({ code }) => code));`;
    const { stdout, stderr } = await start(process.execPath, [
      "--wasm-max-mem-pages=4096",
      "--input-type=module",
      "--eval",
      script,
    ]);
    assert.equal(stdout, `${threads} out-of-memory\n`, stderr);
  });
}

/** Prints whether `memory.fill` traps in a thread after another has grown the memory. */
const FAULT = `
  const bytes = "0061736d0100000001040160000002100103656e76066d656d6f727902030102030201000708010466696c6c00000a0f010d004180800441004101fc0b000b";
  const memory = new WebAssembly.Memory({ initial: 1, maximum: 2, shared: true });
  const worker = new (require("node:worker_threads").Worker)(\`
    const { parentPort, workerData: memory } = require("node:worker_threads");
    const { fill } = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from("\${bytes}", "hex")), { env: { memory } }).exports;
    parentPort.on("message", () => { try { fill(); parentPort.postMessage("sound"); } catch { parentPort.postMessage("traps"); } });
    parentPort.postMessage("started");\`, { eval: true, workerData: memory });
  worker.on("message", (said) => said === "started" ? worker.postMessage(memory.grow(1)) : process.exit(console.log(said)));`;

test(
  "helper threads work in a JavaScriptCore that has Safari 26.2's memory growth bug",
  needs(existsSync(testFiles.bun), "Bun, from npm"),
  async () => {
    const bun = (script) => start(testFiles.bun, ["--eval", script], "", { DO_NOT_TRACK: "1" });
    const fault = await bun(FAULT);
    assert.equal(fault.stdout, "traps\n", fault.stderr);
    const { stdout, stderr } = await bun(`
    const { load } = await import("./dist/index.js");
    const model = await load(${JSON.stringify(modelPath("Q4_0"))}, { threads: 3 });
    const { text } = await model.generate("Fish swim. ".repeat(70) + "What is the capital of France?", { temperature: 0, maxTokens: 12 });
    console.log(model.info.threads + text);
    process.exit();`);
    assert.match(stdout, /^3.*Paris/, stderr);
  },
);
