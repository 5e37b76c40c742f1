//! The grammar compiler, in this process.

use std::sync::{Arc, OnceLock};

use minnow_engine::{Result, generation::Constraint};
pub use minnow_grammar::Grammar;
use minnow_grammar::Grammars;
use minnow_runtime::Compiler;

/// It reads the vocabulary when it is first used. Its clones share that, and may compile on other threads.
#[derive(Clone, Default)]
pub struct LocalCompiler(Arc<OnceLock<Result<Grammars>>>);

impl LocalCompiler {
    pub fn compile_grammar(&self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Grammar> {
        self.0.get_or_init(|| Grammars::new(&vocabulary())).as_ref().map_err(Clone::clone)?.compile(grammar)
    }
}

impl Compiler for LocalCompiler {
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>> {
        Ok(Box::new(self.compile_grammar(grammar, vocabulary)?))
    }
}
