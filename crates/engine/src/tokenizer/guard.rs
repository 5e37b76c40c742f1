//! Prevents special-token injection: a user's text in a prompt cannot form a control token or a template's
//! tag, or any part of one.

use alloc::{string::String, vec::Vec};

use crate::{Result, Token, error};

/// The last plane of private-use characters.
const FIRST_MARK: char = '\u{100000}';

/// Puts a user's text between two marks. Encoding finds control tokens only outside them, and then removes
/// them, so that the rest is tokenized exactly as it would be in the whole prompt.
pub struct TextGuard {
    mark: char,
    /// User-defined tokens that count as control tokens in this prompt.
    pub(super) reserved: Vec<Token>,
}

impl TextGuard {
    /// The mark is a character that is not in the `prompt`.
    pub(super) fn new(prompt: &str, reserved: Vec<Token>) -> Result<Self> {
        let mut is_taken = alloc::vec![false; 1 << 16];
        for character in prompt.chars().filter(|&character| character >= FIRST_MARK) {
            is_taken[character as usize - FIRST_MARK as usize] = true;
        }
        let free = is_taken.iter().rposition(|is_taken| !is_taken);
        let mark = free.and_then(|index| char::from_u32(FIRST_MARK as u32 + index as u32));
        let mark =
            mark.ok_or_else(|| error!(InvalidArgument, "the messages use every private-use character"))?;
        Ok(Self { mark, reserved })
    }

    pub(super) fn mark(&self) -> char {
        self.mark
    }

    pub fn protect(&self, text: &str) -> String {
        alloc::format!("{0}{text}{0}", self.mark)
    }
}
