//! Prompt lookup decoding (n-gram speculation): finds the longest earlier match for the end of the context,
//! and proposes the tokens that followed it.

use minnow_engine::{Token, limits::MAX_DRAFT_TOKENS, scheduler::is_media_token};

use super::{CONFIDENCE_LEVELS, DraftToken};

/// The match length at which each confidence level begins.
const MATCH_LENGTHS: [usize; CONFIDENCE_LEVELS] = [1, 2, 3, 4, 6, 10, 20];

pub(super) fn propose(tokens: &[Token]) -> Vec<DraftToken> {
    let mut length = 0;
    let mut next = 0;
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end]
            .iter()
            .rev()
            .zip(tokens.iter().rev())
            .take(2 * MATCH_LENGTHS[CONFIDENCE_LEVELS - 1]);
        let matched = pairs.take_while(|(earlier, later)| earlier == later).count();
        if matched > length {
            length = matched;
            next = end;
        }
    }
    // A match near the end continues into the tokens that it proposes. Each draft token assumes those before
    // it, so its match is one token longer.
    let following = tokens[next..].iter().cycle().take(if length > 0 { MAX_DRAFT_TOKENS } else { 0 });
    let following = following.take_while(|&&token| !is_media_token(token));
    let level = |length: usize| MATCH_LENGTHS.partition_point(|&threshold| threshold <= length) - 1;
    following.zip(length..).map(|(&token, length)| DraftToken { token, level: level(length) }).collect()
}
