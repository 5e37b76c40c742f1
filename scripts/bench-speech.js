// `npm run bench:speech -- [GGML_FILE ...] [--only accuracy|speed] [--rounds N] [--threads N] [--command PATH]`
//
// Compares Minnow with native whisper.cpp on the same files, by default whisper-tiny and whisper-base in Q8_0.
// Accuracy is the word error rate of `minnow transcribe` on 20 clips. Speed is the time for a recording of over a
// minute in a tab, with the last file; the two take turns.

import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { basename, join, resolve } from "node:path";
import { parseArgs } from "node:util";
import { rendererBytes, waitUntilQuiet } from "./bench/chromium.js";
import { makeClip, makeClips, wordErrors, words } from "./bench/clips.js";
import { markdownTable, median, show } from "./bench/compare.js";
import { runForJson, runWhisperCpp } from "./bench/native.js";
import { SENTENCES } from "./bench/sentences.js";
import { withBlankPage } from "./lib/blank-page.js";
import { buildCommand, buildPackage, prepare } from "./lib/build.js";
import { toGgml } from "./lib/ggml.js";
import { modelFolder } from "./lib/models.js";
import { fail, run, targetFolder } from "./lib/shell.js";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    only: { type: "string" },
    rounds: { type: "string", default: "5" },
    threads: { type: "string", default: "2" },
    command: { type: "string" },
  },
});
const [rounds = 0, threads = 0] = [values.rounds, values.threads].map(Number);
if (![rounds, threads].every((count) => Number.isInteger(count) && count > 0))
  fail("--rounds and --threads must be whole numbers, 1 or more");
if (![undefined, "accuracy", "speed"].includes(values.only)) fail("--only must be accuracy or speed");

const command = () => (values.command ? resolve(values.command) : buildCommand());
const folder = join(targetFolder, "bench-speech");

/** @param {string} size */
function defaultModel(size) {
  const file = join(modelFolder, `ggml-${size}-q8_0.bin`);
  if (existsSync(file)) return file;
  const converted = join(folder, `whisper-${size}-Q8_0.gguf`);
  run(command(), ["convert", `hf:openai/whisper-${size}`, "--type", "Q8_0", "-o", converted]);
  writeFileSync(file, toGgml(command(), converted));
  return file;
}

/** @param {string[]} models */
function compareAccuracy(models) {
  const clips = makeClips(folder);
  const minnow = command();
  const rows = models.flatMap((model) => {
    // These differ only in rounding, so the gap between them shows how much of any gap is chance.
    const [flash, plain] = [true, false].map(
      (setting) => runWhisperCpp(model, threads, setting, clips).results,
    );
    const heard = clips.map((clip, index) => {
      const options = ["--language", clip.language, "--threads", threads, "--backend", "cpu"];
      const { text } = runForJson(minnow, ["transcribe", model, clip.path, ...options, "--format", "json"]);
      return { ...clip, transcripts: [text, flash?.[index]?.text, plain?.[index]?.text] };
    });
    writeFileSync(join(folder, `${basename(model)}.json`), JSON.stringify(heard, null, 2));
    return [...Object.keys(SENTENCES), "all"].map((language) => {
      const chosen = heard.filter((clip) => [clip.language, "all"].includes(language));
      const said = chosen.reduce((sum, { text }) => sum + words(text).length, 0);
      const rates = [0, 1, 2].map((runtime) => {
        const errors = chosen.reduce(
          (sum, clip) => sum + wordErrors(clip.text, clip.transcripts[runtime]),
          0,
        );
        return show((100 * errors) / said, 2, "%");
      });
      return [basename(model), language, `${said}`, ...rates];
    });
  });
  const heads = ["Model", "Language", "Words", "Minnow", "whisper.cpp", "Without flash attention"];
  console.log("Word error rates, with the language given.\n");
  console.log(markdownTable(heads, rows));
  console.log(`\nThe clips and their transcripts are in ${folder}.\n`);
}

/** @param {{ urls: string[], threads: number }} trial */
async function start({ urls: [url, clip = ""], threads }) {
  const { load } = await import(`${location.origin}/dist/index.js`);
  const wav = await (await fetch(clip)).arrayBuffer();
  const samples = Float32Array.from(new Int16Array(wav, 44), (sample) => sample / 32768);
  Object.assign(globalThis, { samples, model: await load(url, { backend: "cpu", threads }) });
}

async function transcribe() {
  const began = performance.now();
  const samples = Reflect.get(globalThis, "samples");
  const { text } = await Reflect.get(globalThis, "model").transcribe(samples, { language: "en" });
  return { ms: performance.now() - began, text };
}

/** @param {string} model */
async function compareSpeed(model) {
  await buildPackage();
  const clip = makeClip(join(folder, "recording.wav"), "en", SENTENCES.en.join(" "));
  await withBlankPage([model, clip.path], async (page, urls) => {
    await waitUntilQuiet(page);
    const idle = await rendererBytes(page, "VmRSS");
    await page.evaluate(start, { urls, threads });
    const runs = [];
    for (let round = 0; round < rounds; round++) {
      await waitUntilQuiet(page);
      const ours = await page.evaluate(transcribe);
      await waitUntilQuiet(page);
      // whisper.cpp gets the better of flash attention's two settings.
      const both = [true, false].flatMap((flash) => runWhisperCpp(model, threads, flash, [clip]).results);
      runs.push({ ours, theirs: both.reduce((best, other) => (other.ms < best.ms ? other : best)) });
    }
    const peak = (await rendererBytes(page, "VmHWM")) - idle;
    const rows = runs.map(({ ours, theirs }, round) => [
      `${round + 1}`,
      ...[ours, theirs].map(({ ms }) => show(ms, 0)),
      show(ours.ms / theirs.ms, 2, "x"),
      [ours, theirs].map(({ text }) => wordErrors(clip.text, text)).join(" and "),
    ]);
    const seconds = show(clip.seconds, 1);
    console.log(
      `Milliseconds for ${seconds} seconds of speech with ${basename(model)}, on ${threads} thread(s).\n`,
    );
    console.log(markdownTable(["Round", "Minnow in a tab", "whisper.cpp", "Ratio", "Word errors"], rows));
    const ratio = median(runs.map(({ ours, theirs }) => ours.ms / theirs.ms));
    const speed = (1000 * clip.seconds) / median(runs.map(({ ours }) => ours.ms));
    console.log(
      `\nThe median ratio is ${show(ratio, 2)}, and Minnow runs at ${show(speed, 1)} times real time.`,
    );
    console.log(`Its peak memory is ${show(peak / 1e6, 0)} MB.`);
  });
}

prepare();
for (const made of [folder, modelFolder]) mkdirSync(made, { recursive: true });
const models =
  positionals.length > 0 ? positionals.map((file) => resolve(file)) : ["tiny", "base"].map(defaultModel);
const last = `${models.at(-1)}`;
// Any compiling is done now, before anything is timed.
console.log(`whisper.cpp was compiled with ${runWhisperCpp(last, threads, true, []).system}\n`);
if (values.only !== "speed") compareAccuracy(models);
if (values.only !== "accuracy") await compareSpeed(last);
