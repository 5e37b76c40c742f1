// Speech for the package's tests, as samples and as WAV files.

import assert from "node:assert/strict";
import { canSpeak, speak } from "../scripts/lib/speech.js";
import { needs } from "./support.js";

export const needsSpeech = needs(canSpeak(), "espeak-ng");

// whisper-tiny hears these two at any rate and offset. With many others, a shift of 4 ms changes its words.
export const QUESTION = "Do you know where my friend lives?";
export const REQUEST = "Please turn off the lights when you leave the office.";

const WAV_HEADER_BYTES = 44;
const SPOKEN_RATE = 22_050;

const wordsOf = (text) => text.toLowerCase().match(/\p{L}+/gu) ?? [];

/** One word may be wrong, since whisper-tiny mishears espeak-ng now and then, in whisper.cpp too. */
export function assertHeard(text, spoken) {
  const [heard, expected] = [wordsOf(text), wordsOf(spoken)];
  const wrong = expected.filter((word, index) => heard[index] !== word);
  assert.ok(heard.length === expected.length && wrong.length <= 1, `"${text}" for "${spoken}"`);
}

/** Mono samples: each string is spoken, and each number is seconds of silence. */
export function samplesOf(parts, rate = 16_000) {
  const pieces = parts.map((part) => {
    if (typeof part === "number") return new Float32Array(Math.round(part * rate));
    const spoken = new Int16Array(new Uint8Array(speak(part).subarray(WAV_HEADER_BYTES)).buffer);
    // Linear interpolation is crude, but it is not the resampler under test.
    return Float32Array.from(
      { length: Math.floor(((spoken.length - 1) * rate) / SPOKEN_RATE) },
      (_, index) => {
        const at = (index * SPOKEN_RATE) / rate;
        const [before, after] = [spoken[Math.floor(at)], spoken[Math.floor(at) + 1]];
        return (before + (at % 1) * (after - before)) / 2 ** 15;
      },
    );
  });
  return new Float32Array(
    new Uint8Array(Buffer.concat(pieces.map(({ buffer }) => new Uint8Array(buffer)))).buffer,
  );
}

/** A 16-bit WAV file. Only its last channel has the sound, so a reader must mix them. */
export function wavOf(samples, rate = 16_000, channels = 1) {
  const file = Buffer.alloc(WAV_HEADER_BYTES + 2 * channels * samples.length);
  file.write("RIFF....WAVEfmt ....................data");
  const format = [16, 1 | (channels << 16), rate, 2 * channels * rate, (2 * channels) | (16 << 16)];
  for (const [index, field] of format.entries()) file.writeUInt32LE(field, 16 + 4 * index);
  file.writeUInt32LE(file.length - 8, 4);
  file.writeUInt32LE(file.length - WAV_HEADER_BYTES, 40);
  const frames = new Int16Array(file.buffer, file.byteOffset + WAV_HEADER_BYTES, channels * samples.length);
  for (let index = 0; index < samples.length; index++)
    frames[channels * (index + 1) - 1] = samples[index] * (2 ** 15 - 1);
  return file;
}
