//! Compiles grammars for constrained decoding by calling llguidance directly. In a browser a separate wasm module does.

use std::sync::{Arc, OnceLock};

use minnow_engine::{Result, generation::Constraint};
pub use minnow_grammar::Grammar;
use minnow_grammar::GrammarFactory;
use minnow_runtime::GrammarCompiler;

/// Indexes the vocabulary on first use. Clones share that index, and may compile on other threads.
#[derive(Clone, Default)]
pub struct LocalCompiler(Arc<OnceLock<Result<GrammarFactory>>>);

impl LocalCompiler {
    pub fn compile_grammar(&self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Grammar> {
        self.0
            .get_or_init(|| GrammarFactory::new(&vocabulary()))
            .as_ref()
            .map_err(Clone::clone)?
            .compile(grammar)
    }
}

impl GrammarCompiler for LocalCompiler {
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>> {
        Ok(Box::new(self.compile_grammar(grammar, vocabulary)?))
    }
}
