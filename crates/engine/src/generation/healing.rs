//! Token healing. A prompt that ends inside a word has tokens that the model never saw in that word:
//! `"Washing"` and `"t"` are not how `"Washington"` begins. So they are removed, and the reply is made to
//! start with their text.

use alloc::{boxed::Box, vec, vec::Vec};
use core::cmp::Ordering;

use super::{Constraint, Generation};
use crate::{Result, Token, tokenizer::Tokenizer};

/// The most tokens that a part of one token is likely to be split into.
const MAX_REMOVED_TOKENS: usize = 6;

/// A token that may be sampled once the reply has spelled `start` bytes of the removed text.
struct Candidate {
    token: Token,
    start: usize,
    /// It is past the removed text if the token adds some of its own.
    end: usize,
}

pub struct TokenHealing {
    /// How many tokens to remove from the end of the text.
    pub removed_tokens: usize,
    removed_bytes: usize,
    candidates: Vec<Candidate>,
    spelled_bytes: usize,
    vocab_size: usize,
}

impl TokenHealing {
    /// Finds the most tokens at the end of `text` that together are the start of a longer token. Returns
    /// `None` if there are none.
    pub fn new(tokenizer: &Tokenizer, text: &[Token]) -> Option<Self> {
        let last = text.iter().rev().take(MAX_REMOVED_TOKENS);
        let removable = last.take_while(|&&token| tokenizer.is_text(token)).count();
        (1..=removable).rev().find_map(|count| {
            let mut bytes = Vec::new();
            let mut boundaries = vec![0];
            for &token in &text[text.len() - count..] {
                bytes.extend(tokenizer.piece(token));
                boundaries.push(bytes.len());
            }
            let mut candidates = candidates_at(tokenizer, &bytes, &boundaries, 0);
            candidates.iter().find(|candidate| candidate.end > bytes.len())?;
            for &start in &boundaries[1..count] {
                candidates.extend(candidates_at(tokenizer, &bytes, &boundaries, start));
            }
            Some(Self {
                removed_tokens: count,
                removed_bytes: bytes.len(),
                candidates,
                spelled_bytes: 0,
                vocab_size: tokenizer.len(),
            })
        })
    }

    fn allowed(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.start == self.spelled_bytes)
    }
}

/// The tokens that spell `bytes` from `start`. One that stops short of their end must stop where a token of
/// the prompt did. Otherwise the model could choose a bare space, meaning to write a number, and then be forced
/// through a spelling that it has never seen.
fn candidates_at(tokenizer: &Tokenizer, bytes: &[u8], boundaries: &[usize], start: usize) -> Vec<Candidate> {
    let rest = &bytes[start..];
    let candidate = |token: Token| {
        let piece = tokenizer.piece(token);
        let end = start + piece.len();
        let fits = match piece.len().cmp(&rest.len()) {
            Ordering::Less => rest.starts_with(piece) && boundaries.contains(&end),
            _ => piece.starts_with(rest),
        };
        (fits && tokenizer.is_text(token)).then_some(Candidate { token, start, end })
    };
    (0..tokenizer.len() as Token).filter_map(candidate).collect()
}

impl Constraint for TokenHealing {
    fn allows(&mut self, token: Token) -> Result<bool> {
        Ok(self.allowed().any(|candidate| candidate.token == token))
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        let mut words = vec![0; self.vocab_size.div_ceil(32)];
        self.allowed().for_each(|&Candidate { token, .. }| words[token as usize / 32] |= 1 << (token % 32));
        Ok(words)
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        let accepted = self.allowed().find(|candidate| candidate.token == token);
        self.spelled_bytes = accepted.map_or(self.spelled_bytes, |candidate| candidate.end);
        Ok(())
    }
}

/// How far a reply is through the text that token healing removed from its prompt.
#[derive(Default)]
pub struct HealingProgress {
    bytes_left: usize,
    /// How much `max_tokens` may still grow before the reply would pass the end of the context.
    spare_room: usize,
    /// How many of the reply's first tokens spelled only removed text. They count as the prompt's.
    pub prompt_tokens: usize,
}

impl Generation {
    /// Makes the reply start with the removed text, which is left out of `text`. `room` is as for
    /// [`new`](Self::new). The reply must have no other constraint.
    pub fn heal(&mut self, healing: TokenHealing, room: usize) {
        self.healing.bytes_left = healing.removed_bytes;
        self.healing.spare_room = room - self.max_tokens;
        self.constraint = Some(Box::new(healing));
    }

    /// Returns the part of a token's `piece` that is new. Once the removed text is spelled, the constraint
    /// goes, so that a back end can sample again.
    pub(super) fn skip_healed<'a>(&mut self, piece: &'a [u8]) -> &'a [u8] {
        let healing = &mut self.healing;
        if healing.bytes_left == 0 {
            return piece;
        }
        let (old, new) = piece.split_at(healing.bytes_left.min(piece.len()));
        healing.bytes_left -= old.len();
        if new.is_empty() {
            healing.prompt_tokens += 1;
            self.max_tokens += usize::from(healing.prompt_tokens <= healing.spare_room);
        }
        if healing.bytes_left == 0 {
            self.constraint = None;
        }
        new
    }
}
