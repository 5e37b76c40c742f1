//! Constrained decoding through llguidance: compiles a JSON Schema, a regular expression or a Lark grammar,
//! and computes the mask of allowed tokens at each step.
//!
//! Its inputs are bytes and JSON, so that it can be a wasm module of its own. The runtime's `GrammarCompiler`
//! describes them.

use std::{fmt::Display, sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use minnow_engine::{Error, Result, Token, ensure, error, generation::Constraint, limits::MAX_GRAMMAR_BYTES};
use serde_json::Value;

/// Enough stack for the longest chain of references in `MAX_GRAMMAR_BYTES`. Only the part that is used takes memory.
const STACK_BYTES: usize = 512 << 20;

/// Shortens llguidance's error. Its first line gives the cause, or for a regular expression its last does,
/// and the rest quotes the grammar.
fn schema_error(cause: impl Display) -> Error {
    let cause = cause.to_string();
    let mut lines = cause.lines();
    let cause = [lines.next(), lines.find_map(|line| line.strip_prefix("error:"))]
        .map(Option::unwrap_or_default)
        .concat();
    // A position in the generated grammar means nothing to whoever wrote the schema.
    let cause = cause.split_once("failed to compile JSON schema: ").map_or(&cause[..], |(_, cause)| cause);
    // The rest of this message recommends a setting that would stop enforcing the keyword.
    let cause = cause.split_once(" Enable '").map_or(cause, |(cause, _)| cause);
    let cause = cause
        .replace("patternProperty ", "patternProperties: ")
        .replace("Unsatisfiable schema", "no value fits");
    error!(Schema, "cannot enforce the schema, regex or grammar: {cause}")
}

/// Compiles grammars for one vocabulary. It holds the token trie, which is slow to build.
pub struct GrammarFactory(ParserFactory);

impl GrammarFactory {
    pub fn new(mut vocabulary: &[u8]) -> Result<Self> {
        let mut pieces = Vec::new();
        let mut end_tokens = Vec::new();
        while let [kind, length, rest @ ..] = vocabulary
            && let Some((piece, rest)) = rest.split_at_checked(usize::from(*length))
        {
            end_tokens.extend((*kind == 1).then_some(pieces.len() as Token));
            pieces.push(match (kind, piece) {
                // llguidance marks control tokens with this byte, which valid UTF-8 never contains.
                (0, [TokTrie::SPECIAL_TOKEN_MARKER, ..]) => Vec::new(),
                (0, _) => piece.to_vec(),
                _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], piece].concat(),
            });
            vocabulary = rest;
        }
        ensure!(
            !end_tokens.is_empty(),
            Schema,
            "the model has no end token, so a constrained reply could not end"
        );
        let mut trie = TokTrie::from(&TokRxInfo::new(pieces.len() as u32, end_tokens[0]), &pieces);
        if end_tokens.len() > 1 {
            trie = trie.with_eos_tokens(&end_tokens);
        }
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(schema_error)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: &str) -> Result<Grammar> {
        ensure!(
            grammar.len() <= MAX_GRAMMAR_BYTES,
            Schema,
            "the schema, regex, grammar or tools are over {} KiB",
            MAX_GRAMMAR_BYTES >> 10
        );
        // Compiling recurses through references, so natively it gets a thread with a large stack. In wasm an
        // overflow is a trap, which the worker survives.
        if cfg!(target_arch = "wasm32") {
            return self.compile_on_this_thread(grammar);
        }
        thread::scope(|scope| {
            let compiling = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, || self.compile_on_this_thread(grammar));
            compiling.map_err(schema_error)?.join().map_err(|_| schema_error("the compiler failed"))?
        })
    }

    fn compile_on_this_thread(&self, grammar: &str) -> Result<Grammar> {
        let grammar: Value = serde_json::from_str(grammar).map_err(schema_error)?;
        let lark = |key: &str| grammar[key].as_str().map(|text| GrammarWithLexer::from_lark(text.into()));
        let answer = lark("grammar").or(grammar["regex"].as_str().map(GrammarWithLexer::from_regex));
        let answer = answer.map(|answer| GrammarWithLexer { name: Some("answer".into()), ..answer });
        let grammars = lark("frame").into_iter().chain(answer).collect();
        let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar { grammars, max_tokens: None }));
        match matcher.get_error().or(matcher.grammar_warnings().pop()) {
            Some(cause) => Err(schema_error(cause)),
            None => Ok(Grammar(matcher)),
        }
    }
}

/// A compiled grammar, with the state of one reply's progress through it.
pub struct Grammar(Matcher);

impl Constraint for Grammar {
    fn allows(&mut self, token: Token) -> Result<bool> {
        Ok(!self.0.is_stopped() && self.0.validate_tokens(&[token]).map_err(schema_error)? == 1)
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        Ok(self.0.compute_mask_or_eos().map_err(schema_error)?.as_slice().to_vec())
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        // Once the matcher has stopped, the token can only be an end token.
        if self.0.is_stopped() { Ok(()) } else { self.0.consume_token(token).map_err(schema_error) }
    }
}
