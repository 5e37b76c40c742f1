//! The vocabulary: each token's text and type, and a hash index from text to id.

use alloc::vec::Vec;
use core::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::{
    Result, Token, bail, ensure,
    gguf::{Array, Metadata, Value, ValueType},
    weights::MAX_DIMENSION,
};

/// The discriminant is the number in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

impl TokenKind {
    /// Whether only a template, never a user's text, may produce the token.
    pub(super) fn is_control(self) -> bool {
        matches!(self, Self::Control | Self::Unknown)
    }

    fn from_value(value: Value) -> Result<Self> {
        Ok(match value {
            Value::Int(0 | 1, _) => Self::Normal,
            Value::Int(2, _) => Self::Unknown,
            Value::Int(3, _) => Self::Control,
            Value::Int(4, _) => Self::UserDefined,
            Value::Int(5, _) => Self::Unused,
            Value::Int(6, _) => Self::Byte,
            _ => bail!(CorruptModel, "the vocabulary has a token of an unknown type"),
        })
    }
}

/// Bounds the work at each position of a text. RWKV's longest token has 128 bytes, and XLM-R's 48.
const MAX_SEARCHED_BYTES: usize = u8::MAX as usize;

/// Tokens as the file spells them, with a look-up by spelling.
pub struct Vocabulary {
    texts: Array,
    pub kinds: Vec<TokenKind>,
    index: HashTable<Token>,
    hasher: DefaultHashBuilder,
}

impl Vocabulary {
    pub fn new(metadata: &Metadata, texts: Array) -> Result<Self> {
        let count = texts.len();
        ensure!((1..=MAX_DIMENSION).contains(&count), CorruptModel, "the vocabulary has {count} tokens");
        let kinds = match metadata.array("tokenizer.ggml.token_type", ValueType::I32)? {
            Some(kinds) => kinds.values().map(TokenKind::from_value).collect::<Result<_>>()?,
            None => alloc::vec![TokenKind::Normal; count],
        };
        ensure!(
            kinds.len() == count,
            CorruptModel,
            "the vocabulary has {count} tokens but {} types",
            kinds.len()
        );

        let hasher = DefaultHashBuilder::default();
        let mut index = HashTable::with_capacity(count);
        let text_of = |token: &Token| texts.item(*token as usize);
        for (token, text) in (0..).zip(texts.items()) {
            // Of two tokens with one spelling, the later wins, as it does in llama.cpp.
            index
                .entry(
                    hasher.hash_one(text),
                    |other| text_of(other) == text,
                    |other| hasher.hash_one(text_of(other)),
                )
                .insert(token);
        }
        Ok(Self { texts, kinds, index, hasher })
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    /// The token that `tokenizer.ggml.{name}_token_id` gives.
    pub fn named(&self, metadata: &Metadata, name: &str) -> Result<Option<Token>> {
        let key = alloc::format!("tokenizer.ggml.{name}_token_id");
        // Some files write "none" as the largest number.
        let Some(id) = metadata.int(&key)?.filter(|&id| id != u32::MAX as usize) else { return Ok(None) };
        ensure!(id < self.len(), CorruptModel, "metadata {key} is outside the vocabulary");
        Ok(Some(id as Token))
    }

    pub fn entries(&self) -> impl Iterator<Item = (Token, &[u8], TokenKind)> {
        (0..).zip(self.texts.items()).map(|(token, text)| (token, text, self.kinds[token as usize]))
    }

    #[inline(never)]
    pub fn find(&self, text: &[u8]) -> Option<Token> {
        self.index.find(self.hasher.hash_one(text), |&token| self.texts.item(token as usize) == text).copied()
    }

    /// Whether a token is user-defined and spelled as markup is, such as `<tool_call>` or `[THINK]`.
    /// Other user-defined tokens are words, and runs of white space.
    pub fn is_tag(&self, token: Token) -> bool {
        let is_bracket =
            |character: char| !character.is_alphanumeric() && !character.is_whitespace() && character != '▁';
        let is_bracketed = |text: &str| {
            text.chars().count() > 2 && text.starts_with(is_bracket) && text.ends_with(is_bracket)
        };
        self.kinds[token as usize] == TokenKind::UserDefined
            && str::from_utf8(self.texts.item(token as usize)).is_ok_and(is_bracketed)
    }

    /// Like `find`, but leaves out control tokens and tags, which merging ordinary text must never produce.
    #[inline(never)]
    pub fn find_ordinary(&self, text: &[u8]) -> Option<Token> {
        self.find(text).filter(|&token| !self.kinds[token as usize].is_control() && !self.is_tag(token))
    }

    /// Like `find_ordinary`, but also leaves out the tokens that only pad the vocabulary, such as `[PAD7]`.
    pub fn find_in_use(&self, text: &[u8]) -> Option<Token> {
        self.find_ordinary(text).filter(|&token| self.kinds[token as usize] != TokenKind::Unused)
    }

    /// The bytes of the longest token, for an algorithm that looks up a text at each length in turn.
    pub fn longest_to_search(&self) -> Result<usize> {
        let longest = self.texts.items().map(<[u8]>::len).max().unwrap_or(0);
        ensure!(
            longest <= MAX_SEARCHED_BYTES,
            UnsupportedModel,
            "a token of {longest} bytes passes the limit of {MAX_SEARCHED_BYTES}"
        );
        Ok(longest)
    }
}
