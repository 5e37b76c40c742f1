// Rewrites a Whisper GGUF file in whisper.cpp's older format, so that both can run the same weights.
// tests/command/whisper-files.test.js checks the result against what whisper.cpp's own tools write.

import { readFileSync } from "node:fs";
import { attempt, fail } from "./shell.js";

const MAGIC = 0x67676d6c;
const FFT_BINS = 201;
/** @type {Record<string, number>} */
const TENSOR_TYPES = { F32: 0, F16: 1, Q8_0: 8 };
/** By GGUF's `general.file_type`. The thousands are the version of the block layouts. */
const FILE_TYPES = /** @type {Record<number, number>} */ ({ 1: 1, 7: 2007 });

/** @param {number[]} values */
const numbers = (...values) => Buffer.from(Uint32Array.from(values).buffer);

/**
 * Triangles of equal area from 0 to 8 kHz on Slaney's mel scale, which is linear up to 1 kHz.
 * @param {number} count
 */
function melFilters(count) {
  const step = Math.log(6.4) / 27;
  const edge = (/** @type {number} */ index) => {
    const mel = ((15 + Math.log(8) / step) * index) / (count + 1);
    return mel < 15 ? (1000 * mel) / 15 : 1000 * Math.exp(step * (mel - 15));
  };
  const weights = Float32Array.from({ length: count * FFT_BINS }, (_, at) => {
    const [low = 0, peak = 0, high = 0] = [0, 1, 2].map((side) => edge(Math.floor(at / FFT_BINS) + side));
    const hertz = 40 * (at % FFT_BINS);
    const height = Math.min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
    return (2 * Math.max(0, height)) / (high - low);
  });
  return Buffer.concat([numbers(count, FFT_BINS), Buffer.from(weights.buffer)]);
}

/**
 * The first `count` tokens, as bytes. GGUF spells a byte that is not printable as a character from U+0100 on.
 * @param {Buffer} file
 * @param {number} count
 */
function vocabulary(file, count) {
  const isUnprintable = (/** @type {number} */ byte) =>
    byte < 33 || (byte > 126 && byte < 161) || byte === 173;
  const unprintable = [...Array(256).keys()].filter(isUnprintable);
  const toByte = (/** @type {string} */ letter) =>
    unprintable[letter.charCodeAt(0) - 256] ?? letter.charCodeAt(0);
  const key = "tokenizer.ggml.tokens";
  let at = file.indexOf(key) + key.length + 16;
  const tokens = Array.from({ length: count }, () => {
    const start = at + 8;
    at = start + file.readUInt32LE(at);
    const bytes = Buffer.from([...file.toString("utf8", start, at)].map(toByte));
    return [numbers(bytes.length), bytes];
  });
  return Buffer.concat([numbers(count), ...tokens.flat()]);
}

/**
 * A model's modules, in transformers' order.
 * @param {Record<string, number>} metadata
 */
function modules(metadata) {
  /** @type {(side: string, layers: number | undefined, attentions: string[]) => string[]} */
  const blocks = (side, layers, attentions) => {
    const parts = attentions.flatMap((name) =>
      [".key", ".value", ".query", ".out", "_ln"].map((end) => name + end),
    );
    return [...Array(layers).keys()].flatMap((layer) =>
      [...parts, "mlp.0", "mlp.2", "mlp_ln"].map((part) => `${side}.blocks.${layer}.${part}`),
    );
  };
  return [
    ...["encoder.conv1", "encoder.conv2", "encoder.positional_embedding"],
    ...blocks("encoder", metadata["whisper.encoder.block_count"], ["attn"]),
    ...["encoder.ln_post", "decoder.token_embedding", "decoder.positional_embedding"],
    ...blocks("decoder", metadata["whisper.block_count"], ["attn", "cross_attn"]),
    "decoder.ln",
  ];
}

/**
 * Gives the bytes of a `ggml-*.bin` file.
 * @param {string} command The `minnow` command.
 * @param {string} path What `minnow convert` wrote, in F16 or Q8_0.
 */
export function toGgml(command, path) {
  const file = readFileSync(path);
  const report = JSON.parse(attempt(command, ["inspect", path, "--json"]) ?? fail(`cannot inspect ${path}`));
  /** @type {{ name: string, type: string, shape: number[], offset: number, bytes: number }[]} */
  const tensors = report.tensors;
  const { metadata } = report;
  const sizes = ["whisper.encoder", "whisper"].flatMap((side) => [
    metadata[`${side}.context_length`],
    metadata["whisper.embedding_length"],
    metadata[`${side}.attention.head_count`],
    metadata[`${side}.block_count`],
  ]);
  const melBins = metadata["whisper.encoder.mel_bins"];
  const fileType = FILE_TYPES[metadata["general.file_type"]] ?? fail(`${path} is neither F16 nor Q8_0`);
  const records = modules(metadata)
    .flatMap((module) => ["", ".weight", ".bias"].map((end) => module + end))
    .flatMap((name) => tensors.filter((tensor) => tensor.name === name))
    .flatMap(({ name, type, shape, offset, bytes }) => {
      const stored = /conv\d\.bias$/.test(name) ? [1, ...shape] : shape;
      const description = numbers(stored.length, name.length, TENSOR_TYPES[type] ?? -1, ...stored);
      return [description, Buffer.from(name), file.subarray(offset, offset + bytes)];
    });
  return Buffer.concat([
    numbers(MAGIC, metadata["tokenizer.ggml.tokens"].length, ...sizes, melBins, fileType),
    melFilters(melBins),
    vocabulary(file, metadata["tokenizer.ggml.eos_token_id"] + 1),
    ...records,
  ]);
}
