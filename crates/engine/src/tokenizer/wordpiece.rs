//! BERT's WordPiece: each word is split greedily into the longest tokens that match, from the left.
//!
//! Where checkpoints mark the tokens inside a word with `##`, GGUF marks those that start one, with `▁`.

use alloc::{string::String, vec::Vec};

use super::{
    sentencepiece::SPACE,
    unicode::{AccentStripper, INVISIBLE, ISOLATED, is},
    vocabulary::Vocabulary,
};
use crate::{Result, Token, gguf::Metadata};

/// A longer word is unknown, which also bounds the search.
const MAX_WORD_CHARS: usize = 100;

pub struct WordPiece {
    lowercases: bool,
    accents: Option<AccentStripper>,
    unknown: Option<Token>,
    longest_token_bytes: usize,
}

impl WordPiece {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary, unknown: Option<Token>) -> Result<Self> {
        let lowercases = metadata.bool("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
        let strips = metadata.bool("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercases);
        let longest_token_bytes = vocabulary.entries().map(|(_, text, _)| text.len()).max().unwrap_or(0);
        Ok(Self { lowercases, accents: strips.then(AccentStripper::new), unknown, longest_token_bytes })
    }

    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        let mut plain = String::with_capacity(text.len());
        for character in text.chars().filter(|&character| !is(character, INVISIBLE)) {
            match &self.accents {
                Some(accents) if !character.is_ascii() => accents.push_stripped(character, &mut plain),
                _ => plain.push(character),
            }
        }
        let mut word = String::from(SPACE);
        for character in plain.chars().chain([' ']) {
            let stands_alone = is(character, ISOLATED);
            if stands_alone || character.is_whitespace() {
                self.end_word(&mut word, vocabulary, tokens);
            }
            if self.lowercases && !character.is_whitespace() {
                word.extend(minnow_case::to_lowercase(character));
            } else if !character.is_whitespace() {
                word.push(character);
            }
            if stands_alone {
                self.end_word(&mut word, vocabulary, tokens);
            }
        }
    }

    /// Encodes the word and clears it, except for its leading `▁`.
    #[inline(never)]
    fn end_word(&self, word: &mut String, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        let before = tokens.len();
        if word.len() > SPACE.len() && self.encode_word(word, vocabulary, tokens).is_none() {
            tokens.truncate(before);
            tokens.extend(self.unknown);
        }
        word.truncate(SPACE.len());
    }

    fn encode_word(&self, word: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) -> Option<()> {
        if word[SPACE.len()..].chars().nth(MAX_WORD_CHARS).is_some() {
            return None;
        }
        let mut rest = word.as_bytes();
        let mut shortest = SPACE.len() + 1;
        while !rest.is_empty() {
            let (token, length) = (shortest..=rest.len().min(self.longest_token_bytes))
                .rev()
                .find_map(|length| Some((vocabulary.find_ordinary(&rest[..length])?, length)))?;
            tokens.push(token);
            rest = &rest[length..];
            shortest = 1;
            // The text's own U+2581 would pass for the start of a word.
            if rest.starts_with(SPACE.as_bytes()) {
                return None;
            }
        }
        Some(())
    }
}
