//! SentencePiece's normalizer, `precompiled_charsmap`: rules that replace characters, usually with their NFKC
//! form.
//!
//! The rules are applied as Hugging Face's `tokenizers` applies them, so that an embedding can be compared with
//! one from sentence-transformers. SentencePiece and llama.cpp take the longest rule at each position instead,
//! which differs on some decomposed text: they compose kana and Hangul, for example.

use alloc::{string::String, vec::Vec};

use super::unicode::{INVISIBLE, MARK, is};
use crate::{
    Result, ensure, error,
    gguf::{Metadata, Value, ValueType},
};

pub const CHARSMAP_KEY: &str = "tokenizer.ggml.precompiled_charsmap";

/// A longer grapheme cluster is normalized a character at a time.
const MAX_CLUSTER_BYTES: usize = 5;
/// Bounds how much a text can grow. NFKC's longest is 33 bytes.
const MAX_REPLACEMENT_BYTES: usize = 64;

/// With no rules, it changes nothing.
#[derive(Default)]
pub struct Charsmap {
    /// A double-array trie of the texts to replace, in the layout of Darts-clone.
    units: Vec<u32>,
    /// Each ends with a zero byte. A leaf of the trie has an offset into them.
    replacements: String,
}

impl Charsmap {
    /// The file has the trie's size in bytes, the trie, and the replacements.
    pub fn new(metadata: &Metadata) -> Result<Self> {
        let damaged = || error!(CorruptModel, "metadata {CHARSMAP_KEY} is damaged");
        let bytes = match metadata.0.get(CHARSMAP_KEY) {
            None => return Ok(Self::default()),
            Some(Value::Array(array)) if matches!(array.kind(), ValueType::U8 | ValueType::I8) => {
                array.bytes()
            }
            Some(_) => return Err(damaged()),
        };
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let (size, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
        let (trie, rest) = rest.split_at_checked(u32::from_le_bytes(*size) as usize).ok_or_else(damaged)?;
        let replacements = str::from_utf8(rest).map_err(|_| damaged())?;
        ensure!(
            rest.split(|&byte| byte == 0).all(|text| text.len() <= MAX_REPLACEMENT_BYTES),
            CorruptModel,
            "metadata {CHARSMAP_KEY} has a replacement of over {MAX_REPLACEMENT_BYTES} bytes"
        );
        let units = trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect();
        Ok(Self { units, replacements: replacements.into() })
    }

    /// The replacement of the shortest rule that `text` starts with. An index that leaves the trie or the
    /// replacements, as in a damaged file, matches nothing.
    #[inline(never)]
    fn replacement(&self, text: &str) -> Option<&str> {
        // A unit has its byte in bits 0 to 7, and in bit 8 whether a rule ends there. Bits 10 and up are XORed
        // with its index to find its children, after a shift by 8 if bit 9 is set. A leaf has bit 31.
        const LEAF: u32 = 1 << 31;
        let children = |unit: u32| ((unit >> 10) << (8 * (unit >> 9 & 1))) as usize;
        let mut index = children(*self.units.first()?);
        for byte in text.bytes().take_while(|&byte| byte != 0) {
            index ^= byte as usize;
            let unit = *self.units.get(index).filter(|&&unit| unit & (LEAF | 0xff) == byte.into())?;
            index ^= children(unit);
            if unit >> 8 & 1 == 1 {
                let rest = self.replacements.get((self.units.get(index)? & !LEAF) as usize..)?;
                return rest.get(..rest.bytes().position(|byte| byte == 0)?);
            }
        }
        None
    }

    /// Gives `emit` the normalized text, in pieces.
    pub fn normalize(&self, mut text: &str, emit: &mut dyn FnMut(&str)) {
        while !text.is_empty() {
            let mut cluster;
            (cluster, text) = text.split_at(cluster_length(text));
            if cluster.len() <= MAX_CLUSTER_BYTES
                && let Some(replacement) = self.replacement(cluster)
            {
                emit(replacement);
                continue;
            }
            while !cluster.is_empty() {
                let character;
                (character, cluster) = cluster.split_at(cluster.ceil_char_boundary(1));
                emit(self.replacement(character).unwrap_or(character));
            }
        }
    }
}

/// The bytes of a text's first grapheme cluster. Unicode's rules for Hangul and emoji are left out, since they
/// only join characters that together pass [`MAX_CLUSTER_BYTES`]. So is that for prefixes, such as U+0600.
fn cluster_length(text: &str) -> usize {
    let first = text.ceil_char_boundary(1);
    if text.starts_with("\r\n") {
        return 2;
    }
    let extends = |character| {
        is(character, MARK)
            || matches!(
                character,
                '\u{e33}' | '\u{eb3}' | '\u{200c}' | '\u{200d}' | '\u{ff9e}' | '\u{ff9f}' | '\u{1f3fb}'
                    ..='\u{1f3ff}'
            )
    };
    let stands_alone = |character: char| match character {
        '\u{2028}' | '\u{2029}' => true,
        '\u{fffd}' => false,
        _ => character.is_control() || is(character, INVISIBLE) && !extends(character),
    };
    if text.starts_with(stands_alone) {
        return first;
    }
    text.len() - text[first..].trim_start_matches(extends).len()
}
