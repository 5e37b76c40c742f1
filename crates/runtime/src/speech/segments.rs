//! Cuts a window's tokens at their timestamps, and decides where the next window starts.

use std::ops::Range;

use minnow_engine::{Token, speech::SAMPLE_RATE, tokenizer::WhisperTokens};

/// Timestamps are 0.02 seconds apart.
const TIMESTAMP_SAMPLES: usize = SAMPLE_RATE / 50;

/// Less audio than this is not worth a window: neither as an advance, nor as what is left before a pause.
const MIN_SAMPLES: usize = SAMPLE_RATE;

/// A segment that ends this near to where a window cut the speech may have lost part of its last word.
const CUT_SAMPLES: usize = SAMPLE_RATE / 2;

/// A timestamp's time, in samples from the start of the window.
pub fn timestamp_samples(token: Token, special: &WhisperTokens) -> Option<usize> {
    Some(token.checked_sub(special.first_timestamp)? as usize * TIMESTAMP_SAMPLES)
}

pub struct TimedTokens<'a> {
    /// From the start of the window, and within it.
    pub samples: Range<usize>,
    pub tokens: &'a [Token],
}

/// A window's segments, and how many of its `samples` they account for. `is_whole` says that the model ended the
/// tokens itself.
pub fn cut<'a>(
    (tokens, is_whole): (&'a [Token], bool),
    (samples, ends_in_pause): (usize, bool),
    special: &WhisperTokens,
) -> (Vec<TimedTokens<'a>>, usize) {
    let time = |token: &Token| timestamp_samples(*token, special).map(|time| time.min(samples));
    let mut segments = Vec::new();
    let mut rest = tokens;
    while let Some(start) = rest.first().and_then(time)
        && let Some((last, end)) =
            rest.iter().enumerate().skip(1).find_map(|(at, token)| Some((at, time(token)?)))
    {
        segments.push(TimedTokens { samples: start..end, tokens: &rest[..=last] });
        rest = &rest[last + 1..];
    }
    let end_of = |segments: &[TimedTokens]| segments.last().map_or(0, |segment| segment.samples.end);

    // Ending on a closed segment is how the model says that no speech follows it.
    if rest.is_empty() && is_whole {
        let before_last = end_of(&segments[..segments.len().saturating_sub(1)]);
        if !ends_in_pause && end_of(&segments) + CUT_SAMPLES > samples && before_last >= samples / 2 {
            segments.pop();
            return (segments, before_last);
        }
        return (segments, samples);
    }
    // The next window starts with the unfinished segment, and hears all of it.
    let end = end_of(&segments);
    if end >= MIN_SAMPLES && !(ends_in_pause && end + MIN_SAMPLES > samples) {
        return (segments, end);
    }
    if let [first, _, ..] = rest {
        segments.push(TimedTokens { samples: time(first).unwrap_or(end)..samples, tokens: rest });
    }
    (segments, samples)
}
