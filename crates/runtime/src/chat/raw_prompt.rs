//! The tokens of a prompt that bypasses the chat template: text to continue, or to fill in the middle of.

use minnow_engine::{
    Result, Token, error,
    tokenizer::{FimTokens, Tokenizer},
};

use super::prompt::with_bos;

/// A prompt is cut in steps of this fraction of its limit. So while an editor's text grows, the prompt keeps
/// its start for a time, and hits the prefix cache.
const CUT_STEP_DIVISOR: usize = 8;
/// If both must be cut, the suffix gets this fraction of the room, as in llama.cpp.
const SUFFIX_DIVISOR: usize = 4;

pub fn fim_tokens(tokenizer: &Tokenizer) -> Result<FimTokens> {
    tokenizer.fim.ok_or_else(|| {
        error!(
            UnsupportedModel,
            "this model has no tokens to fill in the middle; leave out suffix, or use a code model such as \
             Qwen2.5-Coder"
        )
    })
}

/// The prompt is `opening`, `text`, and then for fill in the middle `suffix` between its two markers.
pub struct RawPrompt {
    opening: Vec<Token>,
    /// What the reply continues.
    text: Vec<Token>,
    suffix: Option<([Token; 2], Vec<Token>)>,
}

impl RawPrompt {
    pub fn from_tokens(tokenizer: &Tokenizer, mut tokens: Vec<Token>) -> Self {
        let has_bos = tokens.first().is_some_and(|&first| Some(first) == tokenizer.bos);
        Self { text: tokens.split_off(usize::from(has_bos)), opening: tokens, suffix: None }
    }

    /// The two texts are a document's, so they never give a control token.
    pub fn fill_in_the_middle(tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Result<Self> {
        let fim = fim_tokens(tokenizer)?;
        Ok(Self {
            opening: with_bos(tokenizer, vec![fim.prefix]),
            text: tokenizer.encode(prefix, false),
            suffix: Some(([fim.suffix, fim.middle], tokenizer.encode_continuation(suffix))),
        })
    }

    /// Drops the tokens furthest from the reply, until at most `limit` are left. Returns how many went.
    pub fn cut_to(&mut self, limit: usize, tokenizer: &Tokenizer) -> usize {
        // A cut never goes through a character that is split among tokens.
        let starts_character = |token: Option<&Token>| {
            token.and_then(|&it| tokenizer.piece(it).first()).is_none_or(|b| b >> 6 != 2)
        };
        let mut room = limit.saturating_sub(self.opening.len());
        let mut dropped = 0;
        if let Some((markers, suffix)) = &mut self.suffix {
            room = room.saturating_sub(markers.len());
            let most = room.saturating_sub(self.text.len()).max(room / SUFFIX_DIVISOR).min(suffix.len());
            let kept = (0..=most).rfind(|&end| starts_character(suffix.get(end))).unwrap_or(0);
            dropped += suffix.drain(kept..).len();
            room -= kept;
        }
        let excess = self.text.len().saturating_sub(room.max(1));
        if excess > 0 {
            let earliest = excess.next_multiple_of((room / CUT_STEP_DIVISOR).max(1));
            let start = (earliest..self.text.len()).find(|&start| starts_character(self.text.get(start)));
            dropped += self.text.drain(..start.unwrap_or(earliest)).len();
        }
        dropped
    }

    /// The whole prompt, and the position in it where the text to continue ends.
    pub fn finish(self) -> (Vec<Token>, usize) {
        let mut tokens = [self.opening, self.text].concat();
        let text_end = tokens.len();
        if let Some(([before, after], suffix)) = self.suffix {
            tokens.extend([before].into_iter().chain(suffix).chain([after]));
        }
        (tokens, text_end)
    }
}
