// `transcribe` in Node with whisper-tiny, and through the `openai` and `ai` packages. Silence does not run the
// model, so it is used wherever the words do not matter.

import assert from "node:assert/strict";
import { openAsBlob, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { experimental_transcribe } from "ai";
import { load } from "minnow-llm";
import { minnow } from "minnow-llm/ai-sdk";
import OpenAI from "openai";
import { assertHeard, needsSpeech, QUESTION, REQUEST, samplesOf, wavOf } from "../clips.js";
import { tinyFile } from "../gguf.js";
import { scratchFolder, whisperPath } from "../support.js";
import { using } from "./support.js";

const model = await load(whisperPath("Q8_0"));
const client = new OpenAI({ fetch: model.fetch, apiKey: "unused", maxRetries: 0 });
const silentFile = new File([wavOf(samplesOf([1]))], "silence.wav");
after(model.dispose);

test("OpenAI's client gets the text and the times of a stereo file", needsSpeech, async () => {
  const samples = samplesOf([1, QUESTION], 44_100);
  const { text, duration, segments } = await client.audio.transcriptions.create({
    model: "whisper-1",
    file: new File([wavOf(samples, 44_100, 2)], "question.wav"),
    response_format: "verbose_json",
    timestamp_granularities: ["segment"],
  });
  assertHeard(text, QUESTION);
  assert.ok(Math.abs(duration - samples.length / 44_100) < 0.01);
  assert.ok(segments[0].end > 2 && segments[0].end <= duration && segments[0].avg_logprob < 0);
});

test("the AI SDK transcribes a file at 8 kHz", needsSpeech, async () => {
  const { text, language, segments, durationInSeconds } = await experimental_transcribe({
    model: minnow.transcriptionModel(model),
    audio: wavOf(samplesOf([REQUEST], 8000), 8000),
    providerOptions: { minnow: { language: "en" } },
  });
  assert.match(text, /when you leave the office/i);
  assert.equal(language, "en");
  assert.ok(segments[0].startSecond < 1 && segments.at(-1).endSecond <= durationInSeconds);
});

test("channels in opposite phase are not taken for silence", needsSpeech, async () => {
  const left = samplesOf([REQUEST], 48_000);
  const audio = { samples: [left, left.map((sample) => -sample)], sampleRate: 48_000 };
  assertHeard((await model.transcribe(audio, { language: "English" })).text, REQUEST);
});

test("each form of audio has its length, and no text if it is silent, very short or empty", async () => {
  const path = join(scratchFolder(), "silence.wav");
  writeFileSync(path, wavOf(samplesOf([65], 48_000), 48_000, 2));
  const stereo = [samplesOf([21], 44_100), samplesOf([21], 44_100)];
  const cases = [
    [await openAsBlob(path), 65],
    [{ samples: stereo, sampleRate: 44_100 }, 21],
    [{ samples: samplesOf([30], 8000), sampleRate: 8000 }, 30],
    [samplesOf([60]), 60],
    [Float32Array.of(0.5), 1 / 16_000],
    [new Float32Array(), 0],
    [{ samples: new Float32Array(), sampleRate: 48_000 }, 0],
    [wavOf([]), 0],
  ];
  for (const [audio, duration] of cases) {
    const progress = [];
    const transcript = await model.transcribe(audio, { onProgress: (event) => progress.push(event) });
    assert.deepEqual(transcript, { text: "", language: null, duration, segments: [] });
    assert.deepEqual([progress[0].loaded, progress.at(-1)], [0, { loaded: duration, total: duration }]);
  }
});

test("a file that is cut short gives its segments, and then an error", needsSpeech, async () => {
  const file = wavOf(samplesOf([REQUEST, 3])).subarray(0, -2 * 2 * 16_000);
  const heard = [];
  const work = model.transcribe(file, { language: "en", onSegment: ({ text }) => heard.push(text) });
  await assert.rejects(work, { code: "invalid-argument", message: /cut short.*only \d\.\d of its/ });
  assertHeard(heard.join(" "), REQUEST);
});

test("bad audio and bad options are typed errors", async () => {
  const samples = new Float32Array(100);
  const cases = [
    [/cannot decode the audio/, new Blob(["This is no audio file."])],
    [/cannot decode the audio/, wavOf(samples).subarray(0, 30)],
    [/the file is empty/, new Blob([])],
    [/must be a Blob/, "speech.wav"],
    [/must be a Blob/, new Int16Array(100)],
    [/sampleRate must be/, { samples }],
    [/no "channels"/, { samples, sampleRate: 8000, channels: 2 }],
    [/all of one length/, { samples: [samples, samples.subarray(1)], sampleRate: 8000 }],
    [/NaN|finite/, Float32Array.of(0, Number.NaN)],
    [/Klingon/, samples, { language: "Klingon" }],
    [/unknown option "task"/, samples, { task: "translate" }],
    [/must be functions/, samples, { onSegment: true }],
  ];
  for (const [message, audio, options] of cases)
    await assert.rejects(model.transcribe(audio, options), { code: "invalid-argument", message });
  await assert.rejects(model.listen({}).getReader().read(), { code: "invalid-argument" });
});

test("the OpenAI shapes have each format, and errors in OpenAI's form", async () => {
  for (const { transcriptions, translations } of [client.audio, model.audio]) {
    const request = { model: "whisper-1", file: silentFile, temperature: 0 };
    assert.deepEqual({ ...(await transcriptions.create(request)) }, { text: "" });
    assert.match(await transcriptions.create({ ...request, response_format: "vtt" }), /^WEBVTT\n/);
    const verbose = await translations.create({ ...request, response_format: "verbose_json" });
    assert.deepEqual([verbose.task, verbose.duration], ["translate", 1]);
    for (const [message, fields] of [
      [/response_format/, { response_format: "xml" }],
      [/word/, { timestamp_granularities: ["word"] }],
      [/cannot decode/, { file: new File(["text"], "a.wav") }],
      [/file must be/, { file: "a.wav" }],
    ])
      await assert.rejects(transcriptions.create({ ...request, ...fields }), {
        message,
        ...(transcriptions === model.audio.transcriptions ? { code: "invalid-argument" } : { status: 400 }),
      });
  }
  const response = await model.fetch("/v1/audio/transcriptions", { method: "POST", body: "{}" });
  assert.match(`${response.status} ${await response.text()}`, /^400 .*multipart/);
});

test("a text model refuses audio, a speech model refuses text, and both go on working", async (t) => {
  const text = await using(t, tinyFile());
  assert.deepEqual([text.info.inputs, model.info.inputs], [["text"], ["audio"]]);
  await assert.rejects(text.transcribe(silentFile), { code: "unsupported-model" });
  await assert.rejects(text.audio.transcriptions.create({ file: silentFile }), { code: "unsupported-model" });
  await assert.rejects(model.generate("Hi"), { code: "unsupported-model" });
  assert.equal((await text.generate("Hi", { maxTokens: 1, ignoreEos: true })).tokens.length, 1);
  assert.equal((await model.transcribe(silentFile)).duration, 1);
});

test("an abort or a disposal ends a window that is running", needsSpeech, async (t) => {
  const doomed = await using(t, whisperPath("Q8_0"));
  const controller = new AbortController();
  const samples = samplesOf([QUESTION]);
  const isBusy = async () => {
    const { running, waiting } = await doomed.stats();
    return running + waiting > 0;
  };
  for (const [end, options, expected] of [
    [() => controller.abort(), { signal: controller.signal }, { name: "AbortError" }],
    [doomed.dispose, {}, { code: "disposed" }],
  ]) {
    assert.equal(await isBusy(), false);
    let hasSettled = false;
    const outcome = assert.rejects(doomed.transcribe(samples, options), expected).finally(() => {
      hasSettled = true;
    });
    while (!hasSettled && !(await isBusy()));
    await Promise.all([end(), outcome]);
  }
});
