// Runs in Deno for ARM, under an emulator: the matmul checks of a wasm module, and then a model through the package.

import { readFileSync } from "node:fs";
import { argv } from "node:process";
import { load } from "../../dist/index.js";

const [kernels, file] = argv.slice(2);
const { exports } = (await WebAssembly.instantiate(readFileSync(kernels))).instance;
const address = exports.run_matmul_checks() >>> 0;
const bytes = new Uint8Array(exports.memory.buffer, address);
const report = new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));

const model = await load(file, { threads: 1 });
const options = { temperature: 0, maxTokens: 2, logprobs: 0 };
const { logprobs } = await model.generate({ prompt: "The capital of France is" }, options);
console.log(JSON.stringify({ report, simd: model.info.simd, logprobs }));
await model.dispose();
