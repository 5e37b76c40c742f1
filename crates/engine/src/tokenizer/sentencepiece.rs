//! SentencePiece's BPE model, which merges characters, with byte fallback for those that have no token.

use alloc::{string::String, vec::Vec};
use core::array;

use super::{
    merge::{Merger, Merges, Symbol},
    vocabulary::{TokenKind, Vocabulary},
};
use crate::{
    Result, Token, ensure,
    gguf::{Metadata, ValueType},
};

pub const SPACE: &str = "\u{2581}";

pub fn decode(escaped: &[u8], kind: TokenKind) -> Vec<u8> {
    let text = String::from_utf8_lossy(escaped);
    let byte = || u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
    match byte().filter(|_| kind == TokenKind::Byte) {
        Some(byte) => alloc::vec![byte],
        None => text.replace(SPACE, " ").into_bytes(),
    }
}

/// Which pair merges first.
pub enum MergeOrder {
    /// The one that makes the token with the highest score. This has each token's rank, which is lower for a
    /// higher score.
    Scores(Vec<u32>),
    /// The one that comes first in the list of merges, as in Gemma 4.
    Listed(Merges),
}

impl MergeOrder {
    pub fn by_scores(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        Ok(Self::Scores(scores(metadata, vocabulary)?.into_iter().map(rank).collect()))
    }
}

pub fn scores(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Vec<f32>> {
    let scores =
        metadata.require("tokenizer.ggml.scores", |metadata, key| metadata.array(key, ValueType::F32))?;
    ensure!(
        scores.len() == vocabulary.len(),
        CorruptModel,
        "the vocabulary's tokens and scores differ in number"
    );
    Ok(scores.bytes().as_chunks().0.iter().map(|&score| f32::from_le_bytes(score)).collect())
}

pub struct SentencePiece {
    pub adds_space_prefix: bool,
    order: MergeOrder,
    /// The byte fallback tokens, for characters that have no token.
    byte_tokens: [Option<Token>; 256],
}

impl SentencePiece {
    pub fn new(
        metadata: &Metadata,
        vocabulary: &Vocabulary,
        order: MergeOrder,
        unknown: Option<Token>,
    ) -> Result<Self> {
        let is_scored = matches!(order, MergeOrder::Scores(_));
        Ok(Self {
            adds_space_prefix: is_scored && metadata.bool("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            order,
            byte_tokens: array::from_fn(|byte| {
                vocabulary.find_ordinary(alloc::format!("<0x{byte:02X}>").as_bytes()).or(unknown)
            }),
        })
    }

    pub fn encode(
        &self,
        text: &str,
        starts_text: bool,
        vocabulary: &Vocabulary,
        merger: &mut Merger,
        tokens: &mut Vec<Token>,
    ) {
        let mut escaped = text.replace(' ', SPACE);
        if self.adds_space_prefix && starts_text {
            escaped.insert_str(0, SPACE);
        }
        let is_listed = matches!(self.order, MergeOrder::Listed(_));
        let mut rest = &escaped[..];
        // With a list of merges, llama.cpp merges nothing across the edge of a run of newlines, and looks a
        // run up whole.
        while !rest.is_empty() {
            let is_run = is_listed && rest.starts_with('\n');
            let end = rest.bytes().position(|byte| is_listed && (byte == b'\n') != is_run);
            let part;
            (part, rest) = rest.split_at(end.unwrap_or(rest.len()));
            match is_run.then(|| vocabulary.find_ordinary(part.as_bytes())).flatten() {
                Some(token) => tokens.push(token),
                None => self.merge(part, vocabulary, merger, tokens),
            }
        }
    }

    fn merge(&self, escaped: &str, vocabulary: &Vocabulary, merger: &mut Merger, tokens: &mut Vec<Token>) {
        let bytes = escaped.as_bytes();
        let character_at = |at: usize| {
            let range = at..escaped.ceil_char_boundary(at + 1);
            Symbol { token: vocabulary.find_ordinary(&bytes[range.clone()]), bytes: range }
        };
        let merge_pair = |left: &Symbol, right: &Symbol| match &self.order {
            MergeOrder::Scores(ranks) => {
                let token = vocabulary.find_ordinary(&bytes[left.bytes.start..right.bytes.end])?;
                Some((ranks[token as usize], token))
            }
            MergeOrder::Listed(merges) => merges.merge_pair(left, right),
        };
        let emit = |symbol: &Symbol, tokens: &mut Vec<Token>| match symbol.token {
            Some(token) => tokens.push(token),
            None => tokens.extend(
                bytes[symbol.bytes.clone()].iter().filter_map(|&byte| self.byte_tokens[byte as usize]),
            ),
        };
        merger.encode(bytes.len(), character_at, merge_pair, emit, tokens);
    }
}

/// Maps floats to integers in the opposite order. Adding zero makes −0 and 0 equal.
fn rank(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { bits ^ 0x7fff_ffff }
}
