//! Whisper's rules for what may come next. A window's tokens are segments, each of them a timestamp, text, and a later
//! timestamp.

use minnow_engine::{Token, generation::log_sum_exp, tokenizer::WhisperTokens};

/// The first segment starts within a second.
const MAX_FIRST_TIMESTAMP: usize = 50;

/// Sets to −∞ the logit of each token that may not follow `sampled`.
pub fn apply(logits: &mut [f32], sampled: &[Token], special: &WhisperTokens) {
    const BANNED: f32 = f32::NEG_INFINITY;
    special.suppressed.iter().for_each(|&token| logits[token as usize] = BANNED);
    let (others, timestamps) = logits.split_at_mut(special.first_timestamp as usize);
    let time = |token: &Token| token.checked_sub(special.first_timestamp).map(|time| time as usize);
    let mut latest_first = sampled.iter().rev().map(time);
    match (latest_first.next(), latest_first.next()) {
        (None, _) => {
            others.fill(BANNED);
            timestamps.iter_mut().skip(MAX_FIRST_TIMESTAMP + 1).for_each(|logit| *logit = BANNED);
        }
        // A segment has ended, and the next may start at the same time.
        (Some(Some(end)), Some(None)) => {
            others[..special.end as usize].fill(BANNED);
            timestamps[..end].fill(BANNED);
        }
        // A segment has started.
        (Some(Some(_)), _) => timestamps.fill(BANNED),
        (Some(None), _) => timestamps[..=sampled.iter().rev().find_map(time).unwrap_or(0)].fill(BANNED),
    }
    // The probability of a timestamp is spread over many neighbours, so they count as one token.
    if log_sum_exp(timestamps) > others.iter().copied().fold(BANNED, f32::max) {
        others.fill(BANNED);
    }
}
