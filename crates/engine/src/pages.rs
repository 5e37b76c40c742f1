//! Who holds which cache page, and which pages can be reused. Back ends own the bytes.

use alloc::{collections::BTreeMap, vec::Vec};

use hashbrown::HashMap;

use crate::Token;

pub type PageId = u32;

/// Positions in a page.
pub const PAGE_TOKENS: usize = 16;

/// Stands for a run of whole pages of tokens. Ids are never reused, so a match is exact: unlike a
/// hash, it cannot collide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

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
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.empty.len() - self.idle.len()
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

    /// Takes a share of the page that continues `prefix` with `tokens`, if there is one.
    pub fn share(&mut self, prefix: Prefix, tokens: &[Token; PAGE_TOKENS]) -> Option<(PageId, Prefix)> {
        let (id, longer) = *self.published.get(&(prefix, *tokens))?;
        let page = &mut self.pages[id as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released_at);
        }
        page.holders += 1;
        Some((id, longer))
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
