//! The compute graph of the forward pass, as a flat list of operations. It is built once, and only the number
//! of rows varies between steps.

mod builder;
mod encoder;
mod op;
mod recurrent;

use alloc::{vec, vec::Vec};
use core::ops::Range;

pub use encoder::EncoderStage;
pub use op::{EmbedIndex, Op};

use crate::{
    kv_type::KvCacheType,
    spec::{KvCacheShape, ModelSpec, SpanAttention},
    weights::Weight,
};

/// An index into [`Plan::buffers`]. A buffer holds f32 activations: `[rows, width]`, with a row for each
/// token of the batch.
pub type BufferId = usize;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Plan {
    pub ops: Vec<Op>,
    /// The width of each buffer.
    pub buffers: Vec<usize>,
    /// All of the model's weights. Those that this plan does not use have `rows` set to 0, so that they are
    /// not loaded.
    pub weights: Vec<Weight>,
    /// One for each layer that stores keys and values.
    pub kv_caches: Vec<KvCacheShape>,
    pub cache_type: KvCacheType,
    /// The size of each convolution's or recurrence's state, in floats per sequence.
    pub states: Vec<usize>,
    /// The buffers that are still live at [`Op::KeepOutputRows`].
    pub kept_buffers: Vec<BufferId>,
    /// When a model is split between back ends, the buffers that the first plan passes to the second's
    /// [`Op::Receive`].
    pub split_outputs: Vec<BufferId>,
    /// The output buffer: the logits, or what an embedding model pools.
    pub logits: BufferId,
    /// Whether pooling needs an output for every row of a sequence, and not only for the last.
    pub pools_rows: bool,
    pub span_attention: SpanAttention,
    /// With cross-attention, this many of the first operations project an encoder's output and store it in the KV
    /// cache. A batch then has embeddings in all its rows or in none: see [`ops_for`](Self::ops_for).
    pub cross_kv_ops: usize,
}

impl Plan {
    pub fn new(spec: &ModelSpec) -> Self {
        Self::of_layers(spec, 0..spec.layers.len())
    }

    /// The plan for a range of layers, which must start where the spec [can be
    /// split](ModelSpec::can_split_at).
    pub fn of_layers(spec: &ModelSpec, layers: Range<usize>) -> Self {
        builder::build(spec, layers).without_unused_weights()
    }

    /// Sets `rows` to 0 in every weight that no operation uses.
    #[must_use]
    pub fn without_unused_weights(mut self) -> Self {
        let mut rows = vec![0; self.weights.len()];
        self.ops.iter().flat_map(|op| op.weights()).for_each(|id| rows[id] = self.weights[id].rows);
        self.weights.iter_mut().zip(rows).for_each(|(weight, rows)| weight.rows = rows);
        self
    }

    /// The operations that run on a batch.
    pub fn ops_for(&self, has_embeddings: bool) -> Range<usize> {
        match self.cross_kv_ops {
            1.. if has_embeddings => 0..self.cross_kv_ops,
            first => first..self.ops.len(),
        }
    }

    /// Liveness: whether the buffer's present contents are read by the `later` operations, or are an output
    /// of the plan.
    pub fn is_live(&self, buffer: BufferId, later: &[Op]) -> bool {
        let next_use = later.iter().find(|op| op.reads().contains(&buffer) || op.writes() == Some(buffer));
        next_use.map_or(buffer == self.logits || self.split_outputs.contains(&buffer), |op| {
            op.reads().contains(&buffer)
        })
    }

    /// The width of the output buffer. See [`ModelSpec::output_size`].
    pub fn vocab_size(&self) -> usize {
        self.buffers[self.logits]
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(Weight::bytes).sum()
    }

    /// What the weights take once a back end has repacked them.
    pub fn loaded_bytes(&self) -> u64 {
        self.weights.iter().map(Weight::loaded_bytes).sum()
    }
}
