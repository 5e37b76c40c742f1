//! Byte-level byte-pair encoding (BPE), as GPT-2 introduced it.

use alloc::{string::String, vec::Vec};
use core::array;

use super::{
    merge::{Merger, Merges, Symbol},
    pretokenize::PreTokenizer,
    vocabulary::Vocabulary,
};
use crate::{Result, Token, bail, gguf::Metadata};

/// GPT-2's `bytes_to_unicode`: a printable byte is written as itself, and the other 68 as U+0100 onwards.
const BYTE_TO_CHAR: [char; 256] = {
    let mut spelling = ['\0'; 256];
    let mut byte = 0;
    let mut substitute = 0x100;
    while byte < 256 {
        spelling[byte] = if matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) {
            byte as u8 as char
        } else {
            substitute += 1;
            char::from_u32(substitute - 1).expect("below the surrogates")
        };
        byte += 1;
    }
    spelling
};

const CHAR_TO_BYTE: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[BYTE_TO_CHAR[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub fn decode(escaped: &[u8]) -> Vec<u8> {
    let bytes = String::from_utf8_lossy(escaped)
        .chars()
        .map(|character| *CHAR_TO_BYTE.get(character as usize)?)
        .collect();
    Option::unwrap_or_else(bytes, || escaped.to_vec())
}

pub struct Bpe {
    pub pre_tokenizer: &'static PreTokenizer,
    byte_tokens: [Option<Token>; 256],
    /// `None` for a vocabulary in tiktoken's form, where tokens are raw bytes, any two that spell a third merge
    /// into it, and its id is the rank of that merge.
    merges: Option<Merges>,
}

impl Bpe {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary, is_tiktoken: bool) -> Result<Self> {
        let Some(name) = metadata.string("tokenizer.ggml.pre")? else {
            bail!(UnsupportedModel, "the file does not name its pre-tokenizer; convert the model again");
        };
        let pre_tokenizer = PreTokenizer::named(name)?;
        let byte_tokens = array::from_fn(|byte| match is_tiktoken {
            true => vocabulary.find_ordinary(&[byte as u8]),
            false => vocabulary.find_ordinary(BYTE_TO_CHAR[byte].encode_utf8(&mut [0; 4]).as_bytes()),
        });
        let merges = if is_tiktoken { None } else { Some(Merges::new(metadata, vocabulary)?) };
        Ok(Self { pre_tokenizer, byte_tokens, merges })
    }

    pub fn encode(&self, text: &str, vocabulary: &Vocabulary, merger: &mut Merger, tokens: &mut Vec<Token>) {
        let mut escaped = String::new();
        self.pre_tokenizer.split(text, &mut |word| {
            if self.pre_tokenizer.ignore_merges && self.merges.is_some() {
                escaped.clear();
                escaped.extend(word.bytes().map(|byte| BYTE_TO_CHAR[byte as usize]));
                if let Some(token) = vocabulary.find_ordinary(escaped.as_bytes()) {
                    return tokens.push(token);
                }
            }
            let byte_at = |at: usize| Symbol {
                bytes: at..at + 1,
                token: self.byte_tokens[word.as_bytes()[at] as usize],
            };
            // A byte with no token has no encoding: the model's own tokenizer drops it too.
            let emit = |symbol: &Symbol, tokens: &mut Vec<Token>| tokens.extend(symbol.token);
            let merge_pair = |left: &Symbol, right: &Symbol| match &self.merges {
                Some(merges) => merges.merge_pair(left, right),
                None => {
                    let joined = &word.as_bytes()[left.bytes.start..right.bytes.end];
                    vocabulary.find_ordinary(joined).map(|token| (token, token))
                }
            };
            merger.encode(word.len(), byte_at, merge_pair, emit, tokens);
        });
    }
}
