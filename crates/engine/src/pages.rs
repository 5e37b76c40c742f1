//! Who holds which cache page, and which pages can be reused. Back ends own the bytes.

use alloc::{collections::BTreeMap, vec::Vec};

use hashbrown::HashMap;

use crate::{Token, adapter::AdapterId, backend::MAX_CHAIN, scheduler::MAX_PROMPT_ROWS};

pub type PageId = u32;

/// Positions in a page.
pub const PAGE_TOKENS: usize = 16;

/// States beyond one for each sequence. They hold the snapshots that later prompts start from, and the state to go
/// back to after a wrong guess.
const SPARE_STATES: usize = 3;

/// What a back end can copy out and in: one page of every layer that has that kind, or one state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Slot {
    Page(PageId),
    WindowPage(PageId),
    State(PageId),
}

/// How many of each kind of page there are. A recurrent state is managed as a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct CacheSize {
    pub pages: usize,
    pub window_pages: usize,
    pub states: usize,
}

/// What a plan asks of the scheduler.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheNeeds {
    /// The longest window of any layer.
    pub window: Option<usize>,
    pub has_state: bool,
    /// Whether a sequence must come in one batch, with an output for every row.
    pub is_whole: bool,
}

impl CacheNeeds {
    /// Enough for `sequences` that have `context` positions between them.
    pub fn size(&self, context: usize, sequences: usize) -> CacheSize {
        let pages = context.div_ceil(PAGE_TOKENS);
        // A sequence holds its window and its rows under way, and neither end need be that of a page.
        let in_windows = |window: usize| {
            sequences
                .saturating_mul((window + MAX_CHAIN) / PAGE_TOKENS + 2)
                .saturating_add(MAX_PROMPT_ROWS / PAGE_TOKENS + sequences)
        };
        CacheSize {
            pages,
            window_pages: self.window.map_or(0, |window| in_windows(window).min(pages)),
            states: if self.has_state { sequences + SPARE_STATES } else { 0 },
        }
    }
}

/// Stands for a run of whole pages of tokens. Ids are never reused, so a match is exact: unlike a
/// hash, it cannot collide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

impl Prefix {
    /// No tokens yet. An adapter changes every page, so each has a start of its own.
    pub fn empty(adapter: AdapterId) -> Self {
        Self(u64::MAX - u64::from(adapter))
    }
}

type Key = (Prefix, [Token; PAGE_TOKENS]);

#[derive(Default)]
struct Page {
    holders: usize,
    /// Set once the page is full and others may share it.
    key: Option<Key>,
    released_at: u64,
}

pub struct PagePool {
    capacity: usize,
    pages: Vec<Page>,
    empty: Vec<PageId>,
    /// Published pages that nobody holds, by when they were released.
    idle: BTreeMap<u64, PageId>,
    published: HashMap<Key, (PageId, Prefix)>,
    counter: u64,
    evicted: u64,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            pages: Vec::new(),
            empty: Vec::new(),
            idle: BTreeMap::new(),
            published: HashMap::new(),
            counter: 0,
            evicted: 0,
        }
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.empty.len() - self.idle.len()
    }

    /// How many pages that were kept for reuse have been given to other tokens.
    pub fn evicted(&self) -> u64 {
        self.evicted
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// Prefers a page with nothing in it, then a new one, then the one that has been idle longest.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = if let Some(id) = self.empty.pop() {
            id
        } else if self.pages.len() < self.capacity {
            self.pages.push(Page::default());
            self.pages.len() as PageId - 1
        } else {
            let (_, id) = self.idle.pop_first()?;
            self.evicted += 1;
            self.pages[id as usize].key.take().and_then(|key| self.published.remove(&key));
            id
        };
        self.pages[id as usize].holders = 1;
        Some(id)
    }

    /// Lets go of a sequence's pages. The last goes first, so that a prefix outlives what follows it.
    pub fn release(&mut self, table: &[PageId]) {
        for &id in table.iter().rev() {
            let page = &mut self.pages[id as usize];
            page.holders -= 1;
            match (page.holders, page.key) {
                (0, None) => self.empty.push(id),
                (0, Some(_)) => {
                    self.counter += 1;
                    page.released_at = self.counter;
                    self.idle.insert(self.counter, id);
                }
                _ => {}
            }
        }
    }

    /// The longer prefix, if a page continues `prefix` with `tokens`.
    pub fn find(&self, prefix: Prefix, tokens: &[Token; PAGE_TOKENS]) -> Option<Prefix> {
        self.published.get(&(prefix, *tokens)).map(|found| found.1)
    }

    /// Takes a share of the page that continues `prefix` with `tokens`, if there is one.
    pub fn share(&mut self, prefix: Prefix, tokens: &[Token; PAGE_TOKENS]) -> Option<PageId> {
        let (id, _) = *self.published.get(&(prefix, *tokens))?;
        let page = &mut self.pages[id as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released_at);
        }
        page.holders += 1;
        Some(id)
    }

    /// Offers a full page for sharing, unless another already has its contents. Returns the longer prefix.
    pub fn publish(&mut self, id: PageId, prefix: Prefix, tokens: &[Token; PAGE_TOKENS]) -> Prefix {
        let key = (prefix, *tokens);
        let entry = self.published.entry(key).or_insert_with(|| {
            self.counter += 1;
            self.pages[id as usize].key = Some(key);
            (id, Prefix(self.counter))
        });
        entry.1
    }
}
