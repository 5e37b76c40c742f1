// Sends a recording to the model, one 30-second window at a time.
//
// The engine keeps nothing between windows: each call carries the last one's state. So a shared model's next
// owner only has to repeat one call.

import type { Segment, TranscribeOptions, Transcript } from "../client/types.js";
import type { RpcClient } from "../rpc/client.js";
import type { Recording } from "./recordings.js";
import { concat, SAMPLE_RATE, totalLength, WINDOW_SAMPLES } from "./samples.js";

/** Leaves out the scores that only OpenAI's `verbose_json` reports. */
export function plainSegment({ start, end, text }: Segment): Segment {
  return { start, end, text };
}

/** A listener's error is reported as uncaught, as an event listener's is, and the work goes on. */
function notify<T>(listener: ((value: T) => void) | undefined, value: T): void {
  try {
    listener?.(value);
  } catch (thrown) {
    queueMicrotask(() => {
      throw thrown;
    });
  }
}

/** Rejects if the model takes no audio, or refuses the options, which are JSON. The model does not run. */
export async function ensureAccepted(rpc: RpcClient, options: string, signal: AbortSignal): Promise<void> {
  await rpc.call(
    "transcribe",
    { samples: new Float32Array(), isLast: true, options, state: "null" },
    { signal },
  );
}

export async function transcribeWindows(
  rpc: RpcClient,
  { pieces, seconds = 0, ensureWhole }: Recording,
  options: string,
  signal: AbortSignal,
  { onSegment, onProgress }: Pick<TranscribeOptions, "onSegment" | "onProgress"> = {},
): Promise<Transcript> {
  const transcript: Transcript = { text: "", language: null, duration: 0, segments: [] };
  /** The samples that have been read, from the `doneSamples`th on. */
  let held: Float32Array = new Float32Array();
  let doneSamples = 0;
  let hasEnded = false;
  let state = "null";
  do {
    const read = [held];
    // One sample past the window shows that it is not the last.
    while (!hasEnded && totalLength(read) <= WINDOW_SAMPLES) {
      const next = await pieces.next();
      if (next.done) hasEnded = true;
      else read.push(next.value);
    }
    held = concat(read);
    const knownSeconds = (doneSamples + held.length) / SAMPLE_RATE;
    const total = hasEnded ? knownSeconds : Math.max(seconds, knownSeconds);
    if (state === "null") notify(onProgress, { loaded: 0, total });
    // A copy, since posting a view would send all of its buffer.
    const window = { samples: held.slice(0, WINDOW_SAMPLES), isLast: held.length <= WINDOW_SAMPLES };
    const result = await rpc.call("transcribe", { ...window, options, state }, { signal });
    state = JSON.stringify(result.state);
    doneSamples += Math.min(result.advance, held.length);
    held = held.subarray(result.advance);
    transcript.text += result.text;
    transcript.language = result.language;
    transcript.duration = doneSamples / SAMPLE_RATE;
    for (const segment of result.segments) {
      transcript.segments.push(segment);
      notify(onSegment, plainSegment(segment));
      signal.throwIfAborted();
    }
    notify(onProgress, { loaded: transcript.duration, total });
  } while (held.length > 0);
  await ensureWhole?.();
  return { ...transcript, text: transcript.text.trim() };
}
