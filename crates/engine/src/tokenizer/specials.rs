//! Finds special tokens (control and user-defined) in text, with a trie.

use alloc::vec::Vec;

use hashbrown::HashMap;

use super::vocabulary::{TokenKind, Vocabulary};
use crate::{
    Result, Token, ensure,
    gguf::{Metadata, Value, ValueType},
};

/// Bounds the work at each position of a text. Real special tokens are under 100 bytes.
const MAX_BYTES: usize = 256;
/// Bounds the trie. Gemma 3, with its 6,000 spare tokens, has about 80 kB.
const MAX_TOTAL_BYTES: usize = 4 << 20;

/// The metadata keys that list the tokens with `lstrip` and with `rstrip`, which absorb the white space
/// before or after them. GGUF has no standard key for this.
pub const TRIM_KEYS: [&str; 2] = ["tokenizer.minnow.lstrip_token_ids", "tokenizer.minnow.rstrip_token_ids"];

pub enum Segment<'a> {
    Text(&'a str),
    Special(Token),
}

/// A trie of the texts of control and user-defined tokens. Node 0 is the root.
pub struct Specials {
    children: HashMap<(u32, u8), u32>,
    tokens: Vec<Option<Token>>,
    /// For every token, whether it is in each list of [`TRIM_KEYS`].
    trims: Vec<[bool; 2]>,
}

impl Specials {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let trims = trims(metadata, vocabulary)?;
        let mut trie = Self { children: HashMap::new(), tokens: alloc::vec![None], trims };
        // A text that is not UTF-8 could match part of a character.
        let usable = |text: &[u8]| !text.is_empty() && str::from_utf8(text).is_ok();
        let mut total = 0;
        // Control tokens go in last, so that one wins over a user-defined token of the same text.
        let user_defined = vocabulary.entries().filter(|entry| entry.2 == TokenKind::UserDefined);
        let control = vocabulary.entries().filter(|entry| entry.2.is_control());
        for (token, text, _) in user_defined.chain(control).filter(|entry| usable(entry.1)) {
            total += text.len();
            ensure!(
                text.len() <= MAX_BYTES && total <= MAX_TOTAL_BYTES,
                UnsupportedModel,
                "special token {token} passes the limit of {MAX_BYTES} bytes each and 4 MiB in all"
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

    /// The longest wanted token at the start of `text`, with its length.
    fn longest(&self, text: &str, is_wanted: &dyn Fn(Token) -> bool) -> Option<(Token, usize)> {
        let mut node = 0;
        let mut longest = None;
        for (at, byte) in text.bytes().enumerate() {
            let Some(&child) = self.children.get(&(node, byte)) else { break };
            node = child;
            let found = self.tokens[node as usize].filter(|&token| is_wanted(token));
            longest = found.map(|token| (token, at + 1)).or(longest);
        }
        longest
    }

    /// Splits at the leftmost, longest wanted tokens that have no part between a pair of `mark`s.
    #[inline(never)]
    pub fn split<'a>(
        &self,
        text: &'a str,
        mark: Option<char>,
        is_wanted: &dyn Fn(Token) -> bool,
        emit: &mut dyn FnMut(Segment<'a>),
    ) {
        let is_blank = |character: char| character.is_whitespace() || Some(character) == mark;
        let mut start = 0;
        let mut is_marked = false;
        for (at, first) in text.char_indices() {
            is_marked ^= Some(first) == mark;
            if at >= start
                && !is_marked
                && let Some((token, length)) = self.longest(&text[at..], is_wanted)
                && mark.is_none_or(|mark| !text[at..at + length].contains(mark))
            {
                let [trims_before, trims_after] = self.trims[token as usize];
                let before = &text[start..at];
                let after = &text[at + length..];
                let before = if trims_before { before.trim_end_matches(is_blank) } else { before };
                if !before.is_empty() {
                    emit(Segment::Text(before));
                }
                emit(Segment::Special(token));
                start =
                    text.len() - if trims_after { after.trim_start_matches(is_blank) } else { after }.len();
            }
        }
        if start < text.len() {
            emit(Segment::Text(&text[start..]));
        }
    }
}

fn trims(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Vec<[bool; 2]>> {
    let mut trims = alloc::vec![[false; 2]; vocabulary.len()];
    // Published Phi-3 files have no such list, so that vocabulary is recognised by a token that only it has.
    if !metadata.0.contains_key(TRIM_KEYS[1]) && vocabulary.find(b"<|placeholder6|>").is_some() {
        for (token, text, _) in vocabulary.entries() {
            trims[token as usize][1] = text == b"</s>" || text.starts_with(b"<|") && text != b"<|endoftext|>";
        }
    }
    for (side, key) in TRIM_KEYS.into_iter().enumerate() {
        let Some(listed) = metadata.array(key, ValueType::I32)? else { continue };
        for value in listed.values() {
            let token = if let Value::Int(token, _) = value { token as usize } else { usize::MAX };
            ensure!(token < trims.len(), CorruptModel, "metadata {key} is outside the vocabulary");
            trims[token][side] = true;
        }
    }
    Ok(trims)
}
