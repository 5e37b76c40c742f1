//! The one forward pass, as a flat list of operations. Only the number of rows varies between steps.

use alloc::vec::Vec;

use crate::{
    rope::Rope,
    spec::{Heads, Layer, ModelSpec, Norm},
    weights::{Weight, WeightId},
};

/// An index into [`Plan::buffers`]: a matrix of f32 with a row for each row of the batch.
pub type BufferId = usize;

/// The reference back end defines what each of these computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Embed {
        table: WeightId,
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

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub ops: Vec<Op>,
    /// The width of each buffer.
    pub buffers: Vec<usize>,
    pub weights: Vec<Weight>,
    /// The shape of each attention layer's cache.
    pub caches: Vec<Heads>,
    pub logits: BufferId,
}

impl Plan {
    pub fn new(spec: &ModelSpec) -> Self {
        let mut builder =
            Builder { plan: Self { weights: spec.weights.clone(), ..Self::default() }, slots: Vec::new() };
        let residual = builder.buffer(Slot::Residual, spec.width);
        builder.plan.ops.push(Op::Embed { table: spec.embedding, out: residual });
        for (index, layer) in spec.layers.iter().enumerate() {
            builder.layer(layer, residual, index + 1 == spec.layers.len());
        }
        let normed = builder.norm(residual, spec.output_norm);
        builder.plan.logits = builder.matmul(normed, spec.output, Slot::Logits);
        builder.plan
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
