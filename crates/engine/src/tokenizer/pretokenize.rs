//! Pre-tokenization: splits text into the words that BPE merges within.

use super::scanners::*;
use crate::{Result, error};

pub struct PreTokenizer {
    /// Its names in `tokenizer.ggml.pre`. The first is the one to write.
    pub names: &'static [&'static str],
    /// Each stage splits the pieces of the one before, at its matches.
    stages: &'static [Stage],
    /// Whether a word that is in the vocabulary skips merging.
    pub ignore_merges: bool,
    /// The default for a file with no `add_bos_token` key.
    pub(super) adds_bos: bool,
}

impl PreTokenizer {
    pub const ALL: &[Self] = &[
        Self::merging(&["gpt-2", "phi-2", "olmo", "mpt", "granite-docling"], &[GPT2]),
        Self::merging(&["smollm", "starcoder", "refact"], &[DIGIT, GPT2]),
        Self::ignoring_merges_with_bos(
            &["llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "falcon-h1", "pixtral"],
            &[LLAMA3],
        ),
        Self::merging(&["dbrx", "smaug-bpe"], &[LLAMA3]),
        Self::merging(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]),
        Self::merging(&["qwen35"], &[QWEN35]),
        Self::ignoring_merges_with_bos(&["tekken"], &[TEKKEN]),
        Self::merging(&["gpt-4o"], &[GPT4O]),
        Self::merging(&["falcon"], &[FALCON_PUNCTUATION, GPT2, THREE_DIGITS]),
        Self::merging(&["default"], &[DEFAULT_PUNCTUATION, GPT2, DIGITS, THREE_DIGITS]),
        Self { ignore_merges: true, ..Self::merging(&["minicpm5"], &[UP_TO_THREE_DIGITS, MINICPM5]) },
        Self::merging(
            &["deepseek-llm"],
            &[
                LINE_BREAK,
                DEEPSEEK_LETTERS,
                DEEPSEEK_PUNCTUATION,
                TRAILING_SPACES,
                DEEPSEEK_IDEOGRAPHS,
                DIGITS,
            ],
        ),
    ];

    const fn merging(names: &'static [&'static str], stages: &'static [Stage]) -> Self {
        Self { names, stages, ignore_merges: false, adds_bos: false }
    }

    const fn ignoring_merges_with_bos(names: &'static [&'static str], stages: &'static [Stage]) -> Self {
        Self { names, stages, ignore_merges: true, adds_bos: true }
    }

    /// An unknown name is an error, since the wrong pre-tokenizer would silently give different tokens.
    pub fn named(name: &str) -> Result<&'static Self> {
        let known = Self::ALL.iter().find(|known| known.names.contains(&name));
        known.ok_or_else(|| error!(UnsupportedModel, "the \"{name}\" pre-tokenizer is not supported"))
    }

    /// The regular expressions of its stages, as `tokenizer.json` files give them.
    pub fn patterns(&self) -> impl Iterator<Item = &'static str> {
        self.stages.iter().map(|stage| stage.pattern)
    }

    pub fn split<'a>(&self, text: &'a str, emit: &mut dyn FnMut(&'a str)) {
        split(self.stages, text, emit);
    }
}

fn split<'a>(stages: &[Stage], text: &'a str, emit: &mut dyn FnMut(&'a str)) {
    let [Stage { scan, .. }, later @ ..] = stages else { return emit(text) };
    let mut unmatched = 0;
    let mut at = 0;
    while let Some(character) = text[at..].chars().next() {
        let length = scan(&text[at..]);
        if length == 0 {
            at += character.len_utf8();
            continue;
        }
        if unmatched < at {
            split(later, &text[unmatched..at], emit);
        }
        split(later, &text[at..at + length], emit);
        at += length;
        unmatched = at;
    }
    if unmatched < at {
        split(later, &text[unmatched..], emit);
    }
}
