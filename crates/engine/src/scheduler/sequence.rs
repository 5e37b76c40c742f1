//! The scheduler's state for one sequence: its tokens and draft tokens, its block table, and its recurrent
//! states.

use alloc::{vec, vec::Vec};
use core::mem;

use super::{PrefixCaching, ScoredPositions, SequenceId, media::Media};
use crate::{
    Token,
    batch::Batch,
    kv_cache::{CacheSlot, KvCacheNeeds, KvCacheSize, PAGE_TOKENS, PageId, PagePool, PrefixId},
    spec::SpanAttention,
};

/// A chat's next prompt may differ from this one in its last few tokens, such as the tag that opens the
/// reply's reasoning. So a snapshot of the recurrent state is taken at least this far from the end.
const VOLATILE_SUFFIX_TOKENS: usize = 8;

/// The three pools of the KV cache. A sliding window page or a state is cached under the id of the prefix
/// that ends with its page of `pages`. So it is no longer found once that page is evicted, and sequences
/// never hold more sliding window pages than ordinary ones.
pub struct Pools {
    pub needs: KvCacheNeeds,
    pub pages: PagePool,
    pub window_pages: PagePool,
    pub states: PagePool,
}

impl Pools {
    pub fn new(needs: KvCacheNeeds, size: KvCacheSize) -> Self {
        let [pages, window_pages, states] = [size.pages, size.window_pages, size.states].map(PagePool::new);
        Self { needs, pages, window_pages, states }
    }

    /// The index of the first page in the sliding window of a row at `position`, or `usize::MAX` if there is
    /// no window.
    fn window_start(&self, position: usize) -> usize {
        self.needs.window.map_or(usize::MAX, |size| (position + 1).saturating_sub(size) / PAGE_TOKENS)
    }
}

#[derive(Default)]
pub struct Sequence {
    pub id: SequenceId,
    pub fork: usize,
    pub tokens: Vec<Token>,
    pub media: Media,
    /// Present if the tokens are scored, and none is sampled. Its `first_output` moves on as logits are given,
    /// so that a preempted sequence gives none twice.
    pub scored: Option<ScoredPositions>,
    /// Unverified tokens after `tokens`, for speculative decoding. They are computed like any others, but
    /// nothing that depends on them enters the prefix cache.
    pub draft_tokens: Vec<Token>,
    /// How many of `tokens`, and then of `draft_tokens`, are in the KV cache.
    pub computed: usize,
    /// Rows of chained batches that are past `tokens`: the back end is still sampling their tokens.
    pub in_flight: usize,
    /// How many tokens came from the prefix cache when the sequence was first admitted.
    pub cached_tokens: Option<usize>,
    prefix_caching: PrefixCaching,
    pages: Vec<PageId>,
    /// The first `released_window_pages` of these are behind the sliding window, and have been released.
    window_pages: Vec<PageId>,
    released_window_pages: usize,
    /// The recurrent state that the sequence writes.
    state: Option<PageId>,
    /// A read-only state in the prefix cache, from which the next rows continue.
    snapshot: Option<PageId>,
    /// While there are draft tokens, the recurrent state from before them, and its position.
    rollback: Option<(PageId, usize)>,
    /// The positions at which to put a snapshot of the recurrent state in the prefix cache.
    snapshot_positions: [usize; 2],
    /// The id of the prefix that the first `cached_pages` pages hold. Those are in the prefix cache.
    prefix: PrefixId,
    cached_pages: usize,
}

impl Sequence {
    pub fn new(id: SequenceId, tokens: Vec<Token>, prefix_caching: PrefixCaching) -> Self {
        Self {
            id,
            tokens,
            prefix_caching,
            prefix: PrefixId::empty(prefix_caching.adapter),
            ..Self::default()
        }
    }

    pub fn is(&self, id: SequenceId, fork: usize) -> bool {
        (self.id, self.fork) == (id, fork)
    }

    fn length(&self) -> usize {
        self.tokens.len() + self.draft_tokens.len()
    }

    /// How many tokens, with the draft tokens, are still to be computed.
    pub fn pending(&self) -> usize {
        self.length() - self.computed
    }

    /// Whether the sequence has finished its prefill.
    pub fn is_decoding(&self) -> bool {
        self.pending() == 1 || !self.draft_tokens.is_empty()
    }

    /// At most `limit` pending tokens. A chunk ends at the next snapshot position, so that the state there
    /// can be kept.
    pub fn next_tokens(&self, limit: usize, span_attention: SpanAttention) -> Vec<Token> {
        let stops = self.snapshot_positions.iter().copied().filter(|&position| position > self.computed);
        let end = stops.min().unwrap_or(self.length()).min(self.computed.saturating_add(limit));
        let end = self.media.chunk_end(self.computed..end, span_attention);
        let at = |position: usize| {
            *self.tokens.get(position).unwrap_or_else(|| &self.draft_tokens[position - self.tokens.len()])
        };
        (self.computed..end).map(at).collect()
    }

    pub fn pages_missing(&self) -> usize {
        (self.length() + self.in_flight).div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
    }

    pub fn is_at_page_end(&self) -> bool {
        self.tokens.len() + self.in_flight == self.pages.len() * PAGE_TOKENS
    }

    /// Starts from the longest prefix for which the prefix cache has the pages, the sliding window pages and
    /// the state.
    pub fn match_prefix(&mut self, pools: &mut Pools) {
        if !self.prefix_caching.is_enabled {
            return;
        }
        // The last token is always computed, because its logits are needed.
        let reusable = self.scored.map_or(self.tokens.len() - 1, |scored| scored.shared);
        let full_pages = self.tokens[..reusable].as_chunks().0;
        let mut prefixes = vec![self.prefix];
        for (page, tokens) in full_pages.iter().enumerate() {
            let Some(longer) = pools.pages.find(prefixes[page], tokens) else { break };
            prefixes.push(longer);
        }
        let is_cached =
            |pool: &PagePool, page: usize| pool.find(prefixes[page + 1], &full_pages[page]).is_some();
        let is_usable = |&pages: &usize| {
            (!pools.needs.has_state || is_cached(&pools.states, pages - 1))
                && (pools.window_start(pages * PAGE_TOKENS)..pages)
                    .all(|page| is_cached(&pools.window_pages, page))
        };
        let usable = (1..prefixes.len()).rev().find(is_usable).unwrap_or(0);

        self.computed = usable * PAGE_TOKENS;
        self.prefix = prefixes[usable];
        self.cached_pages = usable;
        self.pages.extend(
            (0..usable).filter_map(|page| pools.pages.acquire_cached(prefixes[page], &full_pages[page])),
        );
        let acquire =
            |pool: &mut PagePool, page: usize| pool.acquire_cached(prefixes[page + 1], &full_pages[page]);
        if pools.needs.window.is_some() {
            self.released_window_pages = pools.window_start(self.computed);
            self.window_pages.resize(self.released_window_pages, 0);
            self.window_pages.extend(
                (self.released_window_pages..usable)
                    .filter_map(|page| acquire(&mut pools.window_pages, page)),
            );
        }
        if pools.needs.has_state {
            self.snapshot = usable.checked_sub(1).and_then(|page| acquire(&mut pools.states, page));
            // Snapshots go where this prompt diverges from an earlier one, as after a system message, and
            // where a later prompt is likely to diverge from this one.
            let volatile_start = self.tokens.len().saturating_sub(VOLATILE_SUFFIX_TOKENS);
            let stable = self.scored.map_or(volatile_start, |scored| scored.shared) / PAGE_TOKENS;
            self.snapshot_positions = [prefixes.len() - 1, stable].map(|pages| pages * PAGE_TOKENS);
        }
    }

    /// Allocates a recurrent state and pages for every known token. If they do not all fit, it allocates
    /// nothing.
    pub fn reserve(&mut self, pools: &mut Pools) -> bool {
        let missing = self.pages_missing();
        let needs_state = pools.needs.has_state && self.state.is_none();
        let fits = missing <= pools.pages.available() && usize::from(needs_state) <= pools.states.available();
        if fits {
            self.pages.extend((0..missing).filter_map(|_| pools.pages.allocate()));
            self.state = self.state.or_else(|| pools.states.allocate());
        }
        fits
    }

    /// Releases every page and state. The tokens are kept, so that a preempted sequence can be recomputed.
    pub fn release(&mut self, pools: &mut Pools) {
        pools.pages.release(&self.pages);
        pools.window_pages.release(&self.window_pages[self.released_window_pages..]);
        pools.states.release(self.state.as_slice());
        pools.states.release(self.snapshot.as_slice());
        pools.states.release(self.rollback.map(|(state, _)| state).as_slice());
        *self = Self {
            fork: self.fork,
            media: mem::take(&mut self.media),
            scored: self.scored,
            cached_tokens: self.cached_tokens,
            ..Self::new(self.id, mem::take(&mut self.tokens), self.prefix_caching)
        };
    }

    /// Forgets the KV cache entries from `position` on, which must be past the pages in the prefix cache. That
    /// is impossible with a recurrent state, or once the sliding window has moved on.
    pub fn rewind(&mut self, pools: &mut Pools, position: usize) -> bool {
        if pools.needs.has_state || self.released_window_pages > pools.window_start(position) {
            return false;
        }
        let kept = position.div_ceil(PAGE_TOKENS);
        pools.pages.release(&self.pages.split_off(kept));
        pools.window_pages.release(&self.window_pages.split_off(kept.min(self.window_pages.len())));
        self.computed = position;
        true
    }

    /// Adds draft tokens, if there are pages for them and, in a recurrent model, a spare state to roll back
    /// to.
    pub fn add_draft_tokens(&mut self, pools: &mut Pools, draft_tokens: &[Token]) -> bool {
        let needs_rollback_state = pools.needs.has_state && self.rollback.is_none();
        if needs_rollback_state && (self.snapshot.is_some() || pools.states.available() == 0) {
            return false;
        }
        self.draft_tokens.extend(draft_tokens);
        if !self.reserve(pools) {
            self.draft_tokens.truncate(self.draft_tokens.len() - draft_tokens.len());
            return false;
        }
        if needs_rollback_state {
            let saved = mem::replace(&mut self.state, pools.states.allocate());
            self.rollback = saved.map(|state| (state, self.computed));
        }
        true
    }

    /// Appends sampled tokens, and keeps the KV cache entries of the draft tokens that match them.
    pub fn append(&mut self, pools: &mut Pools, tokens: &[Token]) {
        // The last is always computed next, because its logits are needed.
        let earlier = &tokens[..tokens.len().saturating_sub(1)];
        let accepted =
            self.draft_tokens.drain(..).zip(earlier).take_while(|(draft, token)| draft == *token).count();
        let valid = self.tokens.len() + accepted;
        if let Some((mut unneeded, position)) = self.rollback.take() {
            // A recurrent state cannot be truncated, so after a rejection even the accepted tokens are
            // recomputed.
            if self.computed > valid || self.computed == position {
                unneeded = self.state.replace(unneeded).unwrap_or(unneeded);
                self.computed = position;
            }
            pools.states.release(&[unneeded]);
        }
        self.computed = self.computed.min(valid);
        self.tokens.extend(tokens);
        self.in_flight = self.in_flight.saturating_sub(tokens.len());
        self.commit_pages(pools);
    }

    /// The slots of the computed tokens, which must fill whole pages: pages, sliding window pages, and the
    /// state.
    pub fn slots(&self) -> Vec<CacheSlot> {
        let pages = self.pages.iter().copied().map(CacheSlot::Page);
        let window =
            self.window_pages[self.released_window_pages..].iter().copied().map(CacheSlot::WindowPage);
        pages.chain(window).chain(self.snapshot.or(self.state).map(CacheSlot::State)).collect()
    }

    /// Allocates slots for all of the tokens, which must fill whole pages, so that a saved KV cache can be
    /// copied in.
    pub fn reserve_for_restore(&mut self, pools: &mut Pools) -> bool {
        let pages = self.tokens.len() / PAGE_TOKENS;
        let window = pools.window_start(self.tokens.len()).min(pages)..pages;
        if window.len() > pools.window_pages.available() || !self.reserve(pools) {
            return false;
        }
        if pools.needs.window.is_some() {
            self.released_window_pages = window.start;
            self.window_pages.resize(self.released_window_pages, 0);
            self.window_pages.extend(window.filter_map(|_| pools.window_pages.allocate()));
        }
        self.snapshot_positions[0] = self.tokens.len();
        true
    }

    /// Adds rows to a batch, with the block table. Sliding window pages are allocated here, which cannot
    /// fail: their pool is sized for every running sequence.
    pub fn push(
        &mut self,
        pools: &mut Pools,
        batch: &mut Batch,
        tokens: &[Token],
        position: usize,
        outputs: usize,
    ) {
        let block_table = batch.push(tokens, position, &self.pages, outputs);
        if pools.needs.window.is_some() {
            let missing = self.window_pages.len()..block_table.pages.len();
            self.window_pages.extend(missing.filter_map(|_| pools.window_pages.allocate()));
        }
        block_table.window_pages.clone_from(&self.window_pages);
        let snapshot = self.snapshot.filter(|_| position == self.computed);
        let rollback = self.rollback.filter(|rollback| rollback.1 == position).map(|rollback| rollback.0);
        block_table.state_in = snapshot.or(rollback).or(self.state).filter(|_| position > 0);
        block_table.adapter = self.prefix_caching.adapter;
        block_table.state_out = self.state.unwrap_or(0);
        self.media.fill_rows(batch, tokens.len(), pools.needs.span_attention);
    }

    pub fn complete(&mut self, pools: &mut Pools, rows: usize) {
        self.computed += rows;
        self.media.release_before(self.computed);
        if let Some(scored) = &mut self.scored {
            scored.first_output = scored.first_output.max(self.computed);
        }
        pools.states.release(self.snapshot.take().as_slice());
        self.commit_pages(pools);
    }

    /// Adds the full pages that no rejected draft token can change to the prefix cache, and releases the
    /// pages that the sliding window has passed.
    fn commit_pages(&mut self, pools: &mut Pools) {
        let stable = self.rollback.map_or(self.computed.min(self.tokens.len()), |rollback| rollback.1);
        let shareable = self.scored.map_or(stable, |scored| stable.min(scored.shared));
        let full_pages =
            if self.prefix_caching.is_enabled { self.tokens[..shareable].as_chunks().0 } else { &[] };
        for (page, tokens) in full_pages.iter().enumerate().skip(self.cached_pages) {
            self.prefix = pools.pages.insert_cached(self.pages[page], self.prefix, tokens);
            self.cached_pages += 1;
            if let Some(&id) = self.window_pages.get(page).filter(|_| page >= self.released_window_pages) {
                pools.window_pages.insert_cached(id, self.prefix, tokens);
            }
            if (page + 1) * PAGE_TOKENS == self.computed
                && self.snapshot_positions.contains(&self.computed)
                && let Some(state) = self.state
                && let Some(next) = pools.states.allocate()
            {
                pools.states.insert_cached(state, self.prefix, tokens);
                self.snapshot = self.state.replace(next);
            }
        }
        while self.released_window_pages < pools.window_start(stable).min(self.window_pages.len()) {
            pools.window_pages.release(&[self.window_pages[self.released_window_pages]]);
            self.released_window_pages += 1;
        }
    }
}
