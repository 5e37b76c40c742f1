// `npm run bench:image -- [MODEL PROJECTOR] [--rounds N] [--threads N]`
//
// SmolVLM's time to the first token for one 512-pixel tile, in a tab and in native llama.cpp, which take turns.

import { existsSync, mkdirSync, statSync } from "node:fs";
import { join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { rendererBytes, waitUntilQuiet } from "./bench/chromium.js";
import { markdownTable, median, show } from "./bench/compare.js";
import { runWithLlamaCpp } from "./bench/native.js";
import { withBlankPage } from "./lib/blank-page.js";
import { buildCommand, buildPackage, prepare } from "./lib/build.js";
import { modelFolder } from "./lib/models.js";
import { fail, run } from "./lib/shell.js";

const NAME = "SmolVLM-256M-Instruct";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { rounds: { type: "string", default: "5" }, threads: { type: "string", default: "2" } },
});
const [rounds = 0, threads = 0] = [values.rounds, values.threads].map(Number);
if (![rounds, threads].every((count) => Number.isInteger(count) && count > 0))
  fail("--rounds and --threads must be whole numbers, 1 or more");
if (![0, 2].includes(positionals.length)) fail("name both a model and its projector, or neither");

prepare();
await buildPackage();
const [
  model = join(modelFolder, `${NAME}-Q8_0.gguf`),
  projector = join(modelFolder, `mmproj-${NAME}-Q8_0.gguf`),
] = positionals.map((file) => resolve(file));
if (positionals.length === 0 && !existsSync(projector)) {
  mkdirSync(modelFolder, { recursive: true });
  const outputs = ["-o", model, "--projector", projector];
  run(buildCommand(), ["convert", `hf:HuggingFaceTB/${NAME}`, "--type", "Q8_0", ...outputs]);
}

/** @param {{ urls: string[], threads: number }} trial */
async function start({ urls: [url, projector], threads }) {
  const { load } = await import(`${location.origin}/dist/index.js`);
  Object.assign(globalThis, { model: await load(url, { projector, backend: "cpu", threads }) });
}

/** Each picture is new, so nothing of it is cached. */
async function ask() {
  const model = Reflect.get(globalThis, "model");
  const image = new ImageData(512, 512);
  image.data.set(image.data.map((_, at) => (at % 4 === 3 ? 255 : 256 * Math.random())));
  const content = [
    { type: "image", image },
    { type: "text", text: "What is this?" },
  ];
  const began = performance.now();
  const { usage } = await model.generate([{ role: "user", content }], { maxTokens: 1, imageTokens: 64 });
  return {
    ms: performance.now() - began,
    tokens: usage.promptTokens,
    cacheBytes: (await model.stats()).cacheBytes,
  };
}

await withBlankPage([model, projector], async (page, urls) => {
  await waitUntilQuiet(page);
  const idle = await rendererBytes(page, "VmRSS");
  await page.evaluate(start, { urls, threads });
  const runs = [];
  for (let round = 0; round < rounds; round++) {
    await waitUntilQuiet(page);
    const ours = await page.evaluate(ask);
    await waitUntilQuiet(page);
    runs.push({ ...ours, theirs: runWithLlamaCpp("llama_cpp_image.py", [model, projector, threads]) });
  }
  const peak = (await rendererBytes(page, "VmHWM")) - idle;
  const { tokens = 0, cacheBytes = 0 } = runs.at(-1) ?? {};
  const fileBytes = statSync(model).size + statSync(projector).size;
  const rows = runs.map(({ ms, theirs }, round) => [
    `${round + 1}`,
    show(ms, 0),
    show(theirs, 0),
    show(ms / theirs, 2, "x"),
  ]);
  console.log(`Milliseconds to the first token after ${tokens} prompt tokens, on ${threads} thread(s).\n`);
  console.log(markdownTable(["Round", "Minnow in a tab", "llama.cpp", "Ratio"], rows));
  console.log(`\nThe median ratio is ${show(median(runs.map(({ ms, theirs }) => ms / theirs)), 2)}.`);
  const [megabytes, files, cache] = [peak, fileBytes, cacheBytes].map((bytes) => show(bytes / 1e6, 0));
  console.log(`Peak memory is ${megabytes} MB, with ${files} MB of files and a KV cache of ${cache} MB.`);
});
