// `Model.transcribe`.

import { observed } from "../client/observer.js";
import type { TranscribeOptions, Transcript } from "../client/types.js";
import { ensureKnownOptions, invalidArgument, splitOptions, toJson } from "../rpc/arguments.js";
import type { RpcClient } from "../rpc/client.js";
import { whenAborted, withAnySignal } from "../rpc/signals.js";
import { AudioWorker } from "./audio-worker.js";
import { openRecording } from "./recordings.js";
import { ensureAccepted, plainSegment, transcribeWindows } from "./windows.js";

/** The options that the runtime reads. */
export const DECODING_OPTIONS = ["language", "translate", "prompt", "temperature"];

/** `options` is JSON for the runtime. The segments have all their scores. */
export function transcribeInFull(
  rpc: RpcClient,
  audio: unknown,
  options: string,
  ownSignal: AbortSignal | undefined,
  listeners?: Pick<TranscribeOptions, "onSegment" | "onProgress">,
): Promise<Transcript> {
  const work = withAnySignal([ownSignal], async (signal) => {
    const worker = new AudioWorker(rpc.assetsUrl, signal);
    try {
      await ensureAccepted(rpc, options, signal);
      // The browser's decoder cannot be aborted.
      const recording = await Promise.race([whenAborted(signal), openRecording(audio, worker)]);
      return await transcribeWindows(rpc, recording, options, signal, listeners);
    } finally {
      worker.close();
    }
  });
  return observed(rpc.observer?.request("transcription"), work, () => undefined);
}

export async function transcribe(
  rpc: RpcClient,
  audio: unknown,
  given: TranscribeOptions | undefined,
): Promise<Transcript> {
  const [signal, { onSegment, onProgress, ...options }] = splitOptions(given);
  ensureKnownOptions(options, [...DECODING_OPTIONS, "onSegment", "onProgress", "signal"]);
  if ([onSegment, onProgress].some((listener) => listener != null && typeof listener !== "function"))
    throw invalidArgument("onSegment and onProgress must be functions");
  const transcript = await transcribeInFull(rpc, audio, toJson(options), signal, given ?? {});
  return { ...transcript, segments: transcript.segments.map(plainSegment) };
}
