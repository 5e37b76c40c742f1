// Synthetic speech, for the tests and the benchmarks.

import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { attempt, fail } from "./shell.js";

export const canSpeak = () => attempt("espeak-ng", ["--version"]) !== undefined;

/**
 * Gives a WAV file of 16-bit mono samples at 22,050 Hz.
 * @param {string} text
 * @param {string} [voice] As espeak-ng names it: a language's code will do.
 */
export function speak(text, voice = "en-us") {
  // On a pipe, espeak-ng cannot go back and write the lengths in the header.
  const folder = mkdtempSync(join(tmpdir(), "minnow-speech-"));
  const file = join(folder, "speech.wav");
  try {
    if (attempt("espeak-ng", ["-v", voice, "-s", "150", "-w", file, "--", text]) === undefined)
      fail(`install espeak-ng, with the voice ${voice}`);
    return readFileSync(file);
  } finally {
    rmSync(folder, { recursive: true });
  }
}
