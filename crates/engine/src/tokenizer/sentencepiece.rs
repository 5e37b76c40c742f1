//! SentencePiece's byte-pair model: pairs join by the score of the token that they make.

use alloc::{string::String, vec::Vec};
use core::array;

use super::{
    merge::{Merger, Symbol},
    vocabulary::{TokenKind, Vocabulary},
};
use crate::{
    Result, Token, ensure,
    gguf::{Metadata, Value, ValueType},
};

const SPACE: &str = "\u{2581}";

pub fn decode(spelled: &[u8], kind: TokenKind) -> Vec<u8> {
    let text = String::from_utf8_lossy(spelled);
    let byte = || u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
    match byte().filter(|_| kind == TokenKind::Byte) {
        Some(byte) => alloc::vec![byte],
        None => text.replace(SPACE, " ").into_bytes(),
    }
}

pub struct SentencePiece {
    pub adds_space_prefix: bool,
    /// Lower for a higher score.
    ranks: Vec<u32>,
    /// What spells a character that has no token.
    byte_tokens: [Option<Token>; 256],
}

impl SentencePiece {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary, unknown: Option<Token>) -> Result<Self> {
        let scores =
            metadata.require("tokenizer.ggml.scores", |metadata, key| metadata.array(key, ValueType::F32))?;
        ensure!(
            scores.len() == vocabulary.len(),
            CorruptModel,
            "the vocabulary's tokens and scores differ in number"
        );
        Ok(Self {
            adds_space_prefix: metadata.bool("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            ranks: scores
                .values()
                .map(|score| if let Value::Float(score, _) = score { rank(score as f32) } else { 0 })
                .collect(),
            byte_tokens: array::from_fn(|byte| {
                vocabulary.find(alloc::format!("<0x{byte:02X}>").as_bytes()).or(unknown)
            }),
        })
    }

    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, merger: &mut Merger, tokens: &mut Vec<Token>) {
        let mut spelled = text.replace(' ', SPACE);
        if self.adds_space_prefix {
            spelled.insert_str(0, SPACE);
        }
        let bytes = spelled.as_bytes();
        let characters = spelled.char_indices().map(|(at, letter)| {
            let range = at..at + letter.len_utf8();
            Symbol { token: vocabulary.find_ordinary(&bytes[range.clone()]), bytes: range }
        });
        let join = |left: &Symbol, right: &Symbol| {
            let token = vocabulary.find_ordinary(&bytes[left.bytes.start..right.bytes.end])?;
            Some((self.ranks[token as usize], token))
        };
        for symbol in merger.merge(characters, join) {
            match symbol.token {
                Some(token) => tokens.push(token),
                None => tokens.extend(
                    bytes[symbol.bytes.clone()].iter().filter_map(|&byte| self.byte_tokens[byte as usize]),
                ),
            }
        }
    }
}

/// Maps floats to integers in the opposite order. Adding zero makes −0 and 0 equal.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { bits ^ 0x7fff_ffff }
}
