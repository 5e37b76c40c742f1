//! The engine's plan, cut into segments (the embedding, each attention or FFN block, and the LM head), so that a
//! tool can run one at a time and read the activations between operations.

pub mod batches;
mod runner;

use std::ops::Range;

use minnow_engine::{
    plan::{BufferId, Op, Plan},
    spec::{ModelSpec, ResidualBlock},
};
pub use runner::Runner;

/// The embedding, one residual block of a layer, or the LM head.
#[derive(Clone, Debug)]
pub struct Segment {
    pub ops: Range<usize>,
    /// The live buffers: those that it needs from earlier segments, and those that later segments need.
    pub inputs: Vec<BufferId>,
    pub outputs: Vec<BufferId>,
    pub layer: Option<usize>,
    pub block: Option<ResidualBlock>,
}

pub struct SegmentedPlan {
    /// It keeps every row of a batch to the end, where inference drops those that need no logits.
    pub plan: Plan,
    pub segments: Vec<Segment>,
}

/// The residual stream, which is a plan's first buffer.
pub const RESIDUAL: BufferId = 0;

impl SegmentedPlan {
    pub fn new(spec: &ModelSpec) -> Self {
        let mut plan = Plan::new(spec);
        plan.ops.retain(|op| *op != Op::KeepOutputRows);
        carry_shared_caches(&mut plan);
        let writes_residual = |at: usize| plan.ops.get(at).is_some_and(|op| op.writes() == Some(RESIDUAL));
        let input_end = Plan::of_layers(spec, 0..0).ops.len();
        let block_ends =
            (input_end + 1..=plan.ops.len()).filter(|&at| writes_residual(at - 1) && !writes_residual(at));
        let cuts: Vec<_> = [0, input_end].into_iter().chain(block_ends).chain([plan.ops.len()]).collect();
        let live = |cut: usize| {
            let buffers = (0..plan.buffers.len()).filter(|&buffer| plan.is_live(buffer, &plan.ops[cut..]));
            buffers.collect::<Vec<_>>()
        };
        let blocks = (0..)
            .zip(&spec.layers)
            .flat_map(|(number, layer)| layer.blocks.iter().map(move |&block| (number, block)));
        let segments = cuts.windows(2).zip([None].into_iter().chain(blocks.map(Some)).chain([None])).map(
            |(cut, owner)| {
                let (layer, block) = owner.unzip();
                Segment { ops: cut[0]..cut[1], inputs: live(cut[0]), outputs: live(cut[1]), layer, block }
            },
        );
        let segments = segments.collect();
        Self { plan, segments }
    }

    pub fn head(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }
}

/// For layers that share a KV cache: gives the shared keys and values buffers of their own, which each of those
/// layers writes to the KV cache again. Everything that passes between segments is then in buffers.
fn carry_shared_caches(plan: &mut Plan) {
    for cache in 0..plan.kv_caches.len() {
        let find = |matches: &dyn Fn(&Op) -> bool| {
            Vec::from_iter((0..plan.ops.len()).filter(|&at| matches(&plan.ops[at])))
        };
        let readers = find(&|op| matches!(op, Op::Attention { cache: read, .. } if *read == cache));
        let write = find(&|op| matches!(op, Op::KvCacheWrite { cache: written, .. } if *written == cache))[0];
        let (Op::KvCacheWrite { key, value, .. }, [_, _, ..]) = (plan.ops[write], &readers[..]) else {
            continue;
        };
        let [key, value] = [key, value].map(|old| {
            plan.buffers.push(plan.buffers[old]);
            let new = plan.buffers.len() - 1;
            for op in plan.ops[..write].iter_mut().rev().filter(|op| op.writes() == Some(old)) {
                match op {
                    Op::Norm { input, out, .. } => (*input, *out) = (new, new),
                    Op::Rope { buffer, .. } | Op::Lora { sum: buffer, .. } => *buffer = new,
                    Op::MatMul { out, .. } => {
                        *out = new;
                        break;
                    }
                    _ => {}
                }
            }
            new
        });
        plan.ops[write] = Op::KvCacheWrite { cache, key, value };
        readers[1..].iter().rev().for_each(|&reader| plan.ops.insert(reader, plan.ops[write]));
    }
}
