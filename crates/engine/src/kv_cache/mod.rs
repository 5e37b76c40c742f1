//! Bookkeeping for the paged KV cache, after vLLM's PagedAttention (Kwon et al., 2023). A page is what vLLM
//! calls a block. The engine owns the page ids and their reference counts, and a back end owns the bytes.
//!
//! There are three pools: pages of full-attention layers, pages of sliding window layers, and recurrent
//! states.

mod pool;
mod size;

pub use pool::{PagePool, PrefixId};
pub use size::{KvCacheNeeds, KvCacheSize};

pub type PageId = u32;

/// The positions in a page: vLLM's block size.
pub const PAGE_TOKENS: usize = 16;

/// The unit in which the KV cache is saved and restored: one page, or one state, across all the layers that
/// have that kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum CacheSlot {
    Page(PageId),
    WindowPage(PageId),
    State(PageId),
}
