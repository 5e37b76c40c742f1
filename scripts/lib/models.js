// Makes the models that the playground and the tests use.

import { existsSync, mkdirSync, renameSync } from "node:fs";
import { join } from "node:path";
import { buildConverter } from "./build.js";
import { attempt, cacheFolder, fail, run } from "./shell.js";
import { condaInstall } from "./toolchain.js";

const LLAMA_CPP_BUILD = "9222";

export const llamaFolder = join(cacheFolder, `llama.cpp-${LLAMA_CPP_BUILD}`);
export const modelFolder = join(cacheFolder, "models");

/** @type {(size: string, type: string) => string} */
const fileName = (size, type) => `SmolLM2-${size}-Instruct-${type}.gguf`;

/**
 * Downloads and converts a SmolLM2 checkpoint, unless that was done. Gives the file's path.
 * @param {string} command The `minnow` command.
 * @param {string} size
 * @param {string} type
 * @param {string} [folder]
 */
export function convertSmolLM2(command, size, type, folder = modelFolder) {
  const file = join(folder, fileName(size, type));
  mkdirSync(folder, { recursive: true });
  if (!existsSync(file))
    run(command, ["convert", `hf:HuggingFaceTB/SmolLM2-${size}-Instruct`, "--type", type, "--output", file]);
  return file;
}

/** Builds the converter only if the model is missing. */
export function makePlaygroundModel() {
  if (!existsSync(join(modelFolder, fileName("360M", "Q8_0"))))
    convertSmolLM2(buildConverter(), "360M", "Q8_0");
}

/**
 * Runs one of llama.cpp's tools, after installing them. Returns false if they cannot be installed.
 * @param {string} tool
 * @param {string[]} args
 */
export function runLlamaTool(tool, args) {
  if (!existsSync(llamaFolder) && !condaInstall(llamaFolder, [`llama.cpp=${LLAMA_CPP_BUILD}=cpu*`]))
    return false;
  return (
    attempt(join(llamaFolder, "bin", tool), args) !== undefined ||
    fail(`\`${tool} ${args.join(" ")}\` failed`)
  );
}

/**
 * Gives the path of a quantised copy of an F16 file, or `undefined` without llama.cpp.
 * @param {string} source
 * @param {string} type
 */
export function quantiseWithLlamaCpp(source, type) {
  const file = source.replace(/F16\.gguf$/, `${type}.gguf`);
  if (existsSync(file)) return file;
  if (!runLlamaTool("llama-quantize", [source, `${file}.part`, type])) return undefined;
  renameSync(`${file}.part`, file);
  return file;
}

/**
 * Gives the path of a SmolLM2 in Q4_K_M.
 * @param {string} command The `minnow` command.
 * @param {string} size
 */
export function quantisedSmolLM2(command, size) {
  return (
    quantiseWithLlamaCpp(convertSmolLM2(command, size, "F16"), "Q4_K_M") ??
    fail("install micromamba, which gets llama-quantize, or name some files")
  );
}
