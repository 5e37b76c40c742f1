//! The one forward pass, as a flat list of operations. Only the number of rows varies between steps.

mod builder;
mod op;

use alloc::{vec, vec::Vec};
use core::ops::Range;

pub use op::{Index, Op};

use crate::{
    cache::CacheType,
    pages::{CacheNeeds, PAGE_TOKENS},
    spec::{CacheShape, ModelSpec, Reach},
    weights::Weight,
};

/// An index into [`Plan::buffers`]: a matrix of f32 with a row for each row of the batch.
pub type BufferId = usize;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Plan {
    pub ops: Vec<Op>,
    /// The width of each buffer.
    pub buffers: Vec<usize>,
    /// One that no operation uses has no rows, and is not loaded.
    pub weights: Vec<Weight>,
    pub caches: Vec<CacheShape>,
    pub cache_type: CacheType,
    /// The floats in each convolution's or recurrence's state.
    pub states: Vec<usize>,
    /// The buffers that are still needed at [`Op::KeepOutputRows`].
    pub kept: Vec<BufferId>,
    /// What a plan that ends early gives to the next one's [`Op::Receive`].
    pub handover: Vec<BufferId>,
    /// For an embedding model, the last layer's output.
    pub logits: BufferId,
    /// Whether every row of a sequence is pooled.
    pub pools_rows: bool,
}

impl Plan {
    pub fn new(spec: &ModelSpec) -> Self {
        Self::of_layers(spec, 0..spec.layers.len())
    }

    /// A part of the forward pass, which starts where the spec [can be cut](ModelSpec::can_cut_at).
    pub fn of_layers(spec: &ModelSpec, layers: Range<usize>) -> Self {
        builder::build(spec, layers).without_unused_weights()
    }

    #[must_use]
    pub fn without_unused_weights(mut self) -> Self {
        let mut rows = vec![0; self.weights.len()];
        self.ops.iter().flat_map(|op| op.weights()).for_each(|id| rows[id] = self.weights[id].rows);
        self.weights.iter_mut().zip(rows).for_each(|(weight, rows)| weight.rows = rows);
        self
    }

    /// Whether `later`, the rest of the operations, need what the buffer holds now.
    pub fn needs(&self, buffer: BufferId, later: &[Op]) -> bool {
        let next_use = later.iter().find(|op| op.reads().contains(&buffer) || op.writes() == Some(buffer));
        next_use.map_or(buffer == self.logits || self.handover.contains(&buffer), |op| {
            op.reads().contains(&buffer)
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.buffers[self.logits]
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(Weight::bytes).sum()
    }

    /// What the weights take once a back end has repacked them.
    pub fn loaded_bytes(&self) -> u64 {
        self.weights.iter().map(Weight::loaded_bytes).sum()
    }

    pub fn cache_needs(&self) -> CacheNeeds {
        CacheNeeds {
            window: self.caches.iter().filter_map(|cache| cache.reach.window()).max(),
            has_state: !self.states.is_empty(),
            is_whole: self.pools_rows || self.caches.iter().any(|cache| cache.reach == Reach::Whole),
        }
    }

    /// A key and a value for every layer that has a window, or for every one that has none.
    pub fn cache_bytes_per_token(&self, has_window: bool) -> u64 {
        let caches = self.caches.iter().filter(|cache| cache.reach.window().is_some() == has_window);
        caches
            .map(|CacheShape { heads, .. }| {
                2 * heads.key_value as u64 * self.cache_type.head_bytes(heads.size) as u64
            })
            .sum()
    }

    /// When it is full.
    pub fn cache_bytes(&self, context: usize, sequences: usize) -> u64 {
        let size = self.cache_needs().size(context, sequences);
        let state_bytes: u64 = self.states.iter().map(|&floats| 4 * floats as u64).sum();
        [
            (self.cache_bytes_per_token(false), context),
            (self.cache_bytes_per_token(true), context.min(size.window_pages * PAGE_TOKENS)),
            (state_bytes, size.states),
        ]
        .iter()
        .fold(0, |total, &(bytes, count)| bytes.saturating_mul(count as u64).saturating_add(total))
    }
}
