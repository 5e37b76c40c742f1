// The native runtimes: the `minnow` command, llama.cpp and whisper.cpp.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { attempt, cacheFolder, fail, root, run, say } from "../lib/shell.js";

const LLAMA_CPP_PYTHON = "0.3.38";
const PYWHISPERCPP = "1.5.1";

/** @import { Runtime } from "./compare.js" */

/**
 * @param {string} command
 * @param {(string | number)[]} args
 * @param {NodeJS.ProcessEnv} [env]
 */
export function runForJson(command, args, env = {}) {
  return JSON.parse(
    attempt(command, args.map(String), { env }) ?? fail(`\`${command} ${args.join(" ")}\` failed`),
  );
}

/**
 * @param {string} command The `minnow` command.
 * @returns {Runtime}
 */
export function minnowNative(command) {
  return async ({ file, threads, prompt, tokens }) => {
    const sizes = ["--threads", threads, "--prompt", prompt, "--tokens", tokens, "--repeats", 1];
    const { results, bandwidthBytesPerSecond } = runForJson(command, ["bench", file, ...sizes, "--json"]);
    return {
      prefill: results[0].prefillTokensPerSecond,
      decode: results[0].decodeTokensPerSecond,
      bandwidth: bandwidthBytesPerSecond,
    };
  };
}

/**
 * pip compiles llama.cpp for this processor. Packaged builds target older ones, and are several times slower.
 */
function pythonWithLlamaCpp() {
  const python =
    process.env.MINNOW_BENCH_PYTHON ??
    join(cacheFolder, `llama-cpp-python-${LLAMA_CPP_PYTHON}`, "bin", "python");
  if (!existsSync(python)) run("python3", ["-m", "venv", join(python, "..", "..")]);
  if (attempt(python, ["-c", "import llama_cpp"]) === undefined) {
    say("compiling llama.cpp, which takes several minutes");
    run(python, ["-m", "pip", "install", "--quiet", `llama-cpp-python==${LLAMA_CPP_PYTHON}`]);
  }
  return python;
}

/**
 * Runs one of this folder's Python scripts, and gives the JSON that it prints.
 * @param {string} script
 * @param {(string | number)[]} args
 */
export function runWithLlamaCpp(script, args) {
  return runForJson(pythonWithLlamaCpp(), [join(root, "scripts", "bench", script), ...args]);
}

/** @returns {Runtime} */
export function llamaCpp() {
  // Any compiling is done now, before anything is timed.
  pythonWithLlamaCpp();
  return async ({ file, threads, prompt, tokens }) =>
    runWithLlamaCpp("llama_cpp_speed.py", [file, threads, prompt, tokens]);
}

/**
 * Transcribes clips with whisper.cpp, which pip compiles for this processor. conda-forge's build has only SSE3.
 * @param {string} model
 * @param {number} threads
 * @param {boolean} flashAttention
 * @param {{ language: string, path: string }[]} clips
 * @returns {{ system: string, results: { text: string, ms: number }[] }}
 */
export function runWhisperCpp(model, threads, flashAttention, clips) {
  const folder = join(cacheFolder, `pywhispercpp-${PYWHISPERCPP}`);
  const python = join(folder, "bin", "python");
  if (!existsSync(python)) run("python3", ["-m", "venv", folder]);
  // The extension looks for its libraries in the folder that it was built in.
  const packages = attempt(python, ["-c", "import sysconfig; print(sysconfig.get_path('platlib'))"]);
  const env = { LD_LIBRARY_PATH: packages, DYLD_LIBRARY_PATH: packages };
  if (attempt(python, ["-c", "import _pywhispercpp"], { env }) === undefined) {
    say("compiling whisper.cpp, which takes several minutes");
    const source = ["--no-binary", "pywhispercpp", `pywhispercpp==${PYWHISPERCPP}`];
    run(python, ["-m", "pip", "install", "--quiet", ...source]);
  }
  const script = join(root, "scripts", "bench", "whisper_cpp.py");
  const files = clips.flatMap(({ language, path }) => [language, path]);
  return runForJson(python, [script, model, threads, `${flashAttention}`, ...files], env);
}
