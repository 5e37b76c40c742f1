// Digests of what a crate is built from, for keeping results that Cargo does not track.

import { createHash } from "node:crypto";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { attempt, fail, root } from "./shell.js";

/**
 * Covers the compiler, the profiles, the version of each dependency, and the sources of those in this repository.
 * @param {string} crate
 * @param {string[]} cargoArgs The target and the features.
 * @param {string[]} more Any other inputs.
 */
export function crateDigest(crate, cargoArgs, more) {
  const list = [
    "tree",
    "--locked",
    "--package",
    crate,
    "--edges",
    "no-dev",
    "--prefix",
    "none",
    ...cargoArgs,
  ];
  const tree = attempt("cargo", list) ?? fail(`\`cargo ${list.join(" ")}\` failed; run it to see the cause`);
  const manifest = readFileSync(join(root, "Cargo.toml"), "utf8");
  const hash = createHash("sha256").update(JSON.stringify([attempt("rustc", ["-V"]), tree, manifest, more]));
  // A local crate's line is `NAME vVERSION (FOLDER)`, with ` (*)` after it when it is a repeat.
  const folders = Array.from(
    tree.matchAll(/^minnow-\S+ \S+ \((.+?)\)(?: \(\*\))?$/gm),
    (match) => `${match[1]}`,
  );
  for (const folder of new Set(folders)) {
    const names = readdirSync(folder, { recursive: true, encoding: "utf8" });
    for (const name of names.filter((name) => /\.(rs|toml|wgsl)$/.test(name)).sort())
      hash.update(name).update(readFileSync(join(folder, name)));
  }
  return hash.digest("hex");
}
