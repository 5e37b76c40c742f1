//! The engine's plan, cut into segments that tools run one at a time and look inside.

mod runner;
mod stage;
pub mod walk;

use std::ops::Range;

use minnow_engine::{
    Token,
    backend::Batch,
    pages::{PAGE_TOKENS, PageId},
    plan::{BufferId, Op, Plan},
    spec::{Block, ModelSpec},
};
pub use runner::Runner;
pub use stage::{Fold, Stage, products};

/// The input, a block of a layer, or the head.
#[derive(Clone, Debug)]
pub struct Segment {
    pub ops: Range<usize>,
    /// The buffers that it needs from earlier segments, or passes on.
    pub inputs: Vec<BufferId>,
    pub outputs: Vec<BufferId>,
    pub layer: Option<usize>,
    pub block: Option<Block>,
}

pub struct Pass {
    /// Every row of a batch goes through all of it.
    pub plan: Plan,
    pub segments: Vec<Segment>,
}

/// A plan's first buffer.
pub const RESIDUAL: BufferId = 0;

impl Pass {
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
            let buffers = (0..plan.buffers.len()).filter(|&buffer| plan.needs(buffer, &plan.ops[cut..]));
            buffers.collect::<Vec<_>>()
        };
        let blocks = (0..)
            .zip(&spec.layers)
            .flat_map(|(number, layer)| layer.blocks.iter().map(move |&block| (number, block)));
        let segments = cuts.windows(2).zip([None].into_iter().chain(blocks.map(Some)).chain([None])).map(
            |(cut, place)| {
                let (layer, block) = place.unzip();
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

/// Gives the keys and values that later layers share buffers of their own, which each of those layers stores
/// again. All that passes between segments is then in buffers.
fn carry_shared_caches(plan: &mut Plan) {
    for cache in 0..plan.caches.len() {
        let find = |is_it: &dyn Fn(&Op) -> bool| {
            Vec::from_iter((0..plan.ops.len()).filter(|&at| is_it(&plan.ops[at])))
        };
        let readers = find(&|op| matches!(op, Op::Attention { cache: read, .. } if *read == cache));
        let write = find(&|op| matches!(op, Op::CacheWrite { cache: written, .. } if *written == cache))[0];
        let (Op::CacheWrite { key, value, .. }, [_, _, ..]) = (plan.ops[write], &readers[..]) else {
            continue;
        };
        let [key, value] = [key, value].map(|old| {
            plan.buffers.push(plan.buffers[old]);
            let new = plan.buffers.len() - 1;
            for op in plan.ops[..write].iter_mut().rev().filter(|op| op.writes() == Some(old)) {
                match op {
                    Op::Norm { input, out, .. } => (*input, *out) = (new, new),
                    Op::Rope { buffer, .. } | Op::Adapt { sum: buffer, .. } => *buffer = new,
                    Op::MatMul { out, .. } => {
                        *out = new;
                        break;
                    }
                    _ => {}
                }
            }
            new
        });
        plan.ops[write] = Op::CacheWrite { cache, key, value };
        readers[1..].iter().rev().for_each(|&reader| plan.ops.insert(reader, plan.ops[write]));
    }
}

/// Whole sequences in one batch, each with pages and a state of its own.
pub fn batch_of<'a>(sequences: impl IntoIterator<Item = &'a [Token]>) -> Batch {
    let (mut batch, mut first_page) = (Batch::default(), 0);
    for (state, tokens) in (0..).zip(sequences) {
        let pages: Vec<_> = (first_page..).take(tokens.len().div_ceil(PAGE_TOKENS)).collect();
        batch.push(tokens, 0, &pages, tokens.len()).state_after = state;
        first_page += pages.len() as PageId;
    }
    batch
}

/// Groups neighbours until they have `rows` between them, since short sequences alone would waste the kernels.
pub fn packed<T>(items: &[T], rows: usize, length: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let (mut groups, mut first, mut filled) = (Vec::new(), 0, 0);
    for (at, item) in items.iter().enumerate() {
        if at > first && filled + length(item) > rows {
            groups.push(&items[first..at]);
            (first, filled) = (at, 0);
        }
        filled += length(item);
    }
    groups.extend(Some(&items[first..]).filter(|rest| !rest.is_empty()));
    groups
}

/// The rows in a batch that keep the kernels busy and the buffers in the cache.
pub const BATCH_ROWS: usize = 512;

pub fn batches_of(sequences: &[Vec<Token>]) -> Vec<Batch> {
    let groups = packed(sequences, BATCH_ROWS, Vec::len);
    groups.into_iter().map(|group| batch_of(group.iter().map(Vec::as_slice))).collect()
}

pub fn tokens_in(batches: &[Batch]) -> usize {
    batches.iter().map(|batch| batch.rows.len()).sum()
}

/// Enough to rank a model's parts by.
pub const SURVEY_TOKENS: usize = 8192;

/// An even spread of the batches, with about `most` tokens.
pub fn thinned(batches: &[Batch], most: usize) -> Vec<Batch> {
    batches.iter().step_by(tokens_in(batches).div_ceil(most).max(1)).cloned().collect()
}
