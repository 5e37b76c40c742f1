// Detects a sustained drop in decode speed, as from thermal throttling or power saving.

/** The median of this many replies must be slow, so that one outlier is not a slowdown. */
const REPLIES = 3;
const SLOW = 0.6;
/** Hysteresis: well above `SLOW`, so that a speed near that threshold is counted once. */
const RECOVERED = 0.8;
/** A shorter reply's speed is mostly noise. */
const MIN_TOKENS = 8;

export class SlowdownDetector {
  /** Keyed by log2 of the context's length, since decoding is naturally slower in a longer context. */
  readonly #depths = new Map<number, { recent: number[]; best: number }>();
  #isSlow = false;

  /** Records a reply that ran alone. Returns whether a slowdown began with it. */
  record(promptTokens: number, completionTokens: number, tokensPerSecond: number): boolean {
    if (completionTokens < MIN_TOKENS) return false;
    const depth = Math.max(8, Math.ceil(Math.log2(promptTokens + completionTokens / 2)));
    const seen = this.#depths.get(depth) ?? { recent: [], best: 0 };
    this.#depths.set(depth, seen);
    seen.recent = [...seen.recent, tokensPerSecond].slice(-REPLIES);
    if (seen.recent.length < REPLIES) return false;
    const median = [...seen.recent].sort((a, b) => a - b)[(REPLIES - 1) / 2] ?? 0;
    seen.best = Math.max(seen.best, median);
    const wasSlow = this.#isSlow;
    this.#isSlow = median < seen.best * (wasSlow ? RECOVERED : SLOW);
    return this.#isSlow && !wasSlow;
  }
}
