// The clips of `npm run bench:speech`, and the word error rate of their transcripts.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { speak } from "../lib/speech.js";
import { SENTENCES } from "./sentences.js";

const RATE = 16_000;
const WAV_HEADER_BYTES = 44;

/** @typedef {{ path: string, language: string, text: string, seconds: number }} Clip */

/**
 * Resamples espeak-ng's speech with a windowed sinc. whisper.cpp takes only 16 kHz, and both must hear the same.
 * @param {Buffer} wav
 */
function at16kHz(wav) {
  const input = new Int16Array(Uint8Array.from(wav.subarray(WAV_HEADER_BYTES)).buffer);
  const ratio = wav.readUInt32LE(24) / RATE;
  const reach = 32;
  return Array.from({ length: Math.floor(input.length / ratio) }, (_, index) => {
    let sum = 0;
    for (let at = Math.ceil((index - reach) * ratio); at < (index + reach) * ratio; at++) {
      const angle = Math.PI * (at / ratio - index);
      sum +=
        (input[at] ?? 0) * (angle === 0 ? 1 : Math.sin(angle) / angle) * Math.cos(angle / reach / 2) ** 2;
    }
    return Math.max(-32768, Math.min(32767, Math.round(sum / ratio)));
  });
}

/**
 * @param {string} path
 * @param {string} language
 * @param {string} text
 * @returns {Clip}
 */
export function makeClip(path, language, text) {
  const wav = speak(text, language === "en" ? "en-us" : language);
  const samples = Int16Array.from(at16kHz(wav));
  const header = Buffer.from(wav.subarray(0, WAV_HEADER_BYTES));
  header.writeUInt32LE(WAV_HEADER_BYTES - 8 + samples.byteLength, 4);
  header.writeUInt32LE(RATE, 24);
  header.writeUInt32LE(2 * RATE, 28);
  header.writeUInt32LE(samples.byteLength, 40);
  writeFileSync(path, Buffer.concat([header, Buffer.from(samples.buffer)]));
  return { path, language, text, seconds: samples.length / RATE };
}

/** @param {string} folder */
export function makeClips(folder) {
  return Object.entries(SENTENCES).flatMap(([language, texts]) =>
    texts.map((text, index) => makeClip(join(folder, `${language}-${index + 1}.wav`), language, text)),
  );
}

/** @param {string} text */
export const words = (text) => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];

/**
 * The fewest words to insert, delete or replace, apart from case and punctuation.
 * @param {string} said
 * @param {string} heard
 */
export function wordErrors(said, heard) {
  const found = words(heard);
  let distances = [...Array(found.length + 1).keys()];
  for (const [row, word] of words(said).entries()) {
    const next = [row + 1];
    for (const [at, other] of found.entries()) {
      const replaced = (distances[at] ?? 0) + Number(word !== other);
      next.push(Math.min(replaced, (distances[at + 1] ?? 0) + 1, (next[at] ?? 0) + 1));
    }
    distances = next;
  }
  return distances.at(-1) ?? 0;
}
