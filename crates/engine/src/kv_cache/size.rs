//! How many pages, and how many bytes, a plan's KV cache takes.

use super::{CacheSlot, PAGE_TOKENS};
use crate::{
    limits::{MAX_CHAINED_BATCHES, MAX_PREFILL_ROWS},
    plan::Plan,
    spec::{KvCacheShape, SpanAttention},
};

/// Recurrent states beyond one for each sequence. They hold the prefix cache's snapshots, and the state to
/// roll back to when draft tokens are rejected.
const SPARE_STATES: usize = 3;

/// The number of pages in each pool. A recurrent state is managed as a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct KvCacheSize {
    pub pages: usize,
    pub window_pages: usize,
    pub states: usize,
}

impl KvCacheSize {
    /// The smallest pools that have this slot.
    pub fn holding(slot: CacheSlot) -> Self {
        match slot {
            CacheSlot::Page(id) => Self { pages: id as usize + 1, ..Self::default() },
            CacheSlot::WindowPage(id) => Self { window_pages: id as usize + 1, ..Self::default() },
            CacheSlot::State(id) => Self { states: id as usize + 1, ..Self::default() },
        }
    }
}

/// What kinds of cache a plan needs the scheduler to manage.
#[derive(Clone, Copy, Debug, Default)]
pub struct KvCacheNeeds {
    /// The longest sliding window of any layer.
    pub window: Option<usize>,
    /// Whether any layer has a recurrent or convolution state.
    pub has_state: bool,
    /// Whether a sequence must come in one batch, with an output for every row.
    pub needs_whole_sequence: bool,
    /// Unless it is causal, an image's rows must come in one batch.
    pub span_attention: SpanAttention,
    /// The positions before each sequence's tokens, which hold cross-attention's keys and values.
    pub encoder_positions: usize,
}

impl KvCacheNeeds {
    /// The positions in the pool of pages. Sequences have `context` between them, unless they have an encoder's
    /// too. Each then has room for all that it can hold, since one that was preempted would be encoded again.
    fn positions(&self, context: usize, sequences: usize) -> usize {
        match self.encoder_positions {
            0 => context,
            encoded => (encoded + context).next_multiple_of(PAGE_TOKENS).saturating_mul(sequences),
        }
    }

    /// The pool sizes for `sequences` with a context length of `context`.
    pub fn size(&self, context: usize, sequences: usize) -> KvCacheSize {
        let pages = self.positions(context, sequences).div_ceil(PAGE_TOKENS);
        // A sequence holds its sliding window and its rows in flight, and each end may lie partway through a
        // page.
        let in_windows = |window: usize| {
            sequences
                .saturating_mul((window + MAX_CHAINED_BATCHES) / PAGE_TOKENS + 2)
                .saturating_add(MAX_PREFILL_ROWS / PAGE_TOKENS + sequences)
        };
        KvCacheSize {
            pages,
            window_pages: self.window.map_or(0, |window| in_windows(window).min(pages)),
            states: if self.has_state { sequences + SPARE_STATES } else { 0 },
        }
    }
}

impl Plan {
    pub fn cache_needs(&self) -> KvCacheNeeds {
        KvCacheNeeds {
            window: self.kv_caches.iter().filter_map(|cache| cache.mask.window()).max(),
            span_attention: self.span_attention,
            encoder_positions: self.kv_caches.first().map_or(0, |cache| cache.mask.bounds().start),
            has_state: !self.states.is_empty(),
            needs_whole_sequence: self.pools_rows
                || self.kv_caches.iter().any(|cache| !cache.mask.is_causal()),
        }
    }

    /// The bytes of one position's keys and values, over the sliding window layers or over the others.
    pub fn cache_bytes_per_token(&self, has_window: bool) -> u64 {
        let kv_caches = self.kv_caches.iter().filter(|cache| cache.mask.window().is_some() == has_window);
        kv_caches
            .map(|KvCacheShape { heads, .. }| {
                2 * heads.key_value as u64 * self.cache_type.head_bytes(heads.size) as u64
            })
            .sum()
    }

    /// The bytes of the KV cache and the recurrent states, when every pool is full.
    pub fn cache_bytes(&self, context: usize, sequences: usize) -> u64 {
        let needs = self.cache_needs();
        let size = needs.size(context, sequences);
        let state_bytes: u64 = self.states.iter().map(|&floats| 4 * floats as u64).sum();
        [
            (self.cache_bytes_per_token(false), needs.positions(context, sequences)),
            (self.cache_bytes_per_token(true), context.min(size.window_pages * PAGE_TOKENS)),
            (state_bytes, size.states),
        ]
        .iter()
        .fold(0, |total, &(bytes, count)| bytes.saturating_mul(count as u64).saturating_add(total))
    }
}
