//! Compiles requests' grammars on other threads, so that a slow one holds up no other request.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread::{self, JoinHandle},
};

use minnow_engine::{Result, ensure, error};
use minnow_runtime::Model;
use minnow_toolkit::grammars::{Grammar, LocalCompiler};

const MAX_THREADS: usize = 8;
const MAX_WAITING: usize = 1024;

/// Each grammar comes with a `T`, which is given back with the result.
pub struct Compiling<T> {
    compiler: LocalCompiler,
    vocabulary: Arc<Vec<u8>>,
    waiting: VecDeque<(T, String)>,
    running: Vec<(T, JoinHandle<Result<Grammar>>)>,
}

impl<T> Compiling<T> {
    pub fn new(model: &Model) -> Self {
        Self {
            compiler: LocalCompiler::default(),
            vocabulary: model.grammar_vocabulary().into(),
            waiting: VecDeque::new(),
            running: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn ensure_room(&self) -> Result<()> {
        ensure!(
            self.waiting.len() < MAX_WAITING,
            Busy,
            "{MAX_WAITING} grammars are already waiting to be compiled"
        );
        Ok(())
    }

    pub fn push(&mut self, owner: T, grammar: String) {
        self.waiting.push_back((owner, grammar));
    }

    /// Starts as many as there are threads for, and gives those that have ended. Work whose owner is no longer
    /// wanted is not started.
    pub fn poll(&mut self, is_wanted: impl Fn(&T) -> bool) -> Vec<(T, Result<Grammar>)> {
        let mut ended = Vec::new();
        for (owner, thread) in self.running.extract_if(.., |(_, thread)| thread.is_finished()) {
            ended.push((
                owner,
                thread.join().unwrap_or_else(|_| Err(error!(Internal, "the grammar compiler failed"))),
            ));
        }
        while self.running.len() < MAX_THREADS
            && let Some((owner, grammar)) = self.waiting.pop_front()
        {
            if !is_wanted(&owner) {
                continue;
            }
            let (compiler, vocabulary) = (self.compiler.clone(), Arc::clone(&self.vocabulary));
            match thread::Builder::new()
                .spawn(move || compiler.compile_grammar(&grammar, &|| vocabulary.to_vec()))
            {
                Ok(thread) => self.running.push((owner, thread)),
                Err(cause) => ended.push((owner, Err(error!(Busy, "cannot start a thread: {cause}")))),
            }
        }
        ended
    }
}
