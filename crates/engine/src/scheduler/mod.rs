//! Decides which tokens of which sequences go into each batch. It touches no tensor.

mod sequence;

use alloc::{collections::VecDeque, vec::Vec};

use self::sequence::{Pools, Sequence};
use crate::{
    Token,
    backend::Batch,
    pages::{CacheNeeds, CacheSize},
};

pub type SequenceId = u32;

/// The most rows from prompts in a batch, unless they must come whole.
pub const MAX_PROMPT_ROWS: usize = 256;

/// One sequence's share of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub id: SequenceId,
    pub rows: usize,
    /// How many of them, at the end, give logits. There are none unless they reach the sequence's end.
    pub outputs: usize,
}

pub struct Scheduler {
    pools: Pools,
    size: CacheSize,
    max_running: usize,
    /// Oldest first.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Scheduler {
    /// No sequence may grow past `cache_tokens`.
    pub fn new(needs: CacheNeeds, cache_tokens: usize, max_running: usize) -> Self {
        let size = needs.size(cache_tokens, max_running);
        Self {
            pools: Pools::new(needs, size),
            size,
            max_running,
            running: Vec::new(),
            waiting: VecDeque::new(),
        }
    }

    /// Queues a sequence of one token or more.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<Token>, shares_pages: bool) {
        self.waiting.push_back(Sequence::new(id, tokens, shares_pages && !self.pools.needs.is_whole));
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.running.remove(index).release(&mut self.pools);
        }
    }

    /// Continues a sequence whose logits were sampled.
    pub fn append(&mut self, id: SequenceId, token: Token) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) {
            sequence.tokens.push(token);
            sequence.ahead = sequence.ahead.saturating_sub(1);
        }
    }

    /// How many of a running sequence's prompt tokens came from the cache.
    pub fn reused_tokens(&self, id: SequenceId) -> usize {
        self.running
            .iter()
            .find(|sequence| sequence.id == id)
            .and_then(|sequence| sequence.reused)
            .unwrap_or(0)
    }

    /// What sequences hold now.
    pub fn held(&self) -> CacheSize {
        let Pools { pages, window_pages, states, .. } = &self.pools;
        CacheSize { pages: pages.held(), window_pages: window_pages.held(), states: states.held() }
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether a stream is waiting for its next token, so that a long step would be felt.
    pub fn is_decoding(&self) -> bool {
        self.running.iter().any(|sequence| sequence.pending() == 1)
    }

    /// Makes the next batch: a row for every running stream, then up to `prompt_rows` from prompts.
    pub fn schedule(&mut self, prompt_rows: usize) -> (Batch, Vec<Share>) {
        self.grow_running();
        self.admit();
        let (mut batch, mut shares) = (Batch::default(), Vec::new());
        let (mut prompt_rows, is_whole) = (prompt_rows.min(MAX_PROMPT_ROWS), self.pools.needs.is_whole);
        for sequence in &mut self.running {
            let (first, mut rows) = (sequence.computed, sequence.next_rows());
            if sequence.pending() > 1 {
                if !is_whole {
                    rows = rows.min(prompt_rows);
                } else if rows > prompt_rows && !shares.is_empty() {
                    rows = 0;
                }
                prompt_rows = prompt_rows.saturating_sub(rows);
            }
            if rows > 0 {
                let outputs = if is_whole { rows } else { (rows == sequence.pending()).into() };
                let tokens = sequence.tokens[first..][..rows].to_vec();
                sequence.push(&mut self.pools, &mut batch, &tokens, first, outputs);
                shares.push(Share { id: sequence.id, rows, outputs });
            }
        }
        (batch, shares)
    }

    /// Makes a chained batch, with the next row of every running sequence. `source` gives the output of the
    /// last batch that a sequence continues from. There is none if a sequence could start or must give way.
    pub fn schedule_ahead(
        &mut self,
        source: impl Fn(SequenceId) -> Option<usize>,
    ) -> Option<(Batch, Vec<Share>)> {
        let sources: Vec<_> =
            self.running.iter().map(|sequence| source(sequence.id)).collect::<Option<_>>()?;
        let could_admit = !self.waiting.is_empty() && self.running.len() < self.max_running;
        let growing = self.running.iter().filter(|sequence| sequence.is_at_page_end()).count();
        if could_admit || growing > self.pools.pages.available() {
            return None;
        }
        let (mut batch, mut shares) = (Batch { is_chained: true, ..Batch::default() }, Vec::new());
        for (sequence, source) in self.running.iter_mut().zip(sources) {
            let position = sequence.tokens.len() + sequence.ahead;
            sequence.ahead += 1;
            sequence.reserve(&mut self.pools);
            sequence.push(&mut self.pools, &mut batch, &[source as Token], position, 1);
            shares.push(Share { id: sequence.id, rows: 1, outputs: 1 });
        }
        Some((batch, shares))
    }

    /// For when the bytes of the cache are gone. Every sequence is computed again.
    pub fn forget_cache(&mut self) {
        while let Some(mut sequence) = self.running.pop() {
            sequence.release(&mut self.pools);
            self.waiting.push_front(sequence);
        }
        self.pools = Pools::new(self.pools.needs, self.size);
    }

    /// Records that a share has been computed. A sequence that was removed meanwhile is ignored.
    pub fn complete(&mut self, share: Share) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == share.id) {
            sequence.complete(&mut self.pools, share.rows);
        }
    }

    /// When pages run out, the youngest sequence gives up its own and is computed again later.
    /// The oldest never does, so there is always progress.
    fn grow_running(&mut self) {
        let mut index = 0;
        while index < self.running.len() {
            if self.running[index].reserve(&mut self.pools) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pools);
                self.waiting.push_front(youngest);
            }
        }
    }

    fn admit(&mut self) {
        while self.running.len() < self.max_running
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            sequence.reuse_prefix(&mut self.pools);
            // A spare page for each running stream, or the newcomer would be preempted at once.
            let has_room = sequence.pages_missing() + self.running.len() <= self.pools.pages.available();
            if !(has_room && sequence.reserve(&mut self.pools)) {
                sequence.release(&mut self.pools);
                self.waiting.push_front(sequence);
                return;
            }
            sequence.reused.get_or_insert(sequence.computed);
            self.running.push(sequence);
        }
    }
}
