//! Decides which tokens of which sequences go into each batch. It touches no tensor.

use alloc::{collections::VecDeque, vec::Vec};
use core::mem;

use crate::{
    Token,
    backend::Batch,
    pages::{PAGE_TOKENS, PageId, PagePool, Prefix},
};

pub type SequenceId = u32;

struct Sequence {
    id: SequenceId,
    tokens: Vec<Token>,
    /// How many of `tokens` are in the cache.
    computed: usize,
    /// Rows under way past `tokens`, whose tokens the back end is still choosing.
    ahead: usize,
    /// How many were found there when the sequence first started.
    reused: Option<usize>,
    shares_pages: bool,
    pages: Vec<PageId>,
    /// The whole pages among the computed tokens.
    prefix: Prefix,
}

impl Sequence {
    fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    fn pages_missing(&self) -> usize {
        (self.tokens.len() + self.ahead).div_ceil(PAGE_TOKENS) - self.pages.len()
    }

    fn reuse_prefix(&mut self, pool: &mut PagePool) {
        // The last token is always computed, because its logits are needed.
        for tokens in self.tokens[..self.tokens.len() - 1].as_chunks().0 {
            let Some((page, prefix)) = pool.share(self.prefix, tokens) else { break };
            self.pages.push(page);
            self.prefix = prefix;
            self.computed += PAGE_TOKENS;
        }
    }

    /// Takes pages for every known token, or none.
    fn reserve(&mut self, pool: &mut PagePool) -> bool {
        let missing = self.pages_missing();
        let fits = missing <= pool.available();
        if fits {
            self.pages.extend((0..missing).filter_map(|_| pool.allocate()));
        }
        fits
    }

    fn release(&mut self, pool: &mut PagePool) {
        pool.release(&mem::take(&mut self.pages));
        self.computed = 0;
        self.ahead = 0;
        self.prefix = Prefix::default();
    }
}

/// One sequence's share of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub id: SequenceId,
    pub rows: usize,
    /// Whether these rows reach the sequence's end, so that the last of them gives logits.
    pub gives_logits: bool,
}

pub struct Scheduler {
    pool: PagePool,
    max_running: usize,
    /// Oldest first.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Scheduler {
    /// No sequence may grow past `cache_tokens`.
    pub fn new(cache_tokens: usize, max_running: usize) -> Self {
        let pool = PagePool::new(cache_tokens.div_ceil(PAGE_TOKENS));
        Self { pool, max_running, running: Vec::new(), waiting: VecDeque::new() }
    }

    /// Queues a sequence of one token or more.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<Token>, shares_pages: bool) {
        let prefix = Prefix::default();
        self.waiting.push_back(Sequence {
            id,
            tokens,
            computed: 0,
            ahead: 0,
            reused: None,
            shares_pages,
            pages: Vec::new(),
            prefix,
        });
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.running.remove(index).release(&mut self.pool);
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

    pub fn pool(&self) -> &PagePool {
        &self.pool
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
    pub fn schedule(&mut self, mut prompt_rows: usize) -> (Batch, Vec<Share>) {
        self.grow_running();
        self.admit();
        let (mut batch, mut shares) = (Batch::default(), Vec::new());
        for sequence in &self.running {
            let mut rows = sequence.pending();
            if rows > 1 {
                rows = rows.min(prompt_rows);
                prompt_rows -= rows;
            }
            if rows > 0 {
                let gives_logits = rows == sequence.pending();
                let tokens = &sequence.tokens[sequence.computed..][..rows];
                batch.push(tokens, sequence.computed, &sequence.pages, gives_logits.into());
                shares.push(Share { id: sequence.id, rows, gives_logits });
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
        let is_at_page_end = |sequence: &&Sequence| {
            sequence.tokens.len() + sequence.ahead == sequence.pages.len() * PAGE_TOKENS
        };
        if could_admit || self.running.iter().filter(is_at_page_end).count() > self.pool.available() {
            return None;
        }
        let (mut batch, mut shares) = (Batch { is_chained: true, ..Batch::default() }, Vec::new());
        for (sequence, source) in self.running.iter_mut().zip(sources) {
            let position = sequence.tokens.len() + sequence.ahead;
            sequence.ahead += 1;
            sequence.reserve(&mut self.pool);
            batch.push(&[source as Token], position, &sequence.pages, 1);
            shares.push(Share { id: sequence.id, rows: 1, gives_logits: true });
        }
        Some((batch, shares))
    }

    /// For when the bytes of the cache are gone. Every sequence is computed again.
    pub fn forget_cache(&mut self) {
        while let Some(mut sequence) = self.running.pop() {
            sequence.release(&mut self.pool);
            self.waiting.push_front(sequence);
        }
        self.pool = PagePool::new(self.pool.capacity());
    }

    /// Records that a share has been computed. A sequence that was removed meanwhile is ignored.
    pub fn complete(&mut self, share: Share) {
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == share.id) else { return };
        let whole_before = sequence.computed / PAGE_TOKENS;
        sequence.computed += share.rows;
        if sequence.shares_pages {
            let whole = sequence.tokens[..sequence.computed].as_chunks().0;
            for (tokens, &page) in whole.iter().zip(&sequence.pages).skip(whole_before) {
                sequence.prefix = self.pool.publish(page, sequence.prefix, tokens);
            }
        }
    }

    /// When pages run out, the youngest sequence gives up its own and is computed again later.
    /// The oldest never does, so there is always progress.
    fn grow_running(&mut self) {
        let mut index = 0;
        while index < self.running.len() {
            if self.running[index].reserve(&mut self.pool) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pool);
                self.waiting.push_front(youngest);
            }
        }
    }

    fn admit(&mut self) {
        while self.running.len() < self.max_running
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            if sequence.shares_pages {
                sequence.reuse_prefix(&mut self.pool);
            }
            // A spare page for each running stream, or the newcomer would be preempted at once.
            let has_room = sequence.pages_missing() + self.running.len() <= self.pool.available();
            if !(has_room && sequence.reserve(&mut self.pool)) {
                sequence.release(&mut self.pool);
                self.waiting.push_front(sequence);
                return;
            }
            sequence.reused.get_or_insert(sequence.computed);
            self.running.push(sequence);
        }
    }
}
