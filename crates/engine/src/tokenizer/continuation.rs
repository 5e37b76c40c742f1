//! Encodes text that continues a prompt. The two do not always tokenize as they would apart: `"is "` and
//! `"red"` give the tokens `"is"` and `" red"`.

use alloc::{string::String, vec::Vec};

use super::{Tokenizer, merge::Merger};
use crate::Token;

/// More text changes at most the last word or two of a prompt.
const MAX_TAIL_TOKENS: usize = 12;

/// The last tokens of a prompt, which text after it may merge with.
pub struct PromptTail<'a> {
    tokenizer: &'a Tokenizer,
    /// The tail's position in the prompt.
    pub start: usize,
    text: String,
    /// Whether SentencePiece would put a space before the next text, as it does after a special token.
    starts_text: bool,
}

impl PromptTail<'_> {
    /// The tokens that replace the tail once `continuation` is appended. None is a control token.
    pub fn encode_with(&self, continuation: &str) -> Vec<Token> {
        if self.starts_text {
            return self.tokenizer.encode(continuation, false);
        }
        self.tokenizer.encode_continuation(&[&self.text, continuation].concat())
    }
}

impl Tokenizer {
    /// Encodes plain text that follows other text, so SentencePiece puts no space before it.
    pub fn encode_continuation(&self, text: &str) -> Vec<Token> {
        let mut tokens = Vec::new();
        self.encode_plain(text, false, None, &mut Merger::default(), &mut tokens);
        tokens
    }

    /// The longest tail of `prompt`, from `earliest` on, that its own text encodes to. With it, encoding a
    /// continuation costs the same however long the prompt is.
    pub fn prompt_tail(&self, prompt: &[Token], earliest: usize) -> PromptTail<'_> {
        let text_tokens = prompt.iter().rev().take(MAX_TAIL_TOKENS).take_while(|&&token| self.is_text(token));
        let length = text_tokens.count();
        let tail_from = |start: usize| {
            let bytes = prompt[start..].iter().flat_map(|&token| self.piece(token)).copied().collect();
            let text = String::from_utf8(bytes).ok()?;
            (self.encode_continuation(&text) == prompt[start..]).then_some((start, text))
        };
        let (start, text) = (earliest.max(prompt.len() - length)..prompt.len())
            .find_map(tail_from)
            .unwrap_or((prompt.len(), String::new()));
        PromptTail { tokenizer: self, start, text, starts_text: length == 0 }
    }
}
