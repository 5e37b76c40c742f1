//! One sequence, and the pages and states that it holds.

use alloc::{vec, vec::Vec};
use core::mem;

use super::SequenceId;
use crate::{
    Token,
    backend::Batch,
    pages::{CacheNeeds, CacheSize, PAGE_TOKENS, PageId, PagePool, Prefix},
};

/// A chat's next prompt may differ from this one in its last few tokens, such as the opening of the reply's reasoning.
const UNSETTLED_TOKENS: usize = 8;

/// A window page or a state is published under the prefix that its page of `pages` ends. So it is forgotten with that
/// page, and sequences never hold more window pages than others.
pub struct Pools {
    pub needs: CacheNeeds,
    pub pages: PagePool,
    pub window_pages: PagePool,
    pub states: PagePool,
}

impl Pools {
    pub fn new(needs: CacheNeeds, size: CacheSize) -> Self {
        let [pages, window_pages, states] = [size.pages, size.window_pages, size.states].map(PagePool::new);
        Self { needs, pages, window_pages, states }
    }

    /// The first page that a row at `position` sees in a window. With no window there is no such page.
    fn window_start(&self, position: usize) -> usize {
        self.needs.window.map_or(usize::MAX, |size| (position + 1).saturating_sub(size) / PAGE_TOKENS)
    }
}

#[derive(Default)]
pub struct Sequence {
    pub id: SequenceId,
    pub tokens: Vec<Token>,
    /// How many of `tokens` are in the cache.
    pub computed: usize,
    /// Rows under way past `tokens`, whose tokens the back end is still choosing.
    pub ahead: usize,
    /// How many were found there when the sequence first started.
    pub reused: Option<usize>,
    shares_pages: bool,
    pages: Vec<PageId>,
    /// It has let go of the first `slid` of these.
    window_pages: Vec<PageId>,
    slid: usize,
    /// The state that it writes.
    state: Option<PageId>,
    /// A published state that its next rows continue, and that nobody writes.
    snapshot: Option<PageId>,
    /// Where it is to leave snapshots.
    snapshot_positions: [usize; 2],
    /// The whole pages among the computed tokens.
    prefix: Prefix,
}

impl Sequence {
    pub fn new(id: SequenceId, tokens: Vec<Token>, shares_pages: bool) -> Self {
        Self { id, tokens, shares_pages, ..Self::default() }
    }

    pub fn pending(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// The pending rows, up to the next snapshot.
    pub fn next_rows(&self) -> usize {
        let stops = self.snapshot_positions.iter().filter(|&&position| position > self.computed);
        stops.min().unwrap_or(&self.tokens.len()) - self.computed
    }

    pub fn pages_missing(&self) -> usize {
        (self.tokens.len() + self.ahead).div_ceil(PAGE_TOKENS) - self.pages.len()
    }

    pub fn is_at_page_end(&self) -> bool {
        self.tokens.len() + self.ahead == self.pages.len() * PAGE_TOKENS
    }

    /// Starts from the longest prefix whose pages, window and state are all still there.
    pub fn reuse_prefix(&mut self, pools: &mut Pools) {
        if !self.shares_pages {
            return;
        }
        // The last token is always computed, because its logits are needed.
        let whole = self.tokens[..self.tokens.len() - 1].as_chunks().0;
        let mut prefixes = vec![Prefix::default()];
        for (page, tokens) in whole.iter().enumerate() {
            let Some(longer) = pools.pages.find(prefixes[page], tokens) else { break };
            prefixes.push(longer);
        }
        let has = |pool: &PagePool, page: usize| pool.find(prefixes[page + 1], &whole[page]).is_some();
        let is_usable = |&pages: &usize| {
            (!pools.needs.has_state || has(&pools.states, pages - 1))
                && (pools.window_start(pages * PAGE_TOKENS)..pages).all(|page| has(&pools.window_pages, page))
        };
        let usable = (1..prefixes.len()).rev().find(is_usable).unwrap_or(0);

        (self.computed, self.prefix) = (usable * PAGE_TOKENS, prefixes[usable]);
        self.pages.extend((0..usable).filter_map(|page| pools.pages.share(prefixes[page], &whole[page])));
        let share = |pool: &mut PagePool, page: usize| pool.share(prefixes[page + 1], &whole[page]);
        if pools.needs.window.is_some() {
            self.slid = pools.window_start(self.computed);
            self.window_pages.resize(self.slid, 0);
            self.window_pages
                .extend((self.slid..usable).filter_map(|page| share(&mut pools.window_pages, page)));
        }
        if pools.needs.has_state {
            self.snapshot = usable.checked_sub(1).and_then(|page| share(&mut pools.states, page));
            // Where it parts from an earlier prompt, as after a system message, and where a later one will from it.
            let settled = self.tokens.len().saturating_sub(UNSETTLED_TOKENS) / PAGE_TOKENS;
            self.snapshot_positions = [prefixes.len() - 1, settled].map(|pages| pages * PAGE_TOKENS);
        }
    }

    /// Takes a state, and pages for every known token, or nothing.
    pub fn reserve(&mut self, pools: &mut Pools) -> bool {
        let (missing, lacks_state) = (self.pages_missing(), pools.needs.has_state && self.state.is_none());
        let fits = missing <= pools.pages.available() && usize::from(lacks_state) <= pools.states.available();
        if fits {
            self.pages.extend((0..missing).filter_map(|_| pools.pages.allocate()));
            self.state = self.state.or_else(|| pools.states.allocate());
        }
        fits
    }

    pub fn release(&mut self, pools: &mut Pools) {
        pools.pages.release(&self.pages);
        pools.window_pages.release(&self.window_pages[self.slid..]);
        pools.states.release(self.state.as_slice());
        pools.states.release(self.snapshot.as_slice());
        *self = Self {
            reused: self.reused,
            ..Self::new(self.id, mem::take(&mut self.tokens), self.shares_pages)
        };
    }

    /// Adds rows to a batch. The pool of window pages is large enough for every sequence's.
    pub fn push(
        &mut self,
        pools: &mut Pools,
        batch: &mut Batch,
        tokens: &[Token],
        position: usize,
        outputs: usize,
    ) {
        let places = batch.push(tokens, position, &self.pages, outputs);
        if pools.needs.window.is_some() {
            let missing = self.window_pages.len()..places.pages.len();
            self.window_pages.extend(missing.filter_map(|_| pools.window_pages.allocate()));
        }
        places.window_pages.clone_from(&self.window_pages);
        let snapshot = self.snapshot.filter(|_| position == self.computed);
        places.state_before = snapshot.or(self.state).filter(|_| position > 0);
        places.state_after = self.state.unwrap_or(0);
    }

    /// Records that rows have been computed: offers what they filled, and lets go of what they passed.
    pub fn complete(&mut self, pools: &mut Pools, rows: usize) {
        let whole_before = self.computed / PAGE_TOKENS;
        self.computed += rows;
        pools.states.release(self.snapshot.take().as_slice());
        let whole = if self.shares_pages { self.tokens[..self.computed].as_chunks().0 } else { &[] };
        for (page, tokens) in whole.iter().enumerate().skip(whole_before) {
            self.prefix = pools.pages.publish(self.pages[page], self.prefix, tokens);
            if let Some(&id) = self.window_pages.get(page) {
                pools.window_pages.publish(id, self.prefix, tokens);
            }
            if (page + 1) * PAGE_TOKENS == self.computed
                && self.snapshot_positions.contains(&self.computed)
                && let Some(state) = self.state
                && let Some(next) = pools.states.allocate()
            {
                pools.states.publish(state, self.prefix, tokens);
                self.snapshot = self.state.replace(next);
            }
        }
        while self.slid < pools.window_start(self.computed).min(self.window_pages.len()) {
            pools.window_pages.release(&self.window_pages[self.slid..=self.slid]);
            self.slid += 1;
        }
    }
}
