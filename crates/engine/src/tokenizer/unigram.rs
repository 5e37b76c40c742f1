//! SentencePiece's Unigram model, which GGUF calls `t5`: of all the ways to split a text into tokens, the
//! Viterbi algorithm finds the one with the highest sum of scores.

use alloc::{string::String, vec::Vec};

use super::{
    charsmap::Charsmap,
    sentencepiece::{SPACE, scores},
    vocabulary::{TokenKind, Vocabulary},
};
use crate::{Result, Token, gguf::Metadata};

/// How far below the rarest token an unknown character scores.
const UNKNOWN_PENALTY: f64 = 10.0;

pub struct Unigram {
    pub adds_space_prefix: bool,
    /// Whether white space is dropped at the ends of a text, and each run of it inside becomes one space.
    removes_extra_spaces: bool,
    charsmap: Charsmap,
    /// Each token's log probability.
    scores: Vec<f32>,
    unknown: Option<Token>,
    unknown_score: f64,
    longest_token_bytes: usize,
    /// Whether any token has a space after its start. If none has, each word is split by itself.
    joins_words: bool,
}

/// The best split of a text up to some byte.
#[derive(Clone, Copy)]
struct Split {
    score: f64,
    /// Where its last token starts.
    start: usize,
    /// `None` for an unknown character.
    token: Option<Token>,
}

impl Unigram {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary, unknown: Option<Token>) -> Result<Self> {
        let scores = scores(metadata, vocabulary)?;
        let mut lowest = 0f32;
        let mut joins_words = false;
        for (token, text, _) in vocabulary.entries().filter(|entry| entry.2 == TokenKind::Normal) {
            lowest = lowest.min(scores[token as usize]);
            joins_words |= text.windows(SPACE.len()).skip(1).any(|bytes| bytes == SPACE.as_bytes());
        }
        let removes_extra_spaces = metadata.bool("tokenizer.ggml.remove_extra_whitespaces")? == Some(true);
        Ok(Self {
            // As in llama.cpp, removing extra spaces puts one before every word.
            adds_space_prefix: metadata.bool("tokenizer.ggml.add_space_prefix")? == Some(true)
                || removes_extra_spaces,
            removes_extra_spaces,
            charsmap: Charsmap::new(metadata)?,
            scores,
            unknown,
            unknown_score: f64::from(lowest) - UNKNOWN_PENALTY,
            longest_token_bytes: vocabulary.longest_to_search()?,
            joins_words,
        })
    }

    pub fn encode(&self, text: &str, starts_text: bool, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        let mut word = String::new();
        let mut splits = Vec::new();
        // Spaces are written only once a character follows them, or the text ends and they are kept.
        let mut spaces = usize::from(self.adds_space_prefix && starts_text && !text.is_empty());
        let mut push = |spaces: usize, character: Option<char>| {
            for _ in 0..spaces {
                if !self.joins_words {
                    self.encode_word(&mut word, vocabulary, &mut splits, tokens);
                }
                word.push_str(SPACE);
            }
            match character {
                Some(character) => word.push(character),
                None => self.encode_word(&mut word, vocabulary, &mut splits, tokens),
            }
        };
        self.charsmap.normalize(text, &mut |piece| {
            for character in piece.chars() {
                match self.removes_extra_spaces {
                    true if character.is_whitespace() => spaces = 1,
                    false if character == ' ' => spaces += 1,
                    _ => push(core::mem::take(&mut spaces), Some(character)),
                }
            }
        });
        push(if self.removes_extra_spaces { 0 } else { spaces }, None);
    }

    /// Encodes the word and clears it. `splits` is only a buffer.
    #[inline(never)]
    fn encode_word(
        &self,
        word: &mut String,
        vocabulary: &Vocabulary,
        splits: &mut Vec<Option<Split>>,
        tokens: &mut Vec<Token>,
    ) {
        splits.clear();
        splits.resize(word.len() + 1, None);
        for (start, first) in word.char_indices() {
            let before = splits[start].map_or(0.0, |split| split.score);
            let shortest = start + first.len_utf8();
            let longest = word.len().min(start + self.longest_token_bytes).max(shortest);
            for end in (shortest..=longest).filter(|&end| word.is_char_boundary(end)) {
                let token = vocabulary.find_in_use(&word.as_bytes()[start..end]);
                let score = match token {
                    Some(token) => before + f64::from(self.scores[token as usize]),
                    None if end == shortest => before + self.unknown_score,
                    None => continue,
                };
                if splits[end].is_none_or(|best| score > best.score) {
                    splits[end] = Some(Split { score, start, token });
                }
            }
        }
        let first = tokens.len();
        let mut end = word.len();
        let mut precedes_unknown = false;
        while let Some(Split { start, token, .. }) = splits[end] {
            // A run of unknown characters is one token.
            tokens.extend(token.or(self.unknown.filter(|_| !precedes_unknown)));
            (end, precedes_unknown) = (start, token.is_none());
        }
        tokens[first..].reverse();
        word.clear();
    }
}
