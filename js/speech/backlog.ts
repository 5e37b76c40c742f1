// The utterances that have ended, and wait to be transcribed.
//
// Whisper takes about as long for a word as for 30 seconds. So a device that has fallen behind catches up by
// putting all the utterances that fit into one window.

import type { Transcript } from "../client/types.js";
import { concat, SAMPLE_RATE, totalLength, WINDOW_SAMPLES } from "./samples.js";

/** The silence between two utterances, which makes the model end a segment there. */
const GAP = new Float32Array(SAMPLE_RATE / 2);

export interface Batch {
  samples: Float32Array;
  /** The middle of each gap, in seconds. */
  cuts: number[];
}

/** Removes the first utterances from `backlog`: at least one, and as many as fit a window. */
export function takeBatch(backlog: Float32Array[]): Batch {
  const parts = backlog.splice(0, 1);
  const cuts = [];
  while (backlog[0] && totalLength([...parts, GAP, backlog[0]]) <= WINDOW_SAMPLES) {
    cuts.push((totalLength(parts) + GAP.length / 2) / SAMPLE_RATE);
    parts.push(GAP, ...backlog.splice(0, 1));
  }
  return { samples: concat(parts), cuts };
}

/** Each utterance's text, if it has any. Two that share a segment stay together. */
export function splitText({ text, segments }: Transcript, { cuts }: Batch): string[] {
  const starts = [0];
  let [position, utterance] = [0, 0];
  for (const segment of segments) {
    const index = cuts.filter((cut) => cut < (segment.start + segment.end) / 2).length;
    if (index > utterance) starts.push(position);
    utterance = index;
    // Only the whole text says whether the language puts spaces between segments.
    position = Math.max(position, text.indexOf(segment.text, position) + segment.text.length);
  }
  return starts.map((start, index) => text.slice(start, starts[index + 1]).trim()).filter(Boolean);
}
