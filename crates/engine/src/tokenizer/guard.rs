//! Lets a user's text pass through a template and still be known as text.

use alloc::{string::String, vec::Vec};

use super::specials::{MAX_BYTES, Segment, Specials};
use crate::{Result, Token, error};

/// The last plane of private-use characters.
const FIRST_MARK: char = '\u{100000}';

/// How far a template is expected to rearrange a text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caution {
    /// It may trim the text and join it to others. Text that spells no token is all but unchanged, so a
    /// template that looks into it sees what it would without a guard.
    Joining,
    /// It may also cut parts out, change the case, or put the text in brackets. Every character that could
    /// start a token is marked, which also hides tags such as `</think>` from the template.
    Editing,
}

/// Puts a mark after the first character of whatever might become a control token. Encoding removes the
/// marks only after it has found the control tokens, so the rest is tokenized as in the whole prompt.
pub struct TextGuard<'a> {
    control: &'a Specials,
    mark: char,
}

impl<'a> TextGuard<'a> {
    pub(super) fn new<'t>(control: &'a Specials, texts: impl Iterator<Item = &'t str>) -> Result<Self> {
        let mut is_taken = alloc::vec![false; 1 << 16];
        for letter in texts.flat_map(str::chars).filter(|&letter| letter >= FIRST_MARK) {
            is_taken[letter as usize - FIRST_MARK as usize] = true;
        }
        let free = is_taken.iter().rposition(|is_taken| !is_taken);
        let mark = free.and_then(|index| char::from_u32(FIRST_MARK as u32 + index as u32));
        let mark =
            mark.ok_or_else(|| error!(InvalidArgument, "the messages use every private-use character"))?;
        Ok(Self { control, mark })
    }

    pub fn mark(&self) -> char {
        self.mark
    }

    pub fn protect(&self, text: &str, caution: Caution) -> String {
        let mut protected = String::with_capacity(text.len());
        if caution == Caution::Editing && self.is_token_in_brackets(text.trim()) {
            protected.push(self.mark);
        }
        let trimmed = text.trim_end().as_bytes();
        for (at, letter) in text.char_indices() {
            protected.push(letter);
            let rest = &text.as_bytes()[at..];
            let is_suspect = match caution {
                Caution::Joining => {
                    self.control.walk(rest).0.is_some()
                        || trimmed.get(at..).is_some_and(|end| self.control.walk(end).1)
                }
                Caution::Editing => self.control.walk(&rest[..letter.len_utf8()]).1,
            };
            if is_suspect {
                protected.push(self.mark);
            }
        }
        protected
    }

    fn is_token_in_brackets(&self, text: &str) -> bool {
        let start = &text.as_bytes()[..text.len().min(MAX_BYTES)];
        [("<", ">"), ("<|", "|>"), ("[", "]")].iter().any(|(open, close)| {
            self.control.walk(&[open.as_bytes(), start, close.as_bytes()].concat()).0.is_some()
        })
    }

    /// The control tokens that a rendered prompt would be given.
    pub fn control_tokens(&self, prompt: &str) -> Vec<Token> {
        let mut tokens = Vec::new();
        self.control.split(prompt, Some(self.mark), &mut |segment| {
            if let Segment::Special(token) = segment {
                tokens.push(token);
            }
        });
        tokens
    }
}
