//! One sequence, and the pages and states that it holds.

use alloc::{vec, vec::Vec};
use core::mem;

use super::{Reuse, SequenceId};
use crate::{
    Token,
    backend::Batch,
    pages::{CacheNeeds, CacheSize, PAGE_TOKENS, PageId, PagePool, Prefix, Slot},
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
    /// What may follow them. These are computed as if they did, and nothing that depends on them is published.
    pub guesses: Vec<Token>,
    /// How many of `tokens`, and then of `guesses`, are in the cache.
    pub computed: usize,
    /// Rows under way past `tokens`, whose tokens the back end is still choosing.
    pub ahead: usize,
    /// How many tokens were in the cache when the sequence first started.
    pub reused: Option<usize>,
    reuse: Reuse,
    pages: Vec<PageId>,
    /// It has let go of the first `slid` of these.
    window_pages: Vec<PageId>,
    slid: usize,
    /// The state that it writes.
    state: Option<PageId>,
    /// A published state that its next rows continue, and that nobody writes.
    snapshot: Option<PageId>,
    /// While it has guesses, the state from before them, and that state's position.
    fallback: Option<(PageId, usize)>,
    /// Where it is to leave snapshots.
    snapshot_positions: [usize; 2],
    /// The pages that it has published, and how many they are.
    prefix: Prefix,
    published: usize,
}

impl Sequence {
    pub fn new(id: SequenceId, tokens: Vec<Token>, reuse: Reuse) -> Self {
        Self { id, tokens, reuse, prefix: Prefix::empty(reuse.adapter), ..Self::default() }
    }

    fn length(&self) -> usize {
        self.tokens.len() + self.guesses.len()
    }

    pub fn pending(&self) -> usize {
        self.length() - self.computed
    }

    /// Whether it is past its prompt, so that a reader is waiting for each step.
    pub fn is_streaming(&self) -> bool {
        self.pending() == 1 || !self.guesses.is_empty()
    }

    /// The pending tokens, up to the next snapshot.
    pub fn next_tokens(&self, most: usize) -> Vec<Token> {
        let stops = self.snapshot_positions.iter().copied().filter(|&position| position > self.computed);
        let end = stops.min().unwrap_or(self.length()).min(self.computed.saturating_add(most));
        let at = |position: usize| {
            *self.tokens.get(position).unwrap_or_else(|| &self.guesses[position - self.tokens.len()])
        };
        (self.computed..end).map(at).collect()
    }

    pub fn pages_missing(&self) -> usize {
        (self.length() + self.ahead).div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
    }

    pub fn is_at_page_end(&self) -> bool {
        self.tokens.len() + self.ahead == self.pages.len() * PAGE_TOKENS
    }

    /// Starts from the longest prefix whose pages, window and state are all still there.
    pub fn reuse_prefix(&mut self, pools: &mut Pools) {
        if !self.reuse.shares_pages {
            return;
        }
        // The last token is always computed, because its logits are needed.
        let whole = self.tokens[..self.tokens.len() - 1].as_chunks().0;
        let mut prefixes = vec![self.prefix];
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

        (self.computed, self.prefix, self.published) = (usable * PAGE_TOKENS, prefixes[usable], usable);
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
        pools.states.release(self.fallback.map(|(state, _)| state).as_slice());
        *self = Self { reused: self.reused, ..Self::new(self.id, mem::take(&mut self.tokens), self.reuse) };
    }

    /// Adds guesses, if there are pages for them and a state to go back to.
    pub fn guess(&mut self, pools: &mut Pools, guesses: &[Token]) -> bool {
        let lacks_fallback = pools.needs.has_state && self.fallback.is_none();
        if lacks_fallback && (self.snapshot.is_some() || pools.states.available() == 0) {
            return false;
        }
        self.guesses.extend(guesses);
        if !self.reserve(pools) {
            self.guesses.truncate(self.guesses.len() - guesses.len());
            return false;
        }
        if lacks_fallback {
            let kept = mem::replace(&mut self.state, pools.states.allocate());
            self.fallback = kept.map(|state| (state, self.computed));
        }
        true
    }

    /// Adds the tokens that really follow, and keeps what was computed for the guesses that they bear out.
    pub fn confirm(&mut self, pools: &mut Pools, tokens: &[Token]) {
        // The last is always computed next, because its logits are needed.
        let earlier = &tokens[..tokens.len().saturating_sub(1)];
        let right = self.guesses.drain(..).zip(earlier).take_while(|(guess, token)| guess == *token).count();
        let valid = self.tokens.len() + right;
        if let Some((mut spent, position)) = self.fallback.take() {
            // A state cannot forget, so even the right guesses are then computed again.
            if self.computed > valid || self.computed == position {
                (spent, self.computed) = (self.state.replace(spent).unwrap_or(spent), position);
            }
            pools.states.release(&[spent]);
        }
        self.computed = self.computed.min(valid);
        self.tokens.extend(tokens);
        self.ahead = self.ahead.saturating_sub(tokens.len());
        self.settle(pools);
    }

    /// What holds its computed tokens, which fill whole pages: the pages, the window's, and the state.
    pub fn slots(&self) -> Vec<Slot> {
        let pages = self.pages.iter().copied().map(Slot::Page);
        let window = self.window_pages[self.slid..].iter().copied().map(Slot::WindowPage);
        pages.chain(window).chain(self.snapshot.or(self.state).map(Slot::State)).collect()
    }

    /// Takes slots for all of its tokens, which fill whole pages, to have them copied in and not computed.
    pub fn reserve_for_copies(&mut self, pools: &mut Pools) -> bool {
        let pages = self.tokens.len() / PAGE_TOKENS;
        let window = pools.window_start(self.tokens.len()).min(pages)..pages;
        if window.len() > pools.window_pages.available() || !self.reserve(pools) {
            return false;
        }
        if pools.needs.window.is_some() {
            self.slid = window.start;
            self.window_pages.resize(self.slid, 0);
            self.window_pages.extend(window.filter_map(|_| pools.window_pages.allocate()));
        }
        self.snapshot_positions[0] = self.tokens.len();
        true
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
        let fallback = self.fallback.filter(|fallback| fallback.1 == position).map(|fallback| fallback.0);
        places.state_before = snapshot.or(fallback).or(self.state).filter(|_| position > 0);
        places.adapter = self.reuse.adapter;
        places.state_after = self.state.unwrap_or(0);
    }

    pub fn complete(&mut self, pools: &mut Pools, rows: usize) {
        self.computed += rows;
        pools.states.release(self.snapshot.take().as_slice());
        self.settle(pools);
    }

    /// Offers the pages that no wrong guess can change, and lets go of those that the window has passed.
    fn settle(&mut self, pools: &mut Pools) {
        let settled = self.fallback.map_or(self.computed.min(self.tokens.len()), |fallback| fallback.1);
        let whole = if self.reuse.shares_pages { self.tokens[..settled].as_chunks().0 } else { &[] };
        for (page, tokens) in whole.iter().enumerate().skip(self.published) {
            self.prefix = pools.pages.publish(self.pages[page], self.prefix, tokens);
            self.published += 1;
            if let Some(&id) = self.window_pages.get(page).filter(|_| page >= self.slid) {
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
        while self.slid < pools.window_start(settled).min(self.window_pages.len()) {
            pools.window_pages.release(&self.window_pages[self.slid..=self.slid]);
            self.slid += 1;
        }
    }
}
