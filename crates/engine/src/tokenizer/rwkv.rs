//! RWKV's "world" tokenizer: from the left, the longest token that matches the text's bytes.

use alloc::vec::Vec;

use super::vocabulary::Vocabulary;
use crate::{Result, Token};

/// GGUF spells a token as Python writes a `bytes` literal, without the quotes.
pub fn unescape(mut escaped: &[u8]) -> Vec<u8> {
    let digit = |byte: u8| char::from(byte).to_digit(16).unwrap_or(0) as u8;
    let mut bytes = Vec::new();
    loop {
        let byte;
        (byte, escaped) = match escaped {
            [b'\\', b'x', high, low, rest @ ..] => (digit(*high) << 4 | digit(*low), rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
    }
}

pub struct Rwkv {
    /// For each pair of bytes, the length of the longest token that starts with it. With the vocabulary's own
    /// index, this does the work of a trie in far less memory.
    longest: Vec<u8>,
}

fn first_pair(text: &[u8]) -> Option<usize> {
    text.first_chunk().map(|&pair| u16::from_le_bytes(pair).into())
}

impl Rwkv {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self> {
        vocabulary.longest_to_search()?;
        let mut longest = alloc::vec![1; 1 << 16];
        for (_, text, _) in vocabulary.entries() {
            if let Some(pair) = first_pair(text) {
                longest[pair] = u8::max(longest[pair], text.len() as u8);
            }
        }
        Ok(Self { longest })
    }

    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, tokens: &mut Vec<Token>) {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            let longest = first_pair(rest).map_or(1, |pair| rest.len().min(self.longest[pair].into()));
            let found = (1..=longest)
                .rev()
                .find_map(|length| Some((vocabulary.find_in_use(&rest[..length])?, length)));
            // Published vocabularies have a token for every byte.
            tokens.extend(found.map(|(token, _)| token));
            rest = &rest[found.map_or(1, |(_, length)| length)..];
        }
    }
}
