//! Constrained decoding (structured output): a grammar masks the logits, so that a reply matches a JSON Schema, a
//! regular expression or a context-free grammar.
//!
//! The runtime only writes the grammar. `minnow-grammar` compiles it, and the engine's sampler applies the masks.

pub mod lark;
mod summary;

use minnow_engine::{
    Result, Token, ensure, generation::Constraint, limits::MAX_GRAMMAR_BYTES, tokenizer::Tokenizer,
};
use serde_json::Value;

use crate::{Fields, Message};

/// Refuses at once a schema, or a list of tools, that the grammar compiler would.
pub fn ensure_within_limit(schema: &Value) -> Result<()> {
    ensure!(
        schema.to_string().len() <= MAX_GRAMMAR_BYTES,
        Schema,
        "the schema or tools are over {} KiB",
        MAX_GRAMMAR_BYTES >> 10
    );
    Ok(())
}

#[derive(Clone, Debug)]
pub struct AnswerSchema {
    pub schema: Value,
    /// Whether the prompt describes it.
    pub is_shown: bool,
}

impl AnswerSchema {
    /// `messages`, with as much of the schema as fits in `max_tokens` after the last that is the user's. There
    /// it leaves the earlier turns' KV cache valid, and a small model heeds it most.
    pub fn shown_in(&self, messages: &[Message], max_tokens: usize, tokenizer: &Tokenizer) -> Vec<Message> {
        let mut messages = messages.to_vec();
        if let Some(question) = messages.iter_mut().rfind(|message| message.role == "user") {
            let count_tokens = |text: &str| tokenizer.encode(text, false).len();
            question.content.extend(summary::instruction(&self.schema, max_tokens, count_tokens));
        }
        messages
    }
}

/// What the answer must match.
#[derive(Clone, Debug)]
pub enum OutputConstraint {
    Schema(AnswerSchema),
    Regex(String),
    /// In Lark's syntax.
    Grammar(String),
}

impl OutputConstraint {
    pub(crate) fn read(fields: &mut Fields) -> Result<Option<Self>> {
        let is_schema = |value: &&Value| value.is_object() || value.is_boolean();
        let is_shown = fields.flag("showSchema")?.unwrap_or(true);
        let constraints = [
            fields
                .read("schema", "a JSON Schema", |value| Some(value).filter(is_schema))?
                .map(|schema| Self::Schema(AnswerSchema { schema: schema.clone(), is_shown })),
            fields.text("regex")?.map(|regex| Self::Regex(regex.into())),
            fields.text("grammar")?.map(|grammar| Self::Grammar(grammar.into())),
        ];
        ensure!(
            constraints.iter().flatten().count() <= 1,
            InvalidArgument,
            "give only one of schema, regex and grammar"
        );
        let constraint = constraints.into_iter().flatten().next();
        if let Some(Self::Schema(answer)) = &constraint {
            ensure_within_limit(&answer.schema)?;
        }
        Ok(constraint)
    }
}

/// Compiles grammars. The host supplies it, because it is large, and a browser fetches it only on demand.
pub trait GrammarCompiler {
    /// `grammar` is a JSON object. Its `frame` is a Lark grammar for the whole reply, in which `@answer` refers
    /// to the object's `regex` or `grammar`. Each of its `schemas` is `{ schema, tool, rules }`, where `rules`
    /// maps names that the frame leaves undefined to JSON Pointers into `schema`.
    ///
    /// `vocabulary` returns the result of [`serialize_vocabulary`], which is the same for every call.
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>>;
}

/// Encodes each token as a byte for its kind (0 text, 1 end of generation, 2 other control), a byte for its
/// length, and its bytes. The control tokens in `visible_control_tokens` count as text.
pub fn serialize_vocabulary(tokenizer: &Tokenizer, visible_control_tokens: &[Token]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for token in 0..tokenizer.len() as Token {
        let piece = Some(tokenizer.piece(token)).filter(|piece| piece.len() < 256).unwrap_or_default();
        bytes.push(match tokenizer.is_control(token) && !visible_control_tokens.contains(&token) {
            _ if tokenizer.end_tokens().contains(&token) => 1,
            true => 2,
            false => 0,
        });
        bytes.push(piece.len() as u8);
        bytes.extend(piece);
    }
    bytes
}
