//! Constrained decoding: compiles a JSON Schema, a regular expression or a Lark grammar, and computes the mask of
//! allowed tokens at each step.
//!
//! llguidance makes masks from Lark. A JSON Schema is parsed (`schema/`), and enforced in three ways:
//!
//! 1. `json_grammar/` compiles as much of it as a context-free grammar can express.
//! 2. `duplicates.rs` takes out of each mask the tokens that would repeat a key, or a member of a set.
//! 3. The finished value is validated against all of it.
//!
//! Its inputs are bytes and JSON, so that it can be a wasm module of its own. The runtime's `GrammarCompiler`
//! describes them.

mod duplicates;
mod forced_text;
mod json_grammar;
mod pattern;
mod schema;

use std::{collections::HashMap, fmt::Display, sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use minnow_engine::{Error, Result, Token, ensure, error, generation::Constraint, limits::MAX_GRAMMAR_BYTES};
use serde_json::Value;

use crate::{
    duplicates::{DuplicateFinder, Outline},
    schema::{Schema, Validator},
};

/// Enough stack for the longest chain of references in `MAX_GRAMMAR_BYTES`. Only the part that is used takes memory.
const STACK_BYTES: usize = 512 << 20;

/// Ten times llguidance's defaults, since each branch of a schema adds its optional properties to the parser's row.
const MAX_ITEMS_IN_ROW: usize = 20_000;
const MAX_ITEMS_IN_STEP: usize = 500_000;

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
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = MAX_ITEMS_IN_ROW;
        limits.step_max_items = MAX_ITEMS_IN_STEP;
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
        let mut frame = String::from(grammar["frame"].as_str().unwrap_or_default());
        let entries = grammar["schemas"].as_array().into_iter().flatten().enumerate();
        let schemas = entries
            .map(|(index, entry)| CompiledSchema::new(entry, index, &mut frame))
            .collect::<Result<_>>()?;
        let answer = grammar["grammar"].as_str().map(|text| GrammarWithLexer::from_lark(text.into()));
        let answer = answer.or(grammar["regex"].as_str().map(GrammarWithLexer::from_regex));
        let answer = answer.map(|answer| GrammarWithLexer { name: Some("answer".into()), ..answer });
        let grammars = [GrammarWithLexer::from_lark(frame)].into_iter().chain(answer).collect();
        let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar { grammars, max_tokens: None }));
        match matcher.get_error().or(matcher.grammar_warnings().pop()) {
            Some(cause) => Err(schema_error(cause)),
            None => Ok(Grammar { matcher, tokens: self.0.tok_env().clone(), schemas, observed: None }),
        }
    }
}

/// The schema of the answer, or of a tool's arguments.
struct CompiledSchema {
    schema: Schema,
    outlines: HashMap<usize, Outline>,
    /// What an error calls its value.
    value_name: String,
}

impl CompiledSchema {
    /// Reads the entry of `schemas` with this index, and adds its rules to `frame`.
    fn new(entry: &Value, index: usize, frame: &mut String) -> Result<Self> {
        let tool = entry["tool"].as_str();
        let rules = entry["rules"].as_object().into_iter().flatten();
        let (names, pointers): (Vec<_>, Vec<_>) =
            rules.map(|(name, pointer)| (&name[..], pointer.as_str().unwrap_or_default())).unzip();
        let compiled = Schema::parse(&entry["schema"], &pointers).and_then(|(schema, nodes)| {
            let wanted: Vec<_> = names.into_iter().zip(nodes).collect();
            let outlines = json_grammar::compile(&schema, &wanted, index, frame)?;
            let value_name = tool.map_or("the answer".into(), |tool| format!("the call of {tool}"));
            Ok(Self { schema, outlines, value_name })
        });
        compiled.map_err(|error| match tool {
            Some(tool) => error.within(&format!("the tool {tool}")),
            None => error,
        })
    }
}

/// A compiled grammar, with the state of one reply's progress through it.
pub struct Grammar {
    matcher: Matcher,
    tokens: TokEnv,
    schemas: Vec<CompiledSchema>,
    /// The arguments of `observe_json`, if it has been called since the last token.
    observed: Option<(usize, String)>,
}

impl Grammar {
    fn duplicate_finder(&self) -> Option<DuplicateFinder<'_>> {
        let (schema, json) = self.observed.as_ref()?;
        DuplicateFinder::new(&self.schemas.get(*schema)?.outlines, json)
    }
}

impl Constraint for Grammar {
    fn allows(&mut self, token: Token) -> Result<bool> {
        if self.matcher.is_stopped() || self.matcher.validate_tokens(&[token]).map_err(schema_error)? == 0 {
            return Ok(false);
        }
        let piece = self.tokens.tok_trie().token(token);
        let repeats = self.duplicate_finder().is_some_and(|mut finder| finder.repeats(piece));
        Ok(!repeats || self.mask()?[token as usize / 32] >> (token % 32) & 1 == 1)
    }

    fn mask(&mut self) -> Result<Vec<u32>> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(schema_error)?;
        if let Some(mut finder) = self.duplicate_finder() {
            let trie = self.tokens.tok_trie();
            let mut without_duplicates = mask.clone();
            mask.iter_set_entries(|token| {
                if finder.repeats(trie.token(token as Token)) {
                    without_duplicates.set(token, false);
                }
            });
            // If a duplicate cannot be avoided, validation will say where it is.
            if !without_duplicates.is_zero() {
                mask = without_duplicates;
            }
        }
        Ok(mask.as_slice().to_vec())
    }

    fn accept(&mut self, token: Token) -> Result<()> {
        self.observed = None;
        // Once the matcher has stopped, the token can only be an end token.
        if self.matcher.is_stopped() {
            Ok(())
        } else {
            self.matcher.consume_token(token).map_err(schema_error)
        }
    }

    fn forced_text(&mut self) -> String {
        if self.matcher.is_stopped() {
            return String::new();
        }
        let json = self.observed.as_ref().map(|(_, json)| &json[..]);
        forced_text::forced_text(&mut self.matcher, self.tokens.tok_trie(), json)
    }

    fn observe_json(&mut self, schema: usize, json: &str) {
        self.observed = Some((schema, json.into()));
    }

    fn validate_json(&mut self, schema: usize, json: &str) -> Result<()> {
        let compiled =
            self.schemas.get(schema).ok_or_else(|| error!(Internal, "there is no schema {schema}"))?;
        let value = serde_json::from_str(json).map_err(schema_error)?;
        Validator::new(&compiled.schema).validate(&value, &compiled.value_name)
    }
}
