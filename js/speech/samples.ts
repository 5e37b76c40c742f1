// Arrays of audio samples, and the sizes that Whisper fixes.

export const SAMPLE_RATE = 16_000;
export const WINDOW_SAMPLES = 30 * SAMPLE_RATE;

/** Channels in opposite phase leave less than this share of the first one's energy. */
const CANCELLED_SHARE = 0.01;

function energy(samples: Float32Array): number {
  let sum = 0;
  for (let index = 0; index < samples.length; index++) sum += (samples[index] ?? 0) ** 2;
  return sum;
}

/** The mean of channels that have one length, or the first if they cancel, as in crates/audio. It is a new array. */
export function toMono(channels: readonly Float32Array[]): Float32Array {
  const [first = new Float32Array()] = channels;
  if (channels.length === 1) return first.slice();
  const mono = new Float32Array(first.length);
  for (const channel of channels)
    for (let index = 0; index < mono.length; index++)
      mono[index] = (mono[index] ?? 0) + (channel[index] ?? 0) / channels.length;
  return energy(mono) < CANCELLED_SHARE * energy(first) ? first.slice() : mono;
}

export function totalLength(pieces: readonly Float32Array[]): number {
  return pieces.reduce((sum, { length }) => sum + length, 0);
}

export function concat(pieces: readonly Float32Array[]): Float32Array {
  const joined = new Float32Array(totalLength(pieces));
  let offset = 0;
  for (const piece of pieces) {
    joined.set(piece, offset);
    offset += piece.length;
  }
  return joined;
}
