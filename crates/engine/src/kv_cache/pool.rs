//! The page allocator and the prefix cache: reference counts, lookup of full pages by their tokens, and LRU eviction.

use alloc::{collections::BTreeMap, vec::Vec};

use hashbrown::HashMap;

use super::{PAGE_TOKENS, PageId};
use crate::{Token, lora::AdapterId};

/// Identifies a prefix of whole pages of tokens. Ids are never reused, so a prefix cache hit is exact: unlike
/// a hash, an id cannot collide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PrefixId(u64);

impl PrefixId {
    /// The empty prefix. A LoRA adapter changes the keys and values of every page, so each has its own.
    pub fn empty(adapter: AdapterId) -> Self {
        Self(u64::MAX - u64::from(adapter))
    }
}

/// The prefix cache's key for a page: the prefix before it, and its own tokens.
type Key = (PrefixId, [Token; PAGE_TOKENS]);

#[derive(Default)]
struct Page {
    ref_count: usize,
    /// Set while the page is in the prefix cache.
    key: Option<Key>,
    /// The page's key in `PagePool::evictable`, while it is there.
    released_at: u64,
}

/// A pool of reference-counted pages, with a prefix cache.
pub struct PagePool {
    capacity: usize,
    pages: Vec<Page>,
    /// Pages that are neither in use nor in the prefix cache.
    free: Vec<PageId>,
    /// Pages of the prefix cache that no sequence uses, least recently released first.
    evictable: BTreeMap<u64, PageId>,
    prefix_cache: HashMap<Key, (PageId, PrefixId)>,
    /// The source of both prefix ids and release times.
    counter: u64,
    evicted: u64,
}

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            pages: Vec::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            prefix_cache: HashMap::new(),
            counter: 0,
            evicted: 0,
        }
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.free.len() - self.evictable.len()
    }

    /// How many pages have been evicted from the prefix cache.
    pub fn evicted(&self) -> u64 {
        self.evicted
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// Takes a free page, or else a new one, or else evicts the least recently used page of the prefix cache.
    pub fn allocate(&mut self) -> Option<PageId> {
        let id = if let Some(id) = self.free.pop() {
            id
        } else if self.pages.len() < self.capacity {
            self.pages.push(Page::default());
            self.pages.len() as PageId - 1
        } else {
            let (_, id) = self.evictable.pop_first()?;
            self.evicted += 1;
            self.pages[id as usize].key.take().and_then(|key| self.prefix_cache.remove(&key));
            id
        };
        self.pages[id as usize].ref_count = 1;
        Some(id)
    }

    /// Drops a reference to each page. The last goes first, so that a prefix is evicted after its
    /// continuations.
    pub fn release(&mut self, table: &[PageId]) {
        for &id in table.iter().rev() {
            let page = &mut self.pages[id as usize];
            page.ref_count -= 1;
            match (page.ref_count, page.key) {
                (0, None) => self.free.push(id),
                (0, Some(_)) => {
                    self.counter += 1;
                    page.released_at = self.counter;
                    self.evictable.insert(self.counter, id);
                }
                _ => {}
            }
        }
    }

    /// Looks up the page that continues `prefix` with `tokens`. Returns the id of the prefix that includes
    /// it.
    pub fn find(&self, prefix: PrefixId, tokens: &[Token; PAGE_TOKENS]) -> Option<PrefixId> {
        self.prefix_cache.get(&(prefix, *tokens)).map(|found| found.1)
    }

    /// Takes a reference to the cached page that continues `prefix` with `tokens`, if there is one.
    pub fn acquire_cached(&mut self, prefix: PrefixId, tokens: &[Token; PAGE_TOKENS]) -> Option<PageId> {
        let (id, _) = *self.prefix_cache.get(&(prefix, *tokens))?;
        let page = &mut self.pages[id as usize];
        if page.ref_count == 0 {
            self.evictable.remove(&page.released_at);
        }
        page.ref_count += 1;
        Some(id)
    }

    /// Adds a full page to the prefix cache, unless another already has its key. Returns the id of the prefix
    /// that includes it.
    pub fn insert_cached(&mut self, id: PageId, prefix: PrefixId, tokens: &[Token; PAGE_TOKENS]) -> PrefixId {
        let key = (prefix, *tokens);
        let entry = self.prefix_cache.entry(key).or_insert_with(|| {
            self.counter += 1;
            self.pages[id as usize].key = Some(key);
            (id, PrefixId(self.counter))
        });
        entry.1
    }
}
