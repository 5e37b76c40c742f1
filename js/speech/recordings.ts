// Turns each accepted form of audio into pieces of 16 kHz mono, which are made as they are needed.

import type { AudioSamples } from "../client/types.js";
import { invalidArgument, toJson } from "../rpc/arguments.js";
import { MinnowError, messageOf } from "../rpc/errors.js";
import type { AudioWorker } from "./audio-worker.js";
import { SAMPLE_RATE, toMono } from "./samples.js";

export interface Recording {
  /** What the file states, which may be wrong. */
  seconds: number | undefined;
  pieces: AsyncIterator<Float32Array>;
}

const PIECE_SECONDS = 10;
const [MIN_RATE, MAX_RATE] = [1000, 768_000];

/**
 * The browser's `decodeAudioData` holds a whole file as samples. Up to this size that is cheaper than fetching
 * our own decoder, which holds only a piece.
 */
const SHORT_FILE_BYTES = 1 << 20;

/** For formats that only the browser decodes, such as Opus. At 64 kbit/s it is 600 MB of samples a channel. */
const MAX_BROWSER_FILE_BYTES = 25_000_000;

/** Not `instanceof`, since the value may come from another frame. */
const classOf = (value: unknown) => Object.prototype.toString.call(value).slice("[object ".length, -1);

export function fromChannels(
  channels: readonly Float32Array[],
  sampleRate: number,
  worker: AudioWorker,
): Recording {
  const length = channels[0]?.length ?? 0;
  const step = PIECE_SECONDS * sampleRate;
  async function* pieces() {
    for (let at = 0; at < length; at += step) {
      const mono = toMono(channels.map((channel) => channel.subarray(at, at + step)));
      yield sampleRate === SAMPLE_RATE ? mono : await worker.resample(mono, sampleRate, at + step >= length);
    }
  }
  return { seconds: length / sampleRate, pieces: pieces() };
}

function fromAudioBuffer(buffer: AudioBuffer, worker: AudioWorker): Recording {
  const channels = Array.from({ length: buffer.numberOfChannels }, (_, index) =>
    buffer.getChannelData(index),
  );
  return fromChannels(channels, Math.round(buffer.sampleRate), worker);
}

function fromSamples({ samples, sampleRate, ...rest }: AudioSamples, worker: AudioWorker): Recording {
  // A field such as `channels` would mean that the samples are not what they are taken for.
  const [unknown] = Object.keys(rest);
  if (unknown) throw invalidArgument(`the audio has only samples and sampleRate, and no "${unknown}"`);
  const channels: readonly Float32Array[] = Array.isArray(samples) ? samples : [samples];
  const isChannel = (channel: Float32Array) =>
    classOf(channel) === "Float32Array" && channel.length === channels[0]?.length;
  if (channels.length === 0 || !channels.every(isChannel))
    throw invalidArgument("samples must be a Float32Array, or one for each channel, all of one length");
  if (!(Number.isInteger(sampleRate) && sampleRate >= MIN_RATE && sampleRate <= MAX_RATE))
    throw invalidArgument(
      `sampleRate must be a whole number of hertz, from ${MIN_RATE} to ${MAX_RATE}, not ${toJson(sampleRate)}`,
    );
  return fromChannels(channels, sampleRate, worker);
}

async function decodeInWorker(file: Blob, worker: AudioWorker): Promise<Recording> {
  const seconds = await worker.openFile(file);
  async function* pieces() {
    for (let piece = await worker.decode(); piece.length > 0; piece = await worker.decode()) yield piece;
  }
  return { seconds, pieces: pieces() };
}

async function decodeInBrowser(file: Blob, worker: AudioWorker): Promise<Recording> {
  if (file.size > MAX_BROWSER_FILE_BYTES)
    throw new Error("it gets no file over 25 MB, since it would hold all of the samples at once");
  const context = new OfflineAudioContext(1, 1, SAMPLE_RATE);
  return fromAudioBuffer(await context.decodeAudioData(await file.arrayBuffer()), worker);
}

/** Each decoder reads some files that the other does not, so both are tried. */
async function fromFile(file: Blob, worker: AudioWorker): Promise<Recording> {
  if (file.size === 0) throw invalidArgument("cannot decode the audio: the file is empty");
  const decoders = [decodeInWorker, ...(typeof OfflineAudioContext === "undefined" ? [] : [decodeInBrowser])];
  if (file.size <= SHORT_FILE_BYTES) decoders.reverse();
  let failure = invalidArgument("cannot decode the audio");
  let otherCause = "";
  for (const decode of decoders) {
    try {
      return await decode(file, worker);
    } catch (cause) {
      worker.close();
      worker.signal.throwIfAborted();
      if (cause instanceof MinnowError) failure = cause;
      else otherCause = `; and the browser did not decode it (${messageOf(cause)})`;
    }
  }
  throw new MinnowError(failure.code, failure.message + otherCause);
}

export async function openRecording(audio: unknown, worker: AudioWorker): Promise<Recording> {
  switch (classOf(audio)) {
    case "Blob":
    case "File":
      return fromFile(audio as Blob, worker);
    case "ArrayBuffer":
    case "Uint8Array":
      return fromFile(new Blob([audio as BlobPart]), worker);
    case "Float32Array":
      return fromChannels([audio as Float32Array], SAMPLE_RATE, worker);
  }
  if (typeof (audio as AudioBuffer | undefined)?.getChannelData === "function")
    return fromAudioBuffer(audio as AudioBuffer, worker);
  if ((audio as AudioSamples | undefined)?.samples) return fromSamples(audio as AudioSamples, worker);
  throw invalidArgument(
    "the audio must be a Blob, a file's bytes, an AudioBuffer, a Float32Array at 16 kHz, or { samples, sampleRate }",
  );
}
