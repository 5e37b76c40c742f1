//! Compiles requests' grammars on other threads, so that a slow one holds up no other request.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread::{self, JoinHandle},
};

use minnow_engine::{Result, ensure, error};
use minnow_native::grammars::{Grammar, LocalCompiler};
use minnow_runtime::Model;

const MAX_THREADS: usize = 8;
const MAX_WAITING: usize = 1024;

/// Grammars that wait for a thread or are being compiled. Each has an owner, `T`, which is returned with the result.
pub struct GrammarQueue<T> {
    compiler: LocalCompiler,
    vocabulary: Arc<Vec<u8>>,
    waiting: VecDeque<(T, String)>,
    running: Vec<(T, JoinHandle<Result<Grammar>>)>,
}

impl<T> GrammarQueue<T> {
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

    /// Returns the finished compilations, and starts waiting ones on the free threads. A waiting grammar is dropped
    /// if its owner fails `is_wanted`.
    pub fn poll(&mut self, is_wanted: impl Fn(&T) -> bool) -> Vec<(T, Result<Grammar>)> {
        let mut finished = Vec::new();
        for (owner, thread) in self.running.extract_if(.., |(_, thread)| thread.is_finished()) {
            finished.push((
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
            let compiler = self.compiler.clone();
            let vocabulary = Arc::clone(&self.vocabulary);
            match thread::Builder::new()
                .spawn(move || compiler.compile_grammar(&grammar, &|| vocabulary.to_vec()))
            {
                Ok(thread) => self.running.push((owner, thread)),
                Err(cause) => finished.push((owner, Err(error!(Busy, "cannot start a thread: {cause}")))),
            }
        }
        finished
    }
}
