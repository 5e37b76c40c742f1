//! The tokens that end a reply.

use alloc::vec::Vec;

use super::vocabulary::{TokenKind, Vocabulary};
use crate::Token;

/// Files name an end token at most three ways, but models also end turns with these.
const END_TEXTS: &[&str] = &[
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "<eos>",
    "<turn|>",
    // Gemma 4 stops here to wait for a tool's result.
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// Adds to the tokens that the file `named` those known by their text, which become control tokens:
/// converters often mislabel them, and a user must not be able to type one.
pub fn claim(named: [Option<Token>; 3], vocabulary: &mut Vocabulary) -> Vec<Token> {
    let mut ends = Vec::new();
    let mut add = |token: Token| {
        if !ends.contains(&token) {
            ends.push(token);
        }
    };
    named.into_iter().flatten().for_each(&mut add);
    for text in END_TEXTS {
        if let Some(token) = vocabulary.find(text.as_bytes()) {
            vocabulary.kinds[token as usize] = TokenKind::Control;
            add(token);
        }
    }
    // This one is an end only where it is labelled so. To Gemma it is a tag of HTML.
    if let Some(token) =
        vocabulary.find(b"</s>").filter(|&token| vocabulary.kinds[token as usize].is_control())
    {
        add(token);
    }
    ends
}
