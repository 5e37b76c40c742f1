//! Guesses that the text goes on as it did the last time that it ended this way.

use minnow_engine::{Token, scheduler::MAX_GUESSES};

use super::{GRADES, Guess};

/// The least length of a match for each grade.
const LENGTHS: [usize; GRADES] = [1, 2, 3, 4, 6, 10, 20];

pub(super) fn guesses(tokens: &[Token]) -> Vec<Guess> {
    let (mut length, mut next) = (0, 0);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(2 * LENGTHS[GRADES - 1]);
        let matched = pairs.take_while(|(earlier, later)| earlier == later).count();
        if matched > length {
            (length, next) = (matched, end);
        }
    }
    // A match near the end runs on into its own copy. Each guess counts on those before, which lengthen the match.
    let following = tokens[next..].iter().cycle().take(if length > 0 { MAX_GUESSES } else { 0 });
    let grade = |length: usize| LENGTHS.partition_point(|&least| least <= length) - 1;
    following.zip(length..).map(|(&token, length)| Guess { token, grade: grade(length) }).collect()
}
