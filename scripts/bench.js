// `npm run bench -- [FILE.gguf …] [--only NAME,…] [--types TYPE,…] [--against COMMIT_OR_TARBALL [--turns N]] [--rounds N] [--threads N] [--prompt N] [--tokens N]`

import { cpus } from "node:os";
import { resolve } from "node:path";
import { parseArgs } from "node:util";
import { packageOf } from "./bench/against.js";
import { browserRuntimes } from "./bench/browsers.js";
import { BASELINE, compare, EARLIER } from "./bench/compare.js";
import { llamaCpp, minnowNative } from "./bench/native.js";
import { compareInTurns } from "./bench/turns.js";
import { BASE_TYPE, compareTypes, filesOfTypes } from "./bench/types.js";
import { buildCommand, buildPackage, prepare } from "./lib/build.js";
import { convertSmolLM2, quantisedSmolLM2 } from "./lib/models.js";
import { fail } from "./lib/shell.js";

const USUAL = [BASELINE, "native", "chromium", "simd128", "one-thread", "wllama"];
const NAMES = [...USUAL, "firefox"];

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    only: { type: "string" },
    types: { type: "string" },
    against: { type: "string" },
    rounds: { type: "string", default: "3" },
    threads: { type: "string", default: "2" },
    turns: { type: "string" },
    prompt: { type: "string" },
    tokens: { type: "string" },
  },
});

/** @param {"rounds" | "turns" | "threads" | "prompt" | "tokens"} name */
function count(name, byDefault = "") {
  const value = values[name] ?? byDefault;
  return /^[1-9]\d*$/.test(value) ? Number(value) : fail(`--${name} must be a whole number, 1 or more`);
}

const rounds = count("rounds");
const turns = values.turns !== undefined && count("turns");
const sizes = {
  threads: count("threads"),
  prompt: count("prompt", turns ? "32" : "512"),
  tokens: count("tokens", turns ? "12" : "64"),
};
if (turns && (!values.against || values.only || values.types))
  fail("--turns needs --against, and takes neither --only nor --types");
const names = values.only?.split(",") ?? (values.types ? ["chromium"] : USUAL);
if (!names.every((name) => NAMES.includes(name))) fail(`--only takes some of ${NAMES.join()}`);
if (values.types && positionals.length > 1) fail("--types takes one file");

prepare();
await buildPackage();
const earlierPackage = values.against && packageOf(values.against);
/** @type {string | undefined} */
let built;
function command() {
  built ??= buildCommand();
  return built;
}
const named = positionals.map((file) => resolve(process.env.INIT_CWD ?? ".", file));
const typed =
  values.types && filesOfTypes(named[0] ?? convertSmolLM2(command(), "1.7B", "F16"), values.types.split(","));
const usualFiles = () => [
  convertSmolLM2(command(), "360M", "Q4_0"),
  quantisedSmolLM2(command(), "360M"),
  quantisedSmolLM2(command(), "1.7B"),
];
const files = typed ? [...typed.values()] : named.length > 0 ? named : usualFiles();

if (turns && earlierPackage) {
  for (const file of files)
    console.log(await compareInTurns({ file, ...sizes }, earlierPackage, { rounds, turns }));
  process.exit();
}

const inBrowsers = await browserRuntimes(files);
const earlier = earlierPackage ? await browserRuntimes(files, earlierPackage) : undefined;
try {
  const runtimes = new Map();
  for (const name of names) {
    runtimes.set(
      name,
      inBrowsers.runtimes[name] ?? (name === BASELINE ? llamaCpp() : minnowNative(command())),
    );
    if (earlier?.runtimes[name] && name !== "wllama") runtimes.set(name + EARLIER, earlier.runtimes[name]);
  }
  console.log(
    `${cpus()[0]?.model}, ${cpus().length} cores. Tokens a second: medians of ${rounds} round(s), with ratios to ${typed ? BASE_TYPE : BASELINE}.\n`,
  );
  if (typed) {
    for (const [name, runtime] of runtimes)
      console.log(`${name}\n\n${await compareTypes(typed, sizes, runtime, rounds)}`);
  } else {
    for (const file of files) console.log(await compare({ file, ...sizes }, runtimes, rounds));
  }
} finally {
  inBrowsers.close();
  earlier?.close();
}
