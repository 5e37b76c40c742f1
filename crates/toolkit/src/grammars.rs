//! The grammar compiler, in this process.

use minnow_engine::{Result, generation::Constraint};
use minnow_grammar::Grammars;
use minnow_runtime::Compiler;

/// It reads the vocabulary when it is first used.
#[derive(Default)]
pub struct LocalCompiler(Option<Grammars>);

impl Compiler for LocalCompiler {
    fn compile(&mut self, grammar: &str, vocabulary: &dyn Fn() -> Vec<u8>) -> Result<Box<dyn Constraint>> {
        let grammars = match &mut self.0 {
            Some(known) => known,
            room => room.insert(Grammars::new(&vocabulary())?),
        };
        Ok(Box::new(grammars.compile(grammar)?))
    }
}
