//! Decides which tokens of which sequences go into each batch. It touches no tensor.

mod copies;
mod sequence;

use alloc::{collections::VecDeque, vec::Vec};

pub use self::copies::Landing;
use self::sequence::{Pools, Sequence};
use crate::{
    Token,
    adapter::AdapterId,
    backend::Batch,
    pages::{CacheNeeds, CacheSize},
};

pub type SequenceId = u32;

/// The most rows from prompts in a batch, unless they must come whole.
pub const MAX_PROMPT_ROWS: usize = 256;

/// The most guesses that a sequence may have. With the token before them, they fill whole tiles.
pub const MAX_GUESSES: usize = 15;

/// Whose pages a sequence may use, and who may use its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reuse {
    pub shares_pages: bool,
    pub adapter: AdapterId,
}

impl Reuse {
    pub fn with(adapter: AdapterId) -> Self {
        Self { shares_pages: true, adapter }
    }
}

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
    pub fn add(&mut self, id: SequenceId, tokens: Vec<Token>, mut reuse: Reuse) {
        reuse.shares_pages &= !self.pools.needs.is_whole;
        self.waiting.push_back(Sequence::new(id, tokens, reuse));
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.running.remove(index).release(&mut self.pools);
        }
    }

    /// Continues a sequence whose logits were sampled, and drops its guesses.
    pub fn append(&mut self, id: SequenceId, tokens: &[Token]) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) {
            sequence.confirm(&mut self.pools, tokens);
        }
    }

    /// Has a sequence compute tokens that may follow it, with logits for each. Returns whether there was room.
    pub fn guess(&mut self, id: SequenceId, guesses: &[Token]) -> bool {
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id);
        let has_few = |sequence: &&mut Sequence| sequence.guesses.len() + guesses.len() <= MAX_GUESSES;
        sequence.filter(has_few).is_some_and(|sequence| sequence.guess(&mut self.pools, guesses))
    }

    /// The only sequence, with its tokens, if it needs just its next row.
    pub fn lone_stream(&self) -> Option<(SequenceId, &[Token])> {
        let [only] = &self.running[..] else { return None };
        let is_alone = self.waiting.is_empty() || self.max_running == 1;
        (is_alone && only.pending() == 1).then_some((only.id, &only.tokens))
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

    pub fn evicted_pages(&self) -> u64 {
        self.pools.pages.evicted()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether a stream is waiting for its next token, so that a long step would be felt.
    pub fn is_decoding(&self) -> bool {
        self.running.iter().any(Sequence::is_streaming)
    }

    /// Makes the next batch: a row for every running stream, then up to `prompt_rows` from prompts.
    pub fn schedule(&mut self, prompt_rows: usize) -> (Batch, Vec<Share>) {
        self.grow_running();
        self.admit();
        let (mut batch, mut shares) = (Batch::default(), Vec::new());
        let (mut prompt_rows, is_whole) = (prompt_rows.min(MAX_PROMPT_ROWS), self.pools.needs.is_whole);
        for sequence in &mut self.running {
            let is_prompt = !sequence.is_streaming();
            let tokens = sequence.next_tokens(if is_prompt && !is_whole { prompt_rows } else { usize::MAX });
            let rows = tokens.len();
            let must_wait = is_prompt && rows > prompt_rows && !shares.is_empty();
            if rows == 0 || must_wait {
                continue;
            }
            prompt_rows = prompt_rows.saturating_sub(if is_prompt { rows } else { 0 });
            let outputs = match rows == sequence.pending() {
                true if is_whole => rows,
                true => rows.min(1 + sequence.guesses.len()),
                false => 0,
            };
            sequence.push(&mut self.pools, &mut batch, &tokens, sequence.computed, outputs);
            shares.push(Share { id: sequence.id, rows, outputs });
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
