//! Token masks from a schema, a regular expression or a grammar, through llguidance.
//!
//! Its inputs are bytes and JSON, so that it can be a wasm module of its own. The runtime's `Compiler` describes them.

use std::{fmt::Display, sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use minnow_engine::{Error, Result, Token, ensure, error, generation::Constraint};
use serde_json::Value;

const MAX_BYTES: usize = 256 << 10;
/// Enough for the longest chain of references in that many bytes. Only what is used takes memory.
const STACK_BYTES: usize = 512 << 20;

/// The first line names the cause, or for a regular expression the last does. The rest quotes the grammar.
fn refusal(cause: impl Display) -> Error {
    let cause = cause.to_string();
    let mut lines = cause.lines();
    let cause = [lines.next(), lines.find_map(|line| line.strip_prefix("error:"))]
        .map(Option::unwrap_or_default)
        .concat();
    // A place in the frame means nothing to whoever wrote the schema.
    let cause = cause.split_once("failed to compile JSON schema: ").map_or(&cause[..], |(_, cause)| cause);
    // This advises a setting that would stop enforcing it.
    let cause = cause.split_once(" Enable '").map_or(cause, |(cause, _)| cause);
    let cause = cause
        .replace("patternProperty ", "patternProperties: ")
        .replace("Unsatisfiable schema", "no value fits");
    error!(Schema, "cannot enforce the schema, regex or grammar: {cause}")
}

pub struct Grammars(ParserFactory);

impl Grammars {
    pub fn new(mut vocabulary: &[u8]) -> Result<Self> {
        let (mut pieces, mut ends) = (Vec::new(), Vec::new());
        while let [kind, length, rest @ ..] = vocabulary
            && let Some((piece, rest)) = rest.split_at_checked(usize::from(*length))
        {
            ends.extend((*kind == 1).then_some(pieces.len() as Token));
            pieces.push(match (kind, piece) {
                // This byte marks a control token. It is no part of any text.
                (0, [TokTrie::SPECIAL_TOKEN_MARKER, ..]) => Vec::new(),
                (0, _) => piece.to_vec(),
                _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], piece].concat(),
            });
            vocabulary = rest;
        }
        ensure!(!ends.is_empty(), Schema, "the model has no end token, so a shaped reply could not end");
        let mut trie = TokTrie::from(&TokRxInfo::new(pieces.len() as u32, ends[0]), &pieces);
        if ends.len() > 1 {
            trie = trie.with_eos_tokens(&ends);
        }
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(refusal)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: &str) -> Result<Grammar> {
        ensure!(
            grammar.len() <= MAX_BYTES,
            Schema,
            "the schema, regex, grammar or tools are over {} KiB",
            MAX_BYTES >> 10
        );
        // Each reference that leads to another takes stack. In wasm running out is a trap, which the worker survives.
        if cfg!(target_arch = "wasm32") {
            return self.compile_here(grammar);
        }
        thread::scope(|scope| {
            let compiling = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || self.compile_here(grammar));
            compiling.map_err(refusal)?.join().map_err(|_| refusal("the compiler failed"))?
        })
    }

    fn compile_here(&self, grammar: &str) -> Result<Grammar> {
        let grammar: Value = serde_json::from_str(grammar).map_err(refusal)?;
        let lark = |key: &str| grammar[key].as_str().map(|text| GrammarWithLexer::from_lark(text.into()));
        let answer = lark("grammar").or(grammar["regex"].as_str().map(GrammarWithLexer::from_regex));
        let answer = answer.map(|answer| GrammarWithLexer { name: Some("answer".into()), ..answer });
        let grammars = lark("frame").into_iter().chain(answer).collect();
        let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar { grammars, max_tokens: None }));
        match matcher.get_error().or(matcher.grammar_warnings().pop()) {
            Some(cause) => Err(refusal(cause)),
            None => Ok(Grammar(matcher)),
        }
    }
}

pub struct Grammar(Matcher);

impl Constraint for Grammar {
    fn allows(&mut self, token: Token) -> Result<bool> {
        Ok(!self.0.is_stopped() && self.0.validate_tokens(&[token]).map_err(refusal)? == 1)
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        Ok(self.0.compute_mask_or_eos().map_err(refusal)?.as_slice().to_vec())
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        // Once it has stopped, the token is an end token.
        if self.0.is_stopped() { Ok(()) } else { self.0.consume_token(token).map_err(refusal) }
    }
}
