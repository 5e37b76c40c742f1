//! Continuous batching: decides which tokens of which sequences go into each batch. It touches no tensor.
//!
//! Each step has the decode rows of every running sequence, and as many prefill rows as its budget allows
//! (chunked prefill). A new sequence starts from its longest hit in the prefix cache. When pages run out, the
//! youngest sequence is preempted, and recomputed later. For speculative decoding, a sequence can also carry
//! draft tokens, which are verified in the same batch.

mod media;
mod save_restore;
mod scoring;
mod sequence;
mod whisper;

use alloc::{collections::VecDeque, vec::Vec};

use self::sequence::{Pools, Sequence};
pub use self::{
    media::{MediaSpan, is_media_token, media_tokens},
    save_restore::RestoreReservation,
    scoring::ScoredPositions,
};
use crate::{
    Token,
    batch::Batch,
    kv_cache::{KvCacheNeeds, KvCacheSize},
    limits::{MAX_DRAFT_TOKENS, MAX_PREFILL_ROWS},
    lora::AdapterId,
};

pub type SequenceId = u32;

/// How a sequence uses the prefix cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct PrefixCaching {
    /// Whether it both reads from the prefix cache and adds its own pages.
    pub is_enabled: bool,
    /// Pages are shared only between sequences with the same LoRA adapter.
    pub adapter: AdapterId,
}

impl PrefixCaching {
    pub fn enabled(adapter: AdapterId) -> Self {
        Self { is_enabled: true, adapter }
    }
}

/// The rows that one sequence has in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScheduledChunk {
    pub id: SequenceId,
    /// Which of the request's sequences it is. Only [scoring](Scheduler::score) has several.
    pub fork: usize,
    pub rows: usize,
    /// How many of the last rows give logits. Except in scoring, it is 0 unless the chunk reaches the
    /// sequence's end.
    pub outputs: usize,
}

pub struct Scheduler {
    /// The most rows with logits in a batch. Scoring takes what is left once each sequence has one.
    pub max_outputs: usize,
    pools: Pools,
    size: KvCacheSize,
    max_running: usize,
    /// Oldest first.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Scheduler {
    /// No sequence may grow past `cache_tokens`.
    pub fn new(needs: KvCacheNeeds, cache_tokens: usize, max_running: usize) -> Self {
        let size = needs.size(cache_tokens, max_running);
        Self {
            max_outputs: max_running,
            pools: Pools::new(needs, size),
            size,
            max_running,
            running: Vec::new(),
            waiting: VecDeque::new(),
        }
    }

    /// Queues a sequence of one token or more.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<Token>, mut prefix_caching: PrefixCaching) {
        prefix_caching.is_enabled &= !self.pools.needs.needs_whole_sequence;
        self.waiting.push_back(Sequence::new(id, tokens, prefix_caching));
    }

    /// Adds tokens to a sequence that is still waiting. They are prefilled with its prompt.
    pub fn extend_prompt(&mut self, id: SequenceId, tokens: &[Token]) {
        if let Some(sequence) = self.waiting.iter_mut().find(|sequence| sequence.id == id) {
            sequence.tokens.extend(tokens);
        }
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.waiting.retain(|sequence| sequence.id != id);
        while let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.running.remove(index).release(&mut self.pools);
        }
    }

    /// Appends a sequence's sampled tokens. Draft tokens that match them are accepted, and the rest are
    /// dropped.
    pub fn append(&mut self, id: SequenceId, tokens: &[Token]) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) {
            sequence.append(&mut self.pools, tokens);
        }
    }

    /// Adds draft tokens for the next batch to verify, with logits for each. Returns whether there was room.
    pub fn add_draft_tokens(&mut self, id: SequenceId, draft_tokens: &[Token]) -> bool {
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id);
        let is_within_limit =
            |sequence: &&mut Sequence| sequence.draft_tokens.len() + draft_tokens.len() <= MAX_DRAFT_TOKENS;
        sequence
            .filter(is_within_limit)
            .is_some_and(|sequence| sequence.add_draft_tokens(&mut self.pools, draft_tokens))
    }

    /// The sequences that may be given draft tokens, with their tokens: all of them, if each needs just one
    /// decode row and no other could start.
    pub fn sequences_to_draft_for(&self) -> Vec<(SequenceId, &[Token])> {
        let count = self.running.len();
        let are_decoding =
            self.running.iter().all(|sequence| sequence.pending() == 1 && sequence.scored.is_none());
        // One sequence's draft tokens must not take the page that another needs, or evict the snapshots of a
        // recurrent state.
        let has_room = count == 1 || (self.pools.pages.available() >= count && !self.pools.needs.has_state);
        let can_draft = are_decoding && has_room && (self.waiting.is_empty() || count == self.max_running);
        self.running
            .iter()
            .filter(|_| can_draft)
            .map(|sequence| (sequence.id, &sequence.tokens[..]))
            .collect()
    }

    /// How many of a running sequence's prompt tokens came from the prefix cache.
    pub fn cached_tokens(&self, id: SequenceId) -> usize {
        self.running
            .iter()
            .find(|sequence| sequence.id == id)
            .and_then(|sequence| sequence.cached_tokens)
            .unwrap_or(0)
    }

    /// The pages and states that sequences hold now.
    pub fn in_use(&self) -> KvCacheSize {
        let Pools { pages, window_pages, states, .. } = &self.pools;
        KvCacheSize { pages: pages.in_use(), window_pages: window_pages.in_use(), states: states.in_use() }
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

    /// Whether any sequence is decoding, so that a long prefill step would delay its next token.
    pub fn is_decoding(&self) -> bool {
        self.running.iter().any(Sequence::is_decoding)
    }

    /// Makes the next batch: the decode rows of every running sequence, and up to `prefill_rows` prompt
    /// tokens.
    pub fn schedule(&mut self, prefill_rows: usize) -> (Batch, Vec<ScheduledChunk>) {
        self.reserve_or_preempt();
        self.admit();
        if self.pools.needs.encoder_positions > 0
            && let Some(scheduled) = self.schedule_encoder_rows()
        {
            return scheduled;
        }
        let mut batch = Batch::default();
        let mut chunks = Vec::new();
        let mut prefill_rows = prefill_rows.min(MAX_PREFILL_ROWS);
        let needs_whole_sequence = self.pools.needs.needs_whole_sequence;
        let mut spare_outputs = self.max_outputs.saturating_sub(self.running.len());
        let mut has_prefill = false;
        for sequence in &mut self.running {
            let is_prefill = !sequence.is_decoding();
            let limit = if is_prefill && !needs_whole_sequence { prefill_rows } else { usize::MAX };
            let rows_before_outputs = sequence.scored.map(|scored| scored.first_output - sequence.computed);
            let limit = rows_before_outputs.map_or(limit, |rows| limit.min(rows + 1 + spare_outputs));
            let tokens = sequence.next_tokens(limit, self.pools.needs.span_attention);
            let rows = tokens.len();
            // Rows that cannot be split may pass the budget, if they have it to themselves.
            let must_wait = is_prefill && rows > prefill_rows && has_prefill;
            if rows == 0 || must_wait {
                continue;
            }
            has_prefill |= is_prefill;
            prefill_rows = prefill_rows.saturating_sub(if is_prefill { rows } else { 0 });
            let outputs = match rows_before_outputs {
                Some(before) => rows.saturating_sub(before),
                None if rows < sequence.pending() => 0,
                None if needs_whole_sequence => rows,
                None => rows.min(1 + sequence.draft_tokens.len()),
            };
            spare_outputs = spare_outputs.saturating_sub(outputs.saturating_sub(1));
            sequence.push(&mut self.pools, &mut batch, &tokens, sequence.computed, outputs);
            chunks.push(ScheduledChunk { id: sequence.id, fork: sequence.fork, rows, outputs });
        }
        (batch, chunks)
    }

    /// Makes a [chained](Batch::is_chained) batch, with the next decode row of every running sequence.
    /// `source` gives the index of the previous batch's output that a sequence continues from. Returns `None`
    /// if a waiting sequence could be admitted, or a running one would have to be preempted.
    pub fn schedule_chained(
        &mut self,
        source: impl Fn(SequenceId) -> Option<usize>,
    ) -> Option<(Batch, Vec<ScheduledChunk>)> {
        let sources: Vec<_> =
            self.running.iter().map(|sequence| source(sequence.id)).collect::<Option<_>>()?;
        let could_admit = !self.waiting.is_empty() && self.running.len() < self.max_running;
        let growing = self.running.iter().filter(|sequence| sequence.is_at_page_end()).count();
        if could_admit || growing > self.pools.pages.available() {
            return None;
        }
        let mut batch = Batch { is_chained: true, ..Batch::default() };
        let mut chunks = Vec::new();
        for (sequence, source) in self.running.iter_mut().zip(sources) {
            let position = sequence.tokens.len() + sequence.in_flight;
            sequence.in_flight += 1;
            sequence.reserve(&mut self.pools);
            sequence.push(&mut self.pools, &mut batch, &[source as Token], position, 1);
            chunks.push(ScheduledChunk { id: sequence.id, fork: sequence.fork, rows: 1, outputs: 1 });
        }
        Some((batch, chunks))
    }

    /// For when the back end has lost its KV cache. It empties the prefix cache, and every sequence is
    /// recomputed.
    pub fn reset_cache(&mut self) {
        while let Some(mut sequence) = self.running.pop() {
            sequence.release(&mut self.pools);
            self.waiting.push_front(sequence);
        }
        self.pools = Pools::new(self.pools.needs, self.size);
    }

    /// Records that a chunk has been computed. A sequence that was removed meanwhile is ignored.
    pub fn complete(&mut self, chunk: ScheduledChunk) {
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.is(chunk.id, chunk.fork)) {
            sequence.complete(&mut self.pools, chunk.rows);
        }
    }

    /// Reserves pages for the running sequences. When pages run out, the youngest is preempted, and
    /// recomputed later. The oldest never is, so there is always progress.
    fn reserve_or_preempt(&mut self) {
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

    /// Starts waiting sequences, first come first served, while there is room.
    fn admit(&mut self) {
        while self.running.len() < self.max_running
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            sequence.match_prefix(&mut self.pools);
            // Leaves a spare page for each running sequence that will grow, or the new one would be preempted at
            // once.
            let growing = if self.pools.needs.needs_whole_sequence { 0 } else { self.running.len() };
            let has_room = sequence.pages_missing() + growing <= self.pools.pages.available();
            if !(has_room && sequence.reserve(&mut self.pools)) {
                sequence.release(&mut self.pools);
                self.waiting.push_front(sequence);
                return;
            }
            sequence.cached_tokens.get_or_insert(sequence.computed);
            self.running.push(sequence);
        }
    }
}
