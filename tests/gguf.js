// A tiny Llama in GGUF, written here and not by Minnow's converter, with any key or tensor changed.
//
// Its bytes must never change: the fixtures in `stored/` were made with them.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { scratchFolder } from "./support.js";
import { weights } from "./tiny.js";

const ALIGNMENT = 32;
const NORMAL = 1;
const UNKNOWN = 2;
const CONTROL = 3;
const BYTE = 6;
export const USER_DEFINED = 4;
/** The id of the first of `extraTokens`. */
export const FIRST_EXTRA = 260;

export const TEMPLATE =
  "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n";

const typed = (type, Numbers) => (value) => ({ type, bytes: Buffer.from(Numbers.of(value).buffer) });
const u32 = typed(4, Uint32Array);
const u64 = typed(10, BigUint64Array);
export const i32 = typed(5, Int32Array);
export const f32 = typed(6, Float32Array);

function encode(value) {
  if (typeof value === "number") return u32(value);
  if (typeof value === "boolean") return { type: 7, bytes: Buffer.of(value) };
  if (typeof value === "string")
    return {
      type: 8,
      bytes: Buffer.concat([u64(BigInt(Buffer.byteLength(value))).bytes, Buffer.from(value)]),
    };
  if (!Array.isArray(value)) return value;
  const items = value.map(encode);
  const head = [u32(items[0].type), u64(BigInt(items.length))];
  return { type: 9, bytes: Buffer.concat([...head, ...items].map(({ bytes }) => bytes)) };
}

const padded = (bytes) => Buffer.concat([bytes, Buffer.alloc(-bytes.length & (ALIGNMENT - 1))]);

/** `tensors` lists each one's name, shape, GGUF type and size in bytes. Their data follows in that order, padded. */
export function ggufHeader(metadata, tensors) {
  const fields = Object.entries(metadata).filter(([, value]) => value !== undefined);
  const head = [u32(0x46554747), u32(3), u64(BigInt(tensors.length)), u64(BigInt(fields.length))];
  for (const [key, value] of fields) head.push(encode(key), u32(encode(value).type), encode(value));
  let offset = 0;
  for (const { name, shape, type, bytes } of tensors) {
    head.push(
      encode(name),
      u32(shape.length),
      ...shape.map((side) => u64(BigInt(side))),
      u32(type),
      u64(BigInt(offset)),
    );
    offset += Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
  }
  return padded(Buffer.concat(head.map(({ bytes }) => bytes)));
}

/** `tensors` maps a name to its shape and its floats. */
export function writeGguf(metadata, tensors) {
  const listed = [...tensors].map(([name, { shape, values }]) => ({
    name,
    shape,
    type: 0,
    bytes: values.buffer.byteLength,
  }));
  const data = [...tensors.values()].map(({ values }) => padded(Buffer.from(values.buffer)));
  return Buffer.concat([ggufHeader(metadata, listed), ...data]);
}

/**
 * Builds a tiny GGUF file. `metadata` overrides the default keys, and `edit` may change the tensors. Each
 * `seed` gives a different model of the same size, and each unit of `hidden` adds 384 bytes. `extraTokens`
 * are pairs of a text and a token type.
 */
export function tinyGguf({
  architecture = "llama",
  seed = "",
  hidden = 32,
  metadata,
  extraTokens = [],
  edit,
} = {}) {
  const hex = (byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`;
  const tokens = [
    ["<unk>", UNKNOWN],
    ["<s>", CONTROL],
    ["</s>", CONTROL],
    ...Array.from({ length: 256 }, (_, byte) => [hex(byte), BYTE]),
    ["▁", NORMAL],
    ...extraTokens,
  ];
  const shapes = {
    token_embd: [32, tokens.length],
    output_norm: [32],
    "blk.0.attn_norm": [32],
    ...Object.fromEntries(["q", "k", "v", "output"].map((name) => [`blk.0.attn_${name}`, [32, 32]])),
    "blk.0.ffn_norm": [32],
    "blk.0.ffn_gate": [32, hidden],
    "blk.0.ffn_up": [32, hidden],
    "blk.0.ffn_down": [hidden, 32],
  };
  const tensors = new Map();
  for (const [name, shape] of Object.entries(shapes)) {
    const [columns, rows] = shape;
    const values = rows
      ? weights(seed + name, columns * rows, 0, 2 / Math.sqrt(columns))
      : weights(name, columns, 1, 0.2);
    tensors.set(`${name}.weight`, { shape, values });
  }
  edit?.(tensors);
  const own = {
    block_count: 1,
    context_length: 4096,
    embedding_length: 32,
    feed_forward_length: hidden,
    "attention.head_count": 2,
    "attention.layer_norm_rms_epsilon": f32(1e-5),
  };
  return writeGguf(
    {
      "general.architecture": architecture,
      ...Object.fromEntries(Object.entries(own).map(([key, value]) => [`${architecture}.${key}`, value])),
      "tokenizer.ggml.model": "llama",
      "tokenizer.ggml.tokens": tokens.map(([text]) => text),
      "tokenizer.ggml.token_type": tokens.map(([, type]) => i32(type)),
      "tokenizer.ggml.scores": tokens.map(() => f32(0)),
      "tokenizer.ggml.add_space_prefix": false,
      "tokenizer.chat_template": TEMPLATE,
      ...metadata,
    },
    tensors,
  );
}

/** Writes `tinyGguf(options)` to a scratch file, and returns its path. */
export function tinyFile(options) {
  const path = join(scratchFolder(), "model.gguf");
  writeFileSync(path, tinyGguf(options));
  return path;
}
