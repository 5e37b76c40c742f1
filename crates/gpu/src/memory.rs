//! The GPU buffers of a plan: weights, activations, the KV cache and recurrent states.
//!
//! WebGPU limits the size of a binding, so a large matrix is split into slices of rows, and a large KV cache
//! into slices of heads. The KV cache and the states start small, and grow as batches name more of them.

use std::ops::Range;

use minnow_engine::{
    Result,
    backend::Capacity,
    format::SUB_BLOCK,
    kv_cache::{CacheSlot, KvCacheSize, PAGE_TOKENS},
    kv_type::KvCacheType,
    plan::{BufferId, Op, Plan},
    spec::KvCacheShape,
    weights::{Weight, WeightId},
};

use crate::{
    buffers::{Allocator, Buffer},
    layout::{Layout, PANEL_ROWS},
};

/// What is allocated at load, unless the capacity is less.
const FIRST_CACHE_SIZE: KvCacheSize = KvCacheSize { pages: 16, window_pages: 16, states: 1 };

/// The row stride of an activation buffer, in floats. The padding stays zero, so that a matmul can read whole
/// sub-blocks.
pub fn stride(width: usize) -> usize {
    width.next_multiple_of(SUB_BLOCK)
}

/// The size of a matrix on the GPU.
pub fn matrix_bytes(weight: &Weight) -> u64 {
    weight.rows.div_ceil(PANEL_ROWS) as u64 * Layout::of(weight).panel_bytes as u64
}

/// Splits `count` items into ranges of at most `slice_bytes`, or of one item.
fn split(count: usize, item_bytes: u64, slice_bytes: u64) -> impl Iterator<Item = Range<usize>> {
    let fitting = ((slice_bytes / item_bytes.max(1)) as usize).max(1);
    (0..count).step_by(fitting).map(move |first| first..count.min(first + fitting))
}

/// Some rows of a matrix. They start a panel.
pub struct MatrixSlice {
    pub rows: Range<usize>,
    pub buffer: Buffer,
    /// Where they start in the buffer, which matrices of one fused matmul share.
    pub first_panel: usize,
}

/// Some KV heads of one layer's KV cache. `shaders/attention/kv_cache_*.wgsl` give the layouts.
pub struct KvCacheSlice {
    pub heads: Range<usize>,
    pub keys: Buffer,
    pub values: Buffer,
}

/// A buffer of KV cache pages or of recurrent states.
struct SlotBuffer {
    buffer: Buffer,
    slot_bytes: usize,
    /// Makes the kind of slot that it holds.
    slot: fn(u32) -> CacheSlot,
}

impl SlotBuffer {
    fn slots_in(&self, size: KvCacheSize) -> usize {
        match (self.slot)(0) {
            CacheSlot::Page(_) => size.pages,
            CacheSlot::WindowPage(_) => size.window_pages,
            CacheSlot::State(_) => size.states,
        }
    }
}

/// A byte range of a buffer.
pub struct Region {
    pub buffer: Buffer,
    pub start: u64,
    pub bytes: usize,
}

pub struct Memory {
    /// The slices of each weight. Empty for a one-dimensional weight.
    pub weights: Vec<Vec<MatrixSlice>>,
    /// All one-dimensional weights, concatenated as f32, so that a shader needs one binding for any number of
    /// them.
    pub vectors: Buffer,
    vector_offsets: Vec<usize>,
    /// For each convolution or recurrence: `[states, floats]`.
    pub states: Vec<Buffer>,
    /// The activations, for each of the plan's buffers: `[rows, stride(width)]`.
    pub buffers: Vec<Buffer>,
    pub kv_caches: Vec<Vec<KvCacheSlice>>,
    /// In the order in which a slot is saved: layer by layer, with all of a layer's keys before its values.
    slot_buffers: Vec<SlotBuffer>,
    max_cache_size: KvCacheSize,
}

impl Memory {
    /// The matrices of each of `stacks` share a buffer.
    pub fn new(
        allocator: &mut Allocator,
        plan: &Plan,
        stacks: &[Vec<WeightId>],
        capacity: Capacity,
        slice_bytes: u64,
    ) -> Result<Self> {
        let mut vector_offsets = vec![0usize];
        for (id, weight) in plan.weights.iter().enumerate() {
            let floats = if weight.is_matrix { 0 } else { weight.rows * stride(weight.columns) };
            vector_offsets.push(vector_offsets[id].saturating_add(floats));
        }
        // A buffer that is written only after rows are dropped needs only the output rows. That matters for
        // the logits, which are far wider than the rest.
        let with_all_rows = || plan.ops.iter().take_while(|op| !matches!(op, Op::KeepOutputRows));
        let buffer = |(id, &width): (BufferId, &usize)| {
            let has_all_rows = with_all_rows().any(|op| op.writes() == Some(id));
            let rows = if has_all_rows { capacity.rows } else { capacity.outputs };
            allocator.storage("the activations", rows, 4 * stride(width))
        };
        let mut memory = Self {
            buffers: plan.buffers.iter().enumerate().map(buffer).collect::<Result<_>>()?,
            weights: allocate_matrices(allocator, plan, stacks, slice_bytes)?,
            vectors: allocator.storage(
                "the norm weights and biases",
                vector_offsets[plan.weights.len()],
                4,
            )?,
            vector_offsets,
            states: Vec::new(),
            kv_caches: Vec::new(),
            slot_buffers: Vec::new(),
            max_cache_size: capacity.cache,
        };
        for shape in &plan.kv_caches {
            memory.add_kv_cache(allocator, shape, plan.cache_type, slice_bytes);
        }
        for floats in &plan.states {
            let buffer = allocator.empty("the recurrent states");
            memory.states.push(buffer);
            memory.slot_buffers.push(SlotBuffer { buffer, slot_bytes: 4 * floats, slot: CacheSlot::State });
        }
        for slots in &memory.slot_buffers {
            allocator.ensure_could_hold(slots.buffer, slots.slots_in(capacity.cache), slots.slot_bytes)?;
        }
        memory.reserve_cache(allocator, FIRST_CACHE_SIZE)?;
        Ok(memory)
    }

    fn add_kv_cache(
        &mut self,
        allocator: &mut Allocator,
        KvCacheShape { heads, mask }: &KvCacheShape,
        kind: KvCacheType,
        slice_bytes: u64,
    ) {
        let (slot, pages): (fn(u32) -> CacheSlot, _) = match mask.window() {
            Some(_) => (CacheSlot::WindowPage, self.max_cache_size.window_pages),
            None => (CacheSlot::Page, self.max_cache_size.pages),
        };
        let [key_bytes, value_bytes] = match kind {
            KvCacheType::F16 => [kind.head_bytes(heads.size.next_multiple_of(8)); 2],
            // The key buffer also holds the values' scales.
            _ => [4, 0].map(|scales| heads.size.div_ceil(SUB_BLOCK) * (SUB_BLOCK * kind.bits() / 8 + scales)),
        };
        let slices: Vec<_> =
            split(heads.key_value, pages as u64 * (PAGE_TOKENS * key_bytes) as u64, slice_bytes)
                .map(|heads| {
                    let [keys, values] = [(); 2].map(|()| allocator.empty("a KV head's pages"));
                    KvCacheSlice { heads, keys, values }
                })
                .collect();
        let pages_of = |slice: &KvCacheSlice, buffer, head_bytes: usize| SlotBuffer {
            buffer,
            slot_bytes: slice.heads.len() * PAGE_TOKENS * head_bytes,
            slot,
        };
        self.slot_buffers.extend(slices.iter().map(|slice| pages_of(slice, slice.keys, key_bytes)));
        self.slot_buffers.extend(slices.iter().map(|slice| pages_of(slice, slice.values, value_bytes)));
        self.kv_caches.push(slices);
    }

    /// Makes room for a cache of this size, within the capacity. Returns whether any buffer must grow. It then
    /// grows by half or more, so that copying its contents costs a constant for each page.
    pub fn reserve_cache(&self, allocator: &mut Allocator, size: KvCacheSize) -> Result<bool> {
        let mut has_grown = false;
        for slots in &self.slot_buffers {
            let held = (allocator.bytes(slots.buffer) / slots.slot_bytes.max(1) as u64) as usize;
            let most = slots.slots_in(self.max_cache_size);
            let needed = slots.slots_in(size).min(most);
            if needed > held {
                // Old and new buffers exist together for a moment, so the last step starts from at most half.
                let grown = Some(needed.max(held + held / 2)).filter(|&grown| grown <= most / 2);
                allocator.reserve(slots.buffer, grown.unwrap_or(most), slots.slot_bytes)?;
                has_grown = true;
            }
        }
        Ok(has_grown)
    }

    /// A vector's offset in `vectors`, in floats. No vector gives the shaders' `NONE`.
    pub fn vector_offset(&self, id: impl Into<Option<WeightId>>) -> usize {
        id.into().map_or(u32::MAX as usize, |id| self.vector_offsets[id])
    }

    /// The byte ranges of a KV cache page or a recurrent state, in all layers. Their order does not depend on
    /// how the KV cache is sliced.
    pub fn regions(&self, slot: CacheSlot) -> Vec<Region> {
        let (CacheSlot::Page(id) | CacheSlot::WindowPage(id) | CacheSlot::State(id)) = slot;
        let region = |&SlotBuffer { buffer, slot_bytes, .. }: &SlotBuffer| Region {
            buffer,
            start: u64::from(id) * slot_bytes as u64,
            bytes: slot_bytes,
        };
        self.slot_buffers.iter().filter(|slots| (slots.slot)(id) == slot).map(region).collect()
    }

    pub fn cache_bytes(&self, allocator: &Allocator) -> u64 {
        self.slot_buffers.iter().map(|slots| allocator.bytes(slots.buffer)).sum()
    }
}

fn allocate_matrices(
    allocator: &mut Allocator,
    plan: &Plan,
    stacks: &[Vec<WeightId>],
    slice_bytes: u64,
) -> Result<Vec<Vec<MatrixSlice>>> {
    let mut matrices: Vec<Vec<MatrixSlice>> = plan.weights.iter().map(|_| Vec::new()).collect();
    for stack in stacks {
        let buffer = allocator.empty("the weights");
        let mut panels = 0;
        for &id in stack {
            let weight = &plan.weights[id];
            matrices[id].push(MatrixSlice { rows: 0..weight.rows, buffer, first_panel: panels });
            panels += weight.rows.div_ceil(PANEL_ROWS);
            allocator.reserve(buffer, panels, Layout::of(weight).panel_bytes)?;
        }
    }
    for (slices, weight) in matrices.iter_mut().zip(&plan.weights) {
        if !weight.is_matrix || !slices.is_empty() {
            continue;
        }
        let panel_bytes = Layout::of(weight).panel_bytes;
        for panels in split(weight.rows.div_ceil(PANEL_ROWS), panel_bytes as u64, slice_bytes) {
            slices.push(MatrixSlice {
                rows: panels.start * PANEL_ROWS..weight.rows.min(panels.end * PANEL_ROWS),
                buffer: allocator.storage("the weights", panels.len(), panel_bytes)?,
                first_panel: 0,
            });
        }
    }
    Ok(matrices)
}
