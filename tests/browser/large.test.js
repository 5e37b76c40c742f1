// Files around and over 4 GB. Each is a small model whose vocabulary is padded with rows of zeros, which a blob repeats
// without storing them. The layers come after those rows, so a wrong offset gives a wrong answer.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { pipeline, Readable } from "node:stream";
import { test } from "node:test";
import { rendererBytes, waitUntilQuiet } from "../../scripts/bench/chromium.js";
import { minnowJson } from "../command/support.js";
import { E4B, gemma4Gguf } from "../gemma4.js";
import { isLarge } from "../support.js";
import { convertTiny } from "../tiny.js";
import { openPage } from "./support.js";

const WIDTH = 512;
const needsMemory = {
  skip: !isLarge && "it needs minutes and 12 GB of memory: set MINNOW_TEST_LARGE=1",
};

const matrices = (shapes) => shapes.map((shape) => [`model.layers.#.${shape} 0 0.08`, "0"]);
const small = convertTiny({
  config: { model_type: "llama", hidden_size: WIDTH, num_hidden_layers: 1, num_key_value_heads: 4 },
  tensors: Object.fromEntries([
    ["model.embed_tokens.weight 64x512 0 1", "0"],
    ["lm_head.weight 64x512 0 0.2", "0"],
    ["model.norm.weight 512 1 0.5", "0"],
    ...["input", "post_attention"].map((name) => [`model.layers.#.${name}_layernorm.weight 512 1 0.5`, "0"]),
    ...matrices([..."qkvo"].map((name) => `self_attn.${name}_proj.weight 512x512`)),
    ...matrices(["mlp.gate_proj.weight 96x512", "mlp.up_proj.weight 96x512", "mlp.down_proj.weight 512x96"]),
  ]),
});
const { tensors } = await minnowJson("inspect", small);

/** The parts of a file, where a number stands for that many zero bytes. `gap` is padding after the header. */
function padded({ gigabytes = 0, gap = 0 }) {
  const file = readFileSync(small);
  const header = file.subarray(0, Math.min(...tensors.map(({ offset }) => offset)));
  const rows = Math.max(64, Math.round((gigabytes * 1e9) / (2 * 4 * WIDTH)));
  const isPadded = ({ name }) => ["token_embd.weight", "output.weight"].includes(name);
  const parts = [gap];
  let end = gap;
  for (const tensor of tensors.toSorted((a, b) => isPadded(b) - isPadded(a))) {
    const { name, shape, offset, bytes } = tensor;
    const sides = header.indexOf(`\0\0\0\0${name}`) + 4 + name.length + 4;
    const padding = isPadded(tensor) ? (rows - 64) * 4 * WIDTH : 0;
    if (padding > 0) header.writeBigUInt64LE(BigInt(rows), sides + 8);
    header.writeBigUInt64LE(BigInt(end), sides + 8 * shape.length + 4);
    parts.push(file.subarray(offset, offset + bytes).toString("base64"), padding);
    end += bytes + padding;
  }
  return [header.toString("base64"), ...parts];
}

/** Runs in the page. Returns the chosen tokens, and each one's lead over the next best. */
async function tell([parts, options]) {
  const zeros = new Blob([new Uint8Array(1 << 24)]);
  const toBlobs = (part) =>
    typeof part === "string"
      ? Uint8Array.fromBase64(part)
      : [...Array(Math.floor(part / zeros.size)).fill(zeros), zeros.slice(0, part % zeros.size)];
  try {
    const model = await load(new Blob(parts.flatMap(toBlobs)), { contextLength: 64, ...options });
    const reply = await model.generate(
      { tokens: [9, 40, 21] },
      { temperature: 0, maxTokens: 2, logprobs: 2 },
    );
    await model.dispose();
    const leads = reply.logprobs.map(({ top }) => top[0].logprob - top[1].logprob);
    return { backend: model.info.backend, tokens: reply.tokens, leads };
  } catch (error) {
    return `${error.code}: ${error.message}`;
  }
}

async function assertUnchanged(page, size, backend) {
  const expected = await page.evaluate(tell, [padded({}), { backend: "cpu" }]);
  const found = await page.evaluate(tell, [padded(size), { backend }]);
  assert.deepEqual([found.backend, found.tokens], [backend, expected.tokens], JSON.stringify(found));
  assert.equal(expected.leads.length, 2);
  for (const [index, lead] of expected.leads.entries()) assert.ok(Math.abs(found.leads[index] - lead) < 0.01);
}

test("a download of 1 GB takes under 64 MB of memory", needsMemory, async (t) => {
  const zeros = Buffer.alloc(1 << 20);
  function* chunks() {
    for (const part of padded({ gigabytes: 1 })) {
      if (typeof part === "string") yield Buffer.from(part, "base64");
      else for (let left = part; left > 0; left -= zeros.length) yield zeros.subarray(0, left);
    }
  }
  const intercept = (request, response) =>
    request.url === "/large" && !!pipeline(Readable.from(chunks()), response, () => {});
  const { page } = await openPage(t, { intercept });
  await waitUntilQuiet(page);
  const idle = await rendererBytes(page, "VmRSS");
  assert.ok((await page.evaluate(() => store.prefetch("/large"))).bytes > 1e9);
  const growth = (await rendererBytes(page, "VmHWM")) - idle;
  t.diagnostic(`the renderers grew by ${Math.round(growth / 1e6)} MB`);
  assert.ok(growth < 64e6);
});

test("weights past the first 4 GiB of a file are found", async (t) => {
  await assertUnchanged((await openPage(t)).page, { gap: 2 ** 32 + 2 ** 20 }, "cpu");
});

test("the CPU refuses 4.5 GB at once, and the next load works", async (t) => {
  const { page } = await openPage(t);
  assert.match(await page.evaluate(tell, [padded({ gigabytes: 4.5 }), {}]), /^out-of-memory: .*4 GiB/);
  await assertUnchanged(page, { gigabytes: 0.01 }, "cpu");
});

for (const isolated of [true, false]) {
  test(`the CPU runs 4.0 GB ${isolated ? "with" : "without"} threads`, needsMemory, async (t) => {
    await assertUnchanged((await openPage(t, { isolated })).page, { gigabytes: 4 }, "cpu");
  });
}

test(
  "the CPU runs Gemma 4 E4B's shapes at Q4_K_M, in the memory that inspect gives",
  needsMemory,
  async (t) => {
    const intercept = (request, response) =>
      request.url === "/e4b" && !!pipeline(Readable.from(gemma4Gguf(E4B)), response, () => {});
    const { page } = await openPage(t, { intercept });
    const { estimate, info, reply, stats } = await page.evaluate(async () => {
      const estimate = await inspect("/e4b");
      const model = await load("/e4b");
      const options = { temperature: 0, maxTokens: 4, ignoreEos: true, logprobs: 1 };
      const reply = await model.generate({ tokens: [1, 262_143, 150_000, 300] }, options);
      return { estimate, info: model.info, reply, stats: await model.stats() };
    });
    t.diagnostic(
      `a file of ${estimate.downloadBytes} bytes takes ${stats.memoryBytes} of an estimated ${estimate.memoryBytes}`,
    );
    assert.deepEqual(
      [estimate.fits, info.backend, info.contextLength],
      [true, "cpu", estimate.contextLength],
    );
    assert.ok(estimate.downloadBytes > 5e9 && stats.memoryBytes < estimate.memoryBytes);
    assert.equal(reply.logprobs.filter(({ logprob }) => Number.isFinite(logprob)).length, 4);
  },
);

test("the GPU runs 4.5 GB", needsMemory, async (t) => {
  await assertUnchanged((await openPage(t, { withGpu: true })).page, { gigabytes: 4.5 }, "webgpu");
});
