//! Tokens that are found by their text, and how to keep a user's text from spelling one.

use alloc::{string::String, vec::Vec};

use hashbrown::{HashMap, HashSet};

use super::vocabulary::{TokenKind, Vocabulary};
use crate::{Result, Token, ensure, error};

/// Bounds the work at each position of a text. Real special tokens are under 100 bytes.
const MAX_BYTES: usize = 256;

pub enum Segment<'a> {
    Text(&'a str),
    Special(Token),
}

/// A trie of token texts. Node 0 is the root.
pub struct Specials {
    children: HashMap<(u32, u8), u32>,
    tokens: Vec<Option<Token>>,
}

impl Specials {
    pub fn new(vocabulary: &Vocabulary, wanted: impl Fn(TokenKind) -> bool) -> Result<Self> {
        let mut trie = Self { children: HashMap::new(), tokens: alloc::vec![None] };
        // A text that is not UTF-8 could match part of a character.
        let usable = |text: &[u8]| !text.is_empty() && str::from_utf8(text).is_ok();
        for (token, text, _) in vocabulary.entries().filter(|&(_, text, kind)| wanted(kind) && usable(text)) {
            ensure!(
                text.len() <= MAX_BYTES,
                UnsupportedModel,
                "special token {token} is over {MAX_BYTES} bytes long"
            );
            let node = text.iter().fold(0, |node, &byte| {
                *trie.children.entry((node, byte)).or_insert_with(|| {
                    trie.tokens.push(None);
                    trie.tokens.len() as u32 - 1
                })
            });
            trie.tokens[node as usize] = Some(token);
        }
        Ok(trie)
    }

    /// The longest token at the start of `text` with its length, and whether the text ended inside the trie.
    fn walk(&self, text: &str) -> (Option<(Token, usize)>, bool) {
        let (mut node, mut longest) = (0, None);
        for (at, byte) in text.bytes().enumerate() {
            let Some(&child) = self.children.get(&(node, byte)) else { return (longest, false) };
            node = child;
            longest = self.tokens[node as usize].map(|token| (token, at + 1)).or(longest);
        }
        (longest, node != 0)
    }

    /// Splits at the leftmost, longest tokens, but not at one whose first character `mark` follows.
    pub fn split<'a>(&self, text: &'a str, mark: Option<char>, emit: &mut dyn FnMut(Segment<'a>)) {
        let mut start = 0;
        for (at, first) in text.char_indices() {
            if at >= start
                && let (Some((token, length)), _) = self.walk(&text[at..])
                && mark.is_none_or(|mark| !text[at + first.len_utf8()..].starts_with(mark))
            {
                if at > start {
                    emit(Segment::Text(&text[start..at]));
                }
                emit(Segment::Special(token));
                start = at + length;
            }
        }
        if start < text.len() {
            emit(Segment::Text(&text[start..]));
        }
    }
}

/// Lets a user's text pass through a template and still be known as text.
///
/// Wherever the text spells a control token, or ends with the start of one, a mark goes in after the
/// first character. Encoding removes the marks only after it has found the control tokens. Other text
/// is not changed, so it is tokenized exactly as it would be in the whole prompt.
pub struct TextGuard<'a> {
    control: &'a Specials,
    mark: char,
}

impl<'a> TextGuard<'a> {
    pub(super) fn new<'t>(control: &'a Specials, texts: impl Iterator<Item = &'t str>) -> Result<Self> {
        let private_use = '\u{100000}'..=char::MAX;
        let taken: HashSet<char> =
            texts.flat_map(str::chars).filter(|letter| private_use.contains(letter)).collect();
        let mark = private_use.rev().find(|letter| !taken.contains(letter));
        Ok(Self {
            control,
            mark: mark
                .ok_or_else(|| error!(InvalidArgument, "the messages use every private-use character"))?,
        })
    }

    pub(super) fn mark(&self) -> char {
        self.mark
    }

    pub fn protect(&self, text: &str) -> String {
        // A template may trim the text and then join it to the next.
        let trimmed = text.trim_end();
        let mut protected = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            protected.push(letter);
            let (token, _) = self.control.walk(&text[at..]);
            if token.is_some() || trimmed.get(at..).is_some_and(|end| self.control.walk(end).1) {
                protected.push(self.mark);
            }
        }
        protected
    }
}
