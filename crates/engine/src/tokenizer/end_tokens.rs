//! Finds the end-of-generation tokens: EOS, end of turn and the like.

use alloc::vec::Vec;

use super::vocabulary::{TokenKind, Vocabulary};
use crate::Token;

/// Metadata names only some of a model's end tokens, so these are recognised by their text.
const END_TEXTS: &[&str] = &[
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "▁<EOT>",
    "<eos>",
    "<turn|>",
    // Gemma 4 and FunctionGemma stop here to wait for a tool's result.
    "<|tool_response>",
    "<start_function_response>",
    "<｜end▁of▁sentence｜>",
    // Code models end a file with these, and would go on to invent the next.
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<|file_sep|>",
];

/// These are end tokens only if the file labels them as control tokens. In Gemma's vocabulary, `</s>` is an
/// HTML tag.
const END_TEXTS_IF_CONTROL: &[&str] =
    &["</s>", "<fim-pad>", "<fim_pad>", "<PAD>", "<fim-repo>", "<REPO>", "<reponame>", "<file_sep>"];

/// Returns the end tokens that the metadata `named`, and those recognised by their text. The latter become
/// control tokens: converters often mislabel them, and a user must not be able to type one.
pub fn collect(named: &[Option<Token>], vocabulary: &mut Vocabulary) -> Vec<Token> {
    let mut ends = Vec::new();
    let mut add = |token: Token| {
        if !ends.contains(&token) {
            ends.push(token);
        }
    };
    named.iter().copied().flatten().for_each(&mut add);
    for text in END_TEXTS {
        if let Some(token) = vocabulary.find(text.as_bytes()) {
            vocabulary.kinds[token as usize] = TokenKind::Control;
            add(token);
        }
    }
    let found = END_TEXTS_IF_CONTROL.iter().filter_map(|text| vocabulary.find(text.as_bytes()));
    found.filter(|&token| vocabulary.kinds[token as usize].is_control()).for_each(add);
    ends
}
