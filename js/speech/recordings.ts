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
  /** Once the pieces have ended: rejects if some of the file was missing. */
  ensureWhole?(): Promise<void>;
}

const PIECE_SECONDS = 10;
const [MIN_RATE, MAX_RATE] = [1000, 768_000];

/** The browser holds all of a file's samples. For this size at 64 kbit/s, they are 600 MB a channel. */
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
  // If this fails, the browser may still decode the file.
  const first = await worker.decode();
  async function* pieces() {
    for (let piece = first; piece.length > 0; piece = await worker.decode()) yield piece;
  }
  return { seconds, pieces: pieces(), ensureWhole: () => worker.ensureWhole() };
}

async function decodeInBrowser(file: Blob, worker: AudioWorker): Promise<Recording> {
  if (file.size > MAX_BROWSER_FILE_BYTES)
    throw new Error("it gets no file over 25 MB, since it would hold all of the samples at once");
  const context = new OfflineAudioContext(1, 1, SAMPLE_RATE);
  return fromAudioBuffer(await context.decodeAudioData(await file.arrayBuffer()), worker);
}

/** Our own decoder comes first, since it holds only a piece, and can tell when a file is not whole. */
async function fromFile(file: Blob, worker: AudioWorker): Promise<Recording> {
  if (file.size === 0) throw invalidArgument("cannot decode the audio: the file is empty");
  try {
    return await decodeInWorker(file, worker);
  } catch (failure) {
    worker.close();
    worker.signal.throwIfAborted();
    if (!(failure instanceof MinnowError) || typeof OfflineAudioContext === "undefined") throw failure;
    const recording = await decodeInBrowser(file, worker).catch((cause: unknown) => {
      const message = `${failure.message}; and the browser did not decode it (${messageOf(cause)})`;
      throw new MinnowError(failure.code, message);
    });
    // The browser decodes what there is of such a file, and says nothing of the rest.
    const isCutShort = failure.message.startsWith("the audio file is cut short");
    return isCutShort ? { ...recording, ensureWhole: () => Promise.reject(failure) } : recording;
  }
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
