//! The one forward pass, as a flat list of operations. Only the number of rows varies between steps.

use alloc::{vec, vec::Vec};
use core::ops::Range;

use crate::{
    rope::Rope,
    spec::{Heads, Layer, ModelSpec, Norm},
    weights::{Weight, WeightId},
};

/// An index into [`Plan::buffers`]: a matrix of f32 with a row for each row of the batch.
pub type BufferId = usize;

/// The reference back end defines what each of these computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Op {
    Embed {
        table: WeightId,
        out: BufferId,
    },
    /// Takes one of the batch's inputs, such as the residual stream from another back end.
    Receive {
        index: usize,
        out: BufferId,
    },
    Norm {
        input: BufferId,
        norm: Norm,
        out: BufferId,
    },
    MatMul {
        input: BufferId,
        weight: WeightId,
        out: BufferId,
    },
    Rope {
        buffer: BufferId,
        head_size: usize,
        rope: Rope,
    },
    /// Stores each row's key and value, as f16, at its position in its sequence's pages.
    CacheWrite {
        cache: usize,
        key: BufferId,
        value: BufferId,
    },
    /// Drops the rows that need no logits. Later operations see only those that are left.
    KeepOutputRows {
        buffers: [BufferId; 2],
    },
    Attention {
        cache: usize,
        query: BufferId,
        out: BufferId,
    },
    /// `gate = silu(gate) × up`.
    GatedActivation {
        gate: BufferId,
        up: BufferId,
    },
    Add {
        input: BufferId,
        sum: BufferId,
    },
}

impl Op {
    /// The buffers whose contents it needs.
    pub fn reads(self) -> Vec<BufferId> {
        match self {
            Self::Embed { .. } | Self::Receive { .. } => Vec::new(),
            Self::Norm { input, .. } | Self::MatMul { input, .. } => vec![input],
            Self::Rope { buffer, .. } | Self::Attention { query: buffer, .. } => vec![buffer],
            Self::CacheWrite { key, value, .. } => vec![key, value],
            Self::KeepOutputRows { buffers } => buffers.to_vec(),
            Self::GatedActivation { gate, up } => vec![gate, up],
            Self::Add { input, sum } => vec![input, sum],
        }
    }

    /// The buffer that it fills with new values.
    pub fn writes(self) -> Option<BufferId> {
        match self {
            Self::Embed { out, .. }
            | Self::Receive { out, .. }
            | Self::Norm { out, .. }
            | Self::MatMul { out, .. }
            | Self::Attention { out, .. }
            | Self::Rope { buffer: out, .. }
            | Self::GatedActivation { gate: out, .. }
            | Self::Add { sum: out, .. } => Some(out),
            Self::CacheWrite { .. } | Self::KeepOutputRows { .. } => None,
        }
    }

    pub fn weight(self) -> Option<WeightId> {
        match self {
            Self::Embed { table: weight, .. } | Self::MatMul { weight, .. } => Some(weight),
            Self::Norm { norm, .. } => Some(norm.weight),
            Self::Rope { rope, .. } => rope.divisors,
            Self::Receive { .. }
            | Self::CacheWrite { .. }
            | Self::KeepOutputRows { .. }
            | Self::Attention { .. }
            | Self::GatedActivation { .. }
            | Self::Add { .. } => None,
        }
    }
}

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Plan {
    pub ops: Vec<Op>,
    /// The width of each buffer.
    pub buffers: Vec<usize>,
    /// One that no operation uses has no rows, and is not loaded.
    pub weights: Vec<Weight>,
    /// The shape of each attention layer's cache.
    pub caches: Vec<Heads>,
    pub logits: BufferId,
}

impl Plan {
    pub fn new(spec: &ModelSpec) -> Self {
        Self::of_layers(spec, 0..spec.layers.len())
    }

    /// A cut of the forward pass. One that starts late receives the residual stream, and one that ends early
    /// gives it as its logits.
    pub fn of_layers(spec: &ModelSpec, layers: Range<usize>) -> Self {
        let mut builder =
            Builder { plan: Self { weights: spec.weights.clone(), ..Self::default() }, slots: Vec::new() };
        let residual = builder.buffer(Slot::Residual, spec.width);
        builder.plan.ops.push(match layers.start {
            0 => Op::Embed { table: spec.embedding, out: residual },
            _ => Op::Receive { index: 0, out: residual },
        });
        for index in layers.clone() {
            builder.layer(&spec.layers[index], residual, index + 1 == spec.layers.len());
        }
        builder.plan.logits = if layers.end == spec.layers.len() {
            let normed = builder.norm(residual, spec.output_norm);
            builder.matmul(normed, spec.output, Slot::Logits)
        } else {
            residual
        };
        builder.plan.without_unused_weights()
    }

    #[must_use]
    pub fn without_unused_weights(mut self) -> Self {
        let mut rows = vec![0; self.weights.len()];
        self.ops.iter().filter_map(|op| op.weight()).for_each(|id| rows[id] = self.weights[id].rows);
        self.weights.iter_mut().zip(rows).for_each(|(weight, rows)| weight.rows = rows);
        self
    }

    pub fn vocabulary(&self) -> usize {
        self.buffers[self.logits]
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(Weight::bytes).sum()
    }

    /// A key and a value, in f16, for every layer.
    pub fn cache_bytes_per_token(&self) -> u64 {
        self.caches.iter().map(|heads| 4 * (heads.key_value * heads.size) as u64).sum()
    }
}

/// What a buffer holds. Layers share buffers that agree in this and in width.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot {
    Residual,
    Normed,
    Query,
    Key,
    Value,
    Attended,
    Gate,
    Up,
    Update,
    Logits,
}

struct Builder {
    plan: Plan,
    slots: Vec<(Slot, usize)>,
}

impl Builder {
    fn buffer(&mut self, slot: Slot, width: usize) -> BufferId {
        self.slots.iter().position(|&known| known == (slot, width)).unwrap_or_else(|| {
            self.slots.push((slot, width));
            self.plan.buffers.push(width);
            self.slots.len() - 1
        })
    }

    fn norm(&mut self, input: BufferId, norm: Norm) -> BufferId {
        let out = self.buffer(Slot::Normed, self.plan.buffers[input]);
        self.plan.ops.push(Op::Norm { input, norm, out });
        out
    }

    fn matmul(&mut self, input: BufferId, weight: WeightId, slot: Slot) -> BufferId {
        let out = self.buffer(slot, self.plan.weights[weight].rows);
        self.plan.ops.push(Op::MatMul { input, weight, out });
        out
    }

    fn add_projection(&mut self, input: BufferId, weight: WeightId, residual: BufferId) {
        let update = self.matmul(input, weight, Slot::Update);
        self.plan.ops.push(Op::Add { input: update, sum: residual });
    }

    fn layer(&mut self, Layer { attention, feed_forward }: &Layer, residual: BufferId, is_last: bool) {
        let normed = self.norm(residual, attention.norm);
        let query = self.matmul(normed, attention.query, Slot::Query);
        let key = self.matmul(normed, attention.key, Slot::Key);
        let value = self.matmul(normed, attention.value, Slot::Value);
        for buffer in [query, key] {
            self.plan.ops.push(Op::Rope { buffer, head_size: attention.heads.size, rope: attention.rope });
        }
        let cache = self.plan.caches.len();
        self.plan.caches.push(attention.heads);
        self.plan.ops.push(Op::CacheWrite { cache, key, value });
        if is_last {
            // From here on nothing reaches the cache, so the other rows' work would be wasted.
            self.plan.ops.push(Op::KeepOutputRows { buffers: [residual, query] });
        }
        let attended = self.buffer(Slot::Attended, self.plan.buffers[query]);
        self.plan.ops.push(Op::Attention { cache, query, out: attended });
        self.add_projection(attended, attention.output, residual);

        let normed = self.norm(residual, feed_forward.norm);
        let gate = self.matmul(normed, feed_forward.gate, Slot::Gate);
        let up = self.matmul(normed, feed_forward.up, Slot::Up);
        self.plan.ops.push(Op::GatedActivation { gate, up });
        self.add_projection(gate, feed_forward.down, residual);
    }
}
