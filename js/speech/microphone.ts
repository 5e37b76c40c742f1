// Takes the samples of a live audio track.
//
// It uses no AudioWorklet, whose script would be one more file for each bundler to place and each security
// policy to allow.

import { MinnowError } from "../rpc/errors.js";
import { toMono } from "./samples.js";

/** Gets each block of mono samples, in order. */
export type OnSamples = (samples: Float32Array, sampleRate: number) => void;

type TrackProcessor = new (init: {
  track: MediaStreamTrack;
  maxBufferSize: number;
}) => { readable: ReadableStream<AudioData> };

/** Blocks wait here while the page's thread is busy. A microphone's are 10 ms long, so this is 30 seconds. */
const QUEUED_BLOCKS = 3000;

/** A ScriptProcessorNode may drop a block if the page is busy for longer than one: 0.34 seconds at 48 kHz. */
const BLOCK_FRAMES = 16_384;
const CHECK_EVERY_MS = 250;
const START_MS = 5000;

function channelsOf(block: AudioData): Float32Array[] {
  return Array.from({ length: block.numberOfChannels }, (_, planeIndex) => {
    const channel = new Float32Array(block.numberOfFrames);
    block.copyTo(channel, { planeIndex, format: "f32-planar" });
    return channel;
  });
}

async function captureBlocks(
  blocks: ReadableStream<AudioData>,
  onSamples: OnSamples,
  signal: AbortSignal,
): Promise<void> {
  const reader = blocks.getReader();
  const stop = () => void reader.cancel().catch(() => undefined);
  signal.addEventListener("abort", stop);
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) {
      const [channels, { sampleRate }] = [channelsOf(next.value), next.value];
      next.value.close();
      onSamples(toMono(channels), sampleRate);
    }
  } finally {
    signal.removeEventListener("abort", stop);
    stop();
  }
}

async function captureWithWebAudio(
  track: MediaStreamTrack,
  onSamples: OnSamples,
  signal: AbortSignal,
): Promise<void> {
  const context = new AudioContext();
  const began = performance.now();
  let timer: ReturnType<typeof setInterval> | undefined;
  try {
    const source = context.createMediaStreamSource(new MediaStream([track]));
    const processor = context.createScriptProcessor(BLOCK_FRAMES, 1, 1);
    // It runs only if it leads somewhere. Its output is silence.
    source.connect(processor).connect(context.destination);
    await new Promise<void>((resolve, reject) => {
      let blocksSinceEnd = 0;
      processor.onaudioprocess = ({ inputBuffer }) => {
        onSamples(inputBuffer.getChannelData(0).slice(), context.sampleRate);
        // The track's last samples may be in the block that is still being filled.
        if (track.readyState === "ended" && ++blocksSinceEnd > 1) resolve();
      };
      // `track.stop()` fires no event, and a context that may not start says nothing.
      timer = setInterval(() => {
        if (signal.aborted) resolve();
        else if (context.state === "running") return;
        else if (track.readyState === "ended") resolve();
        else if (context.currentTime > 0 || performance.now() - began < START_MS)
          context.resume().catch(reject);
        else {
          const message =
            "the browser did not start its audio; call listen after a click or a key press, on a device that has an audio output";
          reject(new MinnowError("backend-unavailable", message));
        }
      }, CHECK_EVERY_MS);
    });
    processor.onaudioprocess = null;
    source.disconnect();
  } finally {
    clearInterval(timer);
    void context.close().catch(() => undefined);
  }
}

/** Resolves when the track has ended or `signal` has aborted. It never stops the track, which is the app's. */
export async function capture(
  track: MediaStreamTrack,
  onSamples: OnSamples,
  signal: AbortSignal,
): Promise<void> {
  if (track.readyState === "ended" || signal.aborted) return;
  const Processor = (globalThis as { MediaStreamTrackProcessor?: TrackProcessor }).MediaStreamTrackProcessor;
  if (!Processor) return captureWithWebAudio(track, onSamples, signal);
  return captureBlocks(new Processor({ track, maxBufferSize: QUEUED_BLOCKS }).readable, onSamples, signal);
}
