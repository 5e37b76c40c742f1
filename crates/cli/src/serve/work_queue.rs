//! Does a request's slow preparation, such as compiling a grammar, on another thread, so that it holds up no other.

use std::{
    collections::VecDeque,
    thread::{self, JoinHandle},
};

use minnow_engine::{Result, ensure, error};

const MAX_WAITING: usize = 1024;

type Work<R> = Box<dyn FnOnce() -> Result<R> + Send>;

/// Work that waits for a thread or is running. Each piece has an owner, `T`, which is returned with the result.
pub struct WorkQueue<T, R> {
    /// What errors call the work, such as "grammars to be compiled".
    purpose: &'static str,
    max_threads: usize,
    waiting: VecDeque<(T, Work<R>)>,
    running: Vec<(T, JoinHandle<Result<R>>)>,
}

impl<T, R: Send + 'static> WorkQueue<T, R> {
    pub fn new(purpose: &'static str, max_threads: usize) -> Self {
        Self { purpose, max_threads, waiting: VecDeque::new(), running: Vec::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn ensure_room(&self) -> Result<()> {
        let purpose = self.purpose;
        ensure!(
            self.waiting.len() < MAX_WAITING,
            Busy,
            "{MAX_WAITING} requests are already waiting for {purpose}"
        );
        Ok(())
    }

    pub fn push(&mut self, owner: T, work: impl FnOnce() -> Result<R> + Send + 'static) {
        self.waiting.push_back((owner, Box::new(work)));
    }

    /// Returns the finished work, and starts waiting work on the free threads. Waiting work is dropped if its owner
    /// fails `is_wanted`.
    pub fn poll(&mut self, is_wanted: impl Fn(&T) -> bool) -> Vec<(T, Result<R>)> {
        let mut finished = Vec::new();
        for (owner, thread) in self.running.extract_if(.., |(_, thread)| thread.is_finished()) {
            let failed =
                |_| Err(error!(Internal, "a thread failed while the request waited for {}", self.purpose));
            finished.push((owner, thread.join().unwrap_or_else(failed)));
        }
        while self.running.len() < self.max_threads
            && let Some((owner, work)) = self.waiting.pop_front()
        {
            if !is_wanted(&owner) {
                continue;
            }
            match thread::Builder::new().spawn(work) {
                Ok(thread) => self.running.push((owner, thread)),
                Err(cause) => finished.push((owner, Err(error!(Busy, "cannot start a thread: {cause}")))),
            }
        }
        finished
    }
}
