// The tiny model of each architecture in `recorded/architectures.json`, made with `minnow convert`.

import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { crc32 } from "node:zlib";
import { recorded, scratchFolder, testFiles } from "./support.js";

export const tiny = recorded("architectures.json");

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

function safetensors(tensors) {
  const header = {};
  const data = [];
  let end = 0;
  for (const [description, layers] of Object.entries(tensors)) {
    const [pattern, sides, centre, spread] = description.split(" ");
    const shape = sides.split("x").map(Number);
    const count = shape.reduce((product, side) => product * side);
    for (const name of Array.from(layers, (layer) => pattern.replace("#", layer))) {
      header[name] = { dtype: "F32", shape, data_offsets: [end, end + 4 * count] };
      data.push(Buffer.from(weights(name, count, Number(centre), Number(spread)).buffer));
      end += 4 * count;
    }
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
