// `npm run bench:embedding -- [--rounds N] [--threads N]`
//
// all-MiniLM-L6-v2 at eight bits, in Minnow and in transformers.js, which take turns in one Chromium.

import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { parseArgs } from "node:util";
import { waitUntilQuiet } from "./bench/chromium.js";
import { median } from "./bench/compare.js";
import { withBlankPage } from "./lib/blank-page.js";
import { buildCommand, buildPackage, prepare } from "./lib/build.js";
import { modelFolder } from "./lib/models.js";
import { cacheFolder, fail, npm, root, run } from "./lib/shell.js";

const TRANSFORMERS_JS = "4.3.2";
const ONNX_MODEL = "Xenova/all-MiniLM-L6-v2";
const ONNX_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model_quantized.onnx"];
const TEXTS = 500;

const { values } = parseArgs({
  options: { rounds: { type: "string", default: "5" }, threads: { type: "string", default: "2" } },
});
const [rounds = 0, threads = 0] = [values.rounds, values.threads].map(Number);
if (![rounds, threads].every((count) => Number.isInteger(count) && count > 0))
  fail("--rounds and --threads must be whole numbers, 1 or more");

prepare();
await buildPackage();
const file = join(modelFolder, "all-MiniLM-L6-v2-Q8_0.gguf");
mkdirSync(modelFolder, { recursive: true });
if (!existsSync(file))
  run(buildCommand(), ["convert", "hf:sentence-transformers/all-MiniLM-L6-v2", "--type", "Q8_0", "-o", file]);

const peerFolder = join(cacheFolder, `transformers-js-${TRANSFORMERS_JS}`);
if (!existsSync(peerFolder))
  npm([
    "install",
    "--ignore-scripts",
    "--prefix",
    peerFolder,
    `@huggingface/transformers@${TRANSFORMERS_JS}`,
  ]);
for (const name of ONNX_FILES) {
  const path = join(peerFolder, ONNX_MODEL, name);
  if (existsSync(path)) continue;
  const response = await fetch(`https://huggingface.co/${ONNX_MODEL}/resolve/main/${name}`);
  if (!response.ok) fail(`the hub answered ${response.status} for ${name}`);
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, new Uint8Array(await response.arrayBuffer()));
}

// Runs of 6 to 20 words, from a text that does not change.
const words = readFileSync(join(root, "LICENSE-APACHE"), "utf8").trim().split(/\s+/);
const texts = Array.from({ length: TEXTS }, (_, index) =>
  words.slice(3 * index, 3 * index + 6 + ((7 * index) % 15)).join(" "),
);

/** @param {{ url: string, name: string, texts: string[], rounds: number, threads: number }} trial */
async function measure({ url, name, texts, rounds, threads }) {
  const modules = ["/dist/index.js", "/peer/node_modules/@huggingface/transformers/dist/transformers.js"];
  const [{ load }, { env, pipeline }] = await Promise.all(modules.map((module) => import(module)));
  Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, localModelPath: "/peer/" });
  const runtime = "/peer/node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify";
  const wasmPaths = { mjs: `${runtime}.mjs`, wasm: `${runtime}.wasm` };
  Object.assign(env.backends.onnx.wasm, { numThreads: threads, wasmPaths });
  const extract = await pipeline("feature-extraction", name, { dtype: "q8", device: "wasm" });
  const model = await load(url, { backend: "cpu", threads });

  /** @type {(list: string[], size: number) => Promise<number[][]>} */
  const inBatches = async (list, size) => {
    const vectors = [];
    for (let first = 0; first < list.length; first += size) {
      const batch = await extract(list.slice(first, first + size), { pooling: "mean", normalize: true });
      vectors.push(...batch.tolist());
    }
    return vectors;
  };
  // transformers.js pads a batch to its longest text, so sorting by length suits it best.
  const sorted = [...texts].sort((a, b) => a.length - b.length);
  /** @type {Record<string, () => Promise<number[][]>>} */
  const ways = {
    Minnow: () => model.embed(texts),
    "transformers.js, one call": () => inBatches(texts, texts.length),
    "transformers.js, sorted batches of 32": () => inBatches(sorted, 32),
    "transformers.js, sorted batches of 8": () => inBatches(sorted, 8),
  };
  const results = Object.keys(ways).map((way) => ({ way, rates: /** @type {number[]} */ ([]) }));
  // The first round warms each up.
  for (let round = 0; round <= rounds; round++) {
    for (const { way, rates } of results) {
      await new Promise((resolve) => setTimeout(resolve, 300));
      const start = performance.now();
      await ways[way]?.();
      if (round > 0) rates.push((1000 * texts.length) / (performance.now() - start));
    }
  }
  const [[ours], [theirs = []]] = [
    await model.embed(texts.slice(0, 1)),
    await inBatches(texts.slice(0, 1), 1),
  ];
  return { results, cosine: theirs.reduce((sum, x, at) => sum + x * ours[at], 0) };
}

await withBlankPage(
  [file],
  async (page, [url = ""]) => {
    await waitUntilQuiet(page);
    const { results, cosine } = await page.evaluate(measure, {
      url,
      name: ONNX_MODEL,
      texts,
      rounds,
      threads,
    });
    console.log(
      `Medians of ${rounds} round(s), on ${threads} thread(s). The two agree to a cosine of ${cosine.toFixed(3)}.\n`,
    );
    console.log("| Runtime | Texts a second | Minnow's ratio to it |\n| --- | --- | --- |");
    for (const { way, rates } of results) {
      const ratio = median(rates.map((rate, round) => (results[0]?.rates[round] ?? 0) / rate));
      console.log(`| ${way} | ${median(rates).toFixed(0)} | ${ratio.toFixed(2)} |`);
    }
  },
  { "/peer/": peerFolder },
);
