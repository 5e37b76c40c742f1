// Gemma 4 files with random weights, in the tensor types of a Q4_K_M file.

import { createCipheriv, hash } from "node:crypto";
import { f32, ggufHeader, i32 } from "./gguf.js";
import { weights } from "./tiny.js";

export const E4B = {
  layers: 42,
  sharedLayers: 18,
  period: 6,
  hidden: 2560,
  feedForward: 10_240,
  heads: 8,
  kvHeads: 2,
  vocabulary: 262_144,
};

/** Its per-layer table is 53 MB, and the rest 20 MB. */
export const SMALL = {
  ...E4B,
  layers: 4,
  sharedLayers: 2,
  period: 2,
  hidden: 256,
  feedForward: 256,
  heads: 1,
  kvHeads: 1,
  vocabulary: 63_000,
};

const PER_LAYER = 256;
const F32 = { id: 0, weights: 1, bytes: 4 };
/** `scales` are the bits of a block's f16 scales, by their offset. They centre its weights, within about 0.1 of zero. */
const Q4_K = { id: 12, weights: 256, bytes: 144, scales: { 0: 0x0800, 2: 0x1380 } };
const Q6_K = { id: 14, weights: 256, bytes: 210, scales: { 208: 0x0100 } };

/** A tensor repeats this many blocks. It is a prime, so that its rows differ. */
const BLOCKS = 65_537;

function randomBlocks(seed, { bytes, scales }) {
  const key = hash("sha256", seed, "buffer");
  const blocks = createCipheriv("aes-256-ctr", key, Buffer.alloc(16)).update(Buffer.alloc(BLOCKS * bytes));
  for (const [at, bits] of Object.entries(scales))
    for (let start = Number(at); start < blocks.length; start += bytes) blocks.writeUInt16LE(bits, start);
  return blocks;
}

function tensorsOf({ layers, period, hidden, feedForward, heads, kvHeads, vocabulary }) {
  const ofLayer = (layer) => {
    const size = layer % period === period - 1 ? 512 : 256;
    const finer = layer % 2 === 0 ? Q6_K : Q4_K;
    const norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"];
    return [
      ...norms.map((name) => [name, F32, hidden]),
      ["attn_q_norm", F32, size],
      ["attn_k_norm", F32, size],
      ["attn_q", Q4_K, hidden, heads * size],
      ["attn_k", Q4_K, hidden, kvHeads * size],
      ["attn_v", finer, hidden, kvHeads * size],
      ["attn_output", Q4_K, heads * size, hidden],
      ["ffn_gate", Q4_K, hidden, feedForward],
      ["ffn_up", Q4_K, hidden, feedForward],
      ["ffn_down", finer, feedForward, hidden],
      ["inp_gate", F32, hidden, PER_LAYER],
      ["proj", F32, PER_LAYER, hidden],
    ].map(([name, ...rest]) => [`blk.${layer}.${name}`, ...rest]);
  };
  return [
    ["token_embd", Q6_K, hidden, vocabulary],
    ["output_norm", F32, hidden],
    ["rope_freqs", F32, 256],
    ["per_layer_model_proj", F32, hidden, layers * PER_LAYER],
    ["per_layer_proj_norm", F32, PER_LAYER],
    ...Array.from({ length: layers }, (_, layer) => ofLayer(layer)).flat(),
    ["per_layer_token_embd", Q6_K, layers * PER_LAYER, vocabulary],
  ].map(([name, kind, ...shape]) => {
    const bytes = (shape.reduce((count, side) => count * side) / kind.weights) * kind.bytes;
    return { name: `${name}.weight`, shape, kind, type: kind.id, bytes };
  });
}

function metadataOf({ layers, sharedLayers, period, hidden, feedForward, heads, kvHeads, vocabulary }) {
  const own = {
    block_count: layers,
    context_length: 131_072,
    embedding_length: hidden,
    embedding_length_per_layer_input: PER_LAYER,
    feed_forward_length: feedForward,
    final_logit_softcapping: f32(30),
    "attention.head_count": heads,
    "attention.head_count_kv": kvHeads,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.layer_norm_rms_epsilon": f32(1e-6),
    "attention.shared_kv_layers": sharedLayers,
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": Array.from({ length: layers }, (_, at) => at % period < period - 1),
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
    "rope.freq_base": f32(1e6),
    "rope.freq_base_swa": f32(1e4),
  };
  const hex = (byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`;
  const tokens = Array.from(
    { length: vocabulary },
    (_, id) => ["<unk>", "<s>", "</s>"][id] ?? (id < 259 ? hex(id - 3) : `▁w${id}`),
  );
  return {
    "general.architecture": "gemma4",
    ...Object.fromEntries(Object.entries(own).map(([key, value]) => [`gemma4.${key}`, value])),
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": tokens.map((_, id) => i32(id < 3 ? 3 : id < 259 ? 6 : 1)),
    "tokenizer.ggml.scores": tokens.map(() => f32(0)),
  };
}

/** Yields a file in pieces. Each `seed` gives another model of the same size. */
export function* gemma4Gguf(sizes, seed = "") {
  const tensors = tensorsOf(sizes);
  yield ggufHeader(metadataOf(sizes), tensors);
  const blocks = new Map([Q4_K, Q6_K].map((kind) => [kind, randomBlocks(seed, kind)]));
  const floats = Buffer.from(weights(seed, BLOCKS, 0, 0.05).buffer);
  for (const [index, { name, shape, kind, bytes }] of tensors.entries()) {
    const source =
      shape.length === 1
        ? Buffer.from(weights(name, shape[0], 0.3, 0.1).buffer)
        : (blocks.get(kind) ?? floats);
    for (let left = bytes, start = shape.length === 1 ? 0 : 61 * index * kind.bytes; left > 0; start = 0) {
      const piece = source.subarray(start, start + left);
      yield piece;
      left -= piece.length;
    }
    yield Buffer.alloc(-bytes & 31);
  }
}
