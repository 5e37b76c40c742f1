// The tiny model of each architecture: those in `recorded/architectures.json`, made with `minnow convert`, and
// those in `recorded/gguf_files.json`, as llama.cpp's converter wrote them.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { crc32, inflateSync } from "node:zlib";
import { recorded, scratchFolder, testFiles } from "./support.js";

export const tiny = recorded("architectures.json");
export const ggufFiles = recorded("gguf_files.json").models;

/** Deterministic pseudo-random weights, identical to those of the recording script. */
export function weights(name, count, centre, spread) {
  const seed = crc32(name);
  return Float32Array.from({ length: count }, (_, index) => {
    let bits = Math.imul(index, 0x9e3779b9) + seed;
    bits = Math.imul(bits ^ (bits >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return centre + spread * ((bits >>> 8) / 2 ** 23 - 1);
  });
}

/** Each of the tensors that a recording script has listed. */
function listed(tensors) {
  return Object.entries(tensors).flatMap(([description, layers]) => {
    const [pattern, sides, centre, spread] = description.split(" ");
    const shape = sides.split("x").map(Number);
    const count = shape.reduce((product, side) => product * side);
    return Array.from(layers, (layer) => {
      const name = pattern.replace("#", layer);
      return { name, shape, bytes: Buffer.from(weights(name, count, Number(centre), Number(spread)).buffer) };
    });
  });
}

/** Gives the bytes of one of `ggufFiles`. */
export function rebuildGguf({ header, tensors, sha256 }) {
  const head = inflateSync(Buffer.from(header, "base64"));
  // The tensors are in the order of their names in the header, where each follows its length.
  const place = ({ name }) =>
    head.indexOf(
      Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(name.length)).buffer), Buffer.from(name)]),
    );
  const ordered = listed(tensors).sort((a, b) => place(a) - place(b));
  const file = Buffer.concat([
    head,
    ...ordered.flatMap(({ bytes }) => [bytes, Buffer.alloc(-bytes.length & 31)]),
  ]);
  assert.equal(createHash("sha256").update(file).digest("hex"), sha256);
  return file;
}

function safetensors(tensors) {
  const header = {};
  const data = [];
  let end = 0;
  for (const { name, shape, bytes } of listed(tensors)) {
    header[name] = { dtype: "F32", shape, data_offsets: [end, end + bytes.length] };
    data.push(bytes);
    end += bytes.length;
  }
  const text = Buffer.from(JSON.stringify(header));
  return Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer), text, ...data]);
}

/** Converts a folder with these files to an F32 GGUF file, and returns its path. */
function convert(files, ...more) {
  const folder = scratchFolder();
  for (const [name, content] of Object.entries(files))
    writeFileSync(join(folder, name), Buffer.isBuffer(content) ? content : JSON.stringify(content));
  const file = join(folder, "model.gguf");
  execFileSync(testFiles.command, ["convert", folder, "-o", file, "--type", "f32", ...more], {
    stdio: "pipe",
  });
  return file;
}

/** Takes one of `tiny.models`, or something like it. */
export function convertTiny({ config, tensors }, otherFiles) {
  return convert({
    ...otherFiles,
    "config.json": { ...tiny.common, ...config },
    "tokenizer.json": tiny.tokenizer,
    "model.safetensors": safetensors(tensors),
  });
}

export function convertTinyAdapter(name) {
  const { settings, tensors } = recorded("adapters.json").adapters[name];
  const files = { "adapter_config.json": settings, "adapter_model.safetensors": safetensors(tensors) };
  return convert(files, "--base", dirname(convertTiny(tiny.models[name])));
}
