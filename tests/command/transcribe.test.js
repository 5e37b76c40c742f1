// `minnow transcribe`, and the server's routes for audio with OpenAI's client, on whisper-tiny.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, test } from "node:test";
import { canSpeak, speak } from "../../scripts/lib/speech.js";
import { needs, scratchFolder, testFiles, whisperPath } from "../support.js";
import { serve } from "./server.js";
import { assertFails, minnow, minnowJson, start } from "./support.js";

const HEADER_BYTES = 44;
const BYTES_PER_SECOND = 2 * 22_050;

const model = whisperPath("Q8_0");
const folder = scratchFolder();

function saved(name, bytes) {
  writeFileSync(join(folder, name), bytes);
  return join(folder, name);
}

/** Joins WAV files from `speak`, and seconds of silence. */
function joined(header, ...parts) {
  const samples = (part) =>
    typeof part === "number" ? Buffer.alloc(part * BYTES_PER_SECOND) : part.subarray(HEADER_BYTES);
  const file = Buffer.concat([header.subarray(0, HEADER_BYTES), ...parts.map(samples)]);
  file.writeUInt32LE(file.length - 8, 4);
  file.writeUInt32LE(file.length - HEADER_BYTES, HEADER_BYTES - 4);
  return file;
}

const seconds = (file) => (file.length - HEADER_BYTES) / BYTES_PER_SECOND;

describe("speech", needs(canSpeak(), "espeak-ng"), () => {
  const library = speak("The library is open on Friday.");
  const train = speak("The train to the airport was late again this morning.");
  const german = speak("Guten Morgen, ich habe heute keine Zeit.", "de");
  // Of most of espeak-ng's German, whisper-tiny's translation is a guess that rounding changes.
  const translatable = speak("Ich weiß nicht, was ich machen soll.", "de");

  test("speech that long silences part keeps its times", async () => {
    const file = joined(library, 40, library, 65, train, 3);
    const { text, language, duration, segments } = await minnowJson(
      "transcribe",
      model,
      saved("long.wav", file),
    );
    assert.match(text, /^The library is open on Friday\. The train to the airport .* morning\.$/i);
    assert.equal(language, "en");
    assert.ok(Math.abs(duration - seconds(file)) < 0.002);
    const expected = [40, 40 + seconds(library), 105 + seconds(library), duration - 3];
    const times = segments.flatMap(({ start, end }) => [start, end]);
    assert.ok(times.length === 4 && times.every((time, at) => Math.abs(time - expected[at]) < 1), `${times}`);
  });

  test("subtitles come from standard input, and silence gives none", async () => {
    const vtt = async (file) =>
      (await start(testFiles.command, ["transcribe", model, "-", "--format", "vtt"], file)).stdout;
    assert.match(await vtt(library), /^WEBVTT\n\n00:00:00\.000 --> 00:00:02\.\d{3}\nThe library [^\n]+\n\n$/);
    assert.equal(await vtt(joined(library, 5)), "WEBVTT\n\n");
    assert.equal(await vtt(joined(library)), "WEBVTT\n\n");
  });

  test("a file that is cut short gives its text and then fails, and other faults name their cause", async () => {
    const cut = saved("cut.wav", joined(library, library, 3).subarray(0, -2 * BYTES_PER_SECOND));
    const { status, stdout, stderr } = await minnow("transcribe", model, cut);
    assert.deepEqual([status, stdout], [1, "The library is open on Friday.\n"]);
    assert.match(stderr, /cut short.*\[invalid-argument\]/);
    await assertFails(["transcribe", model, join(folder, "absent.wav")], /cannot read .*absent\.wav/);
    await assertFails(
      ["transcribe", model, saved("text.wav", "Hello")],
      /must be a WAV.*\[invalid-argument\]/,
    );
    await assertFails(["transcribe", model, cut, "--language", "xx"], /language .* not "xx"/);
    await assertFails(["run", model, "Hello"], /use minnow transcribe \[unsupported-model\]/);
  });

  test("OpenAI's client transcribes and translates, in each format", async (t) => {
    const { client, origin } = await serve(t, model);
    const form = (bytes, fields) => ({ file: new File([bytes], "a.wav"), model: "whisper-1", ...fields });
    const transcribe = (bytes, fields) => client.audio.transcriptions.create(form(bytes, fields));
    const [plain, verbose, srt, translation] = await Promise.all([
      transcribe(library, { language: "en", temperature: 0, prompt: "Opening hours." }),
      transcribe(german, { response_format: "verbose_json", timestamp_granularities: ["segment"] }),
      transcribe(joined(library, 31, train), { response_format: "srt" }),
      client.audio.translations.create(form(translatable, { response_format: "text" })),
    ]);
    assert.deepEqual(plain, { text: "The library is open on Friday." });
    assert.match(verbose.text, /Guten Morgen/);
    assert.equal(verbose.language, "german");
    assert.ok(verbose.segments.at(-1).end <= verbose.duration && verbose.segments[0].avg_logprob < 0);
    assert.match(srt, /^1\n00:00:30,\d{3} --> 00:00:3[34],\d{3}\nThe train [^\n]+\n\n$/);
    assert.match(translation, /^I don't know what/);
    assert.equal(await transcribe(joined(library, 1), { response_format: "vtt" }), "WEBVTT\n\n");

    for (const [bytes, fields, message] of [
      ["Hello", {}, /cannot decode the audio/],
      [joined(library, 2).subarray(0, -BYTES_PER_SECOND), {}, /cut short/],
      [library, { file: undefined }, /file is missing/],
      [library, { language: "yue" }, /does not know the language/],
      [library, { temperature: 2 }, /temperature must be/],
      [library, { response_format: "diarized_json" }, /response_format must be/],
      [library, { timestamp_granularities: ["segment", "word"] }, /words have no times/],
      [library, { stream: true }, /stream is not supported/],
    ])
      await assert.rejects(transcribe(bytes, fields), { status: 400, message });
    const notForm = await fetch(`${origin}/v1/audio/transcriptions`, { method: "POST", body: "{}" });
    assert.match((await notForm.json()).error.message, /multipart\/form-data/);
    await assert.rejects(client.completions.create({ model: "", prompt: "Hi" }), /no chat model is loaded/);
  });
});
