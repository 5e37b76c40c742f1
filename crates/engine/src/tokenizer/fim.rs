//! Finds the tokens that mark the parts of a fill-in-the-middle prompt (Bavarian et al., 2022).

use super::vocabulary::{TokenKind, Vocabulary};
use crate::{Result, Token, gguf::Metadata};

/// A model fills the gap in `prefix TEXT suffix TEXT middle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FimTokens {
    pub prefix: Token,
    pub suffix: Token,
    pub middle: Token,
}

/// Each token's name in the metadata, and the one that older files use.
const KEYS: [[&str; 2]; 3] = [["fim_pre", "prefix"], ["fim_suf", "suffix"], ["fim_mid", "middle"]];

/// Most files do not name the tokens, so they are recognised by the spellings that llama.cpp knows.
const SPELLINGS: [[&str; 3]; 8] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<PRE>", "<SUF>", "<MID>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<|prefix|>", "<|suffix|>", "<|middle|>"],
];

impl FimTokens {
    /// Returns `None` unless the vocabulary has all three. They then become control tokens, since converters
    /// often mislabel them, and a document must not be able to spell one.
    pub(super) fn find(metadata: &Metadata, vocabulary: &mut Vocabulary) -> Result<Option<Self>> {
        let mut found = [0; 3];
        for (part, [key, old_key]) in KEYS.into_iter().enumerate() {
            let spelled = || SPELLINGS.iter().find_map(|texts| vocabulary.find(texts[part].as_bytes()));
            // Files of models that cannot fill in the middle may have stale ids under the old keys.
            let old = vocabulary.named(metadata, old_key).unwrap_or(None);
            let Some(token) = vocabulary.named(metadata, key)?.or_else(spelled).or(old) else {
                return Ok(None);
            };
            found[part] = token;
        }
        found.iter().for_each(|&token| vocabulary.kinds[token as usize] = TokenKind::Control);
        let [prefix, suffix, middle] = found;
        Ok(Some(Self { prefix, suffix, middle }))
    }
}
