// Chooses the entries of an engine build's second file, which has the code that only images and speech need. All that
// only the entries reach goes with them: see crates/xtask/src/split.rs.
//
// An entry is a function of a media module that is marked `#[inline(never)]`, or that is called through a pointer. So
// shared code may use the other functions of those modules freely, but must call no entry for a text model.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { filesIn } from "./files.js";
import { root } from "./shell.js";
import { readFunctionNames, readFunctions, readFunctionTable } from "./wasm-file.js";

/** A media module has one of these in its path. */
const MEDIA = "(?:vision|clip|projector|speech|whisper|ggml)";

/** Optimisers merge identical functions under one name, so a small one may be a text model's too. */
const MIN_ENTRY_BYTES = 64;

/**
 * Patterns for the names of a file's functions that are marked `#[inline(never)]`.
 * @param {string} path From crates/.
 */
function markedFunctions(path) {
  const source = readFileSync(join(root, "crates", path), "utf8");
  const [crate, , ...folders] = path.replace(/(\/mod)?\.rs$/, "").split("/");
  const module = [`minnow_${crate}`, ...folders].join("::");
  return Array.from(source.matchAll(/^( *)#\[inline\(never\)\][^{]*?\bfn (\w+)/gm), (match) => {
    const [, indent, name] = match;
    if (!indent) return `${module}::${name}`;
    const blocks = source.slice(0, match.index).matchAll(/^impl(?:<.*?>)? (?:.* for )?(\w+)/gm);
    const type = [...blocks].at(-1)?.[1];
    // A method is named after the module of its type.
    const isDeclaredHere = new RegExp(`\\b(struct|enum) ${type}\\b`).test(source);
    return `<${isDeclaredHere ? module : `minnow_${crate}[\\w:]*`}::${type}\\b.*>::${name}`;
  });
}

/**
 * Gives the entries' names, by function index.
 * @param {Buffer} module It must have its functions' names.
 */
export function mediaEntries(module) {
  const marked = filesIn(join(root, "crates"), /\.rs$/)
    .filter((path) => new RegExp(`/src/(.*/)?${MEDIA}[/.]`).test(path))
    .flatMap(markedFunctions);
  const isMarked = new RegExp(`^(${marked.join("|")})(::<.*>)?$`);
  const isInMediaModule = new RegExp(`^<*minnow_[\\w:]*::${MEDIA}::`);
  const table = readFunctionTable(module);
  const { first, bodies } = readFunctions(module);
  /** @type {Map<number, string>} */
  const entries = new Map();
  for (const [index, fullName] of readFunctionNames(module)) {
    // A crate's name has a hash after it, in brackets.
    const name = fullName.replace(/(?<=\w)\[[0-9a-f]+\]/g, "");
    const isEntry = isMarked.test(name) || (table.has(index) && isInMediaModule.test(name));
    if (isEntry && (bodies[index - first]?.length ?? 0) >= MIN_ENTRY_BYTES) entries.set(index, name);
  }
  return entries;
}
