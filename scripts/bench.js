// `npm run bench -- [FILE.gguf …] [--only NAME,…] [--types TYPE,…] [--against COMMIT_OR_TARBALL] [--rounds N] [--threads N] [--prompt N] [--tokens N]`

import { cpus } from "node:os";
import { resolve } from "node:path";
import { parseArgs } from "node:util";
import { packageOf } from "./bench/against.js";
import { browserRuntimes } from "./bench/browsers.js";
import { BASELINE, compare, EARLIER } from "./bench/compare.js";
import { llamaCpp, minnowNative } from "./bench/native.js";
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
    prompt: { type: "string", default: "512" },
    tokens: { type: "string", default: "64" },
  },
});

/** @param {"rounds" | "threads" | "prompt" | "tokens"} name */
function count(name) {
  return /^[1-9]\d*$/.test(values[name])
    ? Number(values[name])
    : fail(`--${name} must be a whole number, 1 or more`);
}

const rounds = count("rounds");
const sizes = { threads: count("threads"), prompt: count("prompt"), tokens: count("tokens") };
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
