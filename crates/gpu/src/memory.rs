//! The GPU buffers of a plan: weights, activations, the KV cache and recurrent states.
//!
//! WebGPU limits the size of a binding, so a large matrix is split into slices of rows, and a large KV cache
//! into slices of heads.

use std::ops::Range;

use minnow_engine::{
    Result,
    backend::Capacity,
    ensure,
    format::SUB_BLOCK,
    kv_cache::{CacheSlot, KvCacheSize, PAGE_TOKENS},
    kv_type::KvCacheType,
    plan::{BufferId, Op, Plan},
    spec::KvCacheShape,
    weights::{Weight, WeightId, ensure_finite},
};
use wgpu::{Buffer, BufferUsages};

use crate::{Device, layout::Layout};

/// The matrix rows in a tile of the matmul. A matrix is split at multiples of this.
pub const TILE_ROWS: usize = 64;

/// The row stride of an activation buffer, in floats. The padding stays zero, so that a matmul can read whole
/// sub-blocks.
pub fn stride(width: usize) -> usize {
    width.next_multiple_of(SUB_BLOCK)
}

/// Creates buffers, and destroys them when it is dropped. A browser would otherwise keep them until a garbage
/// collection.
pub struct Allocator {
    pub device: Device,
    buffers: Vec<Buffer>,
}

impl Drop for Allocator {
    fn drop(&mut self) {
        self.buffers.iter().for_each(Buffer::destroy);
    }
}

impl Allocator {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), buffers: Vec::new() }
    }

    pub fn buffer(&mut self, label: &str, bytes: u64, usage: BufferUsages) -> Buffer {
        let size = bytes.max(64);
        let usage = usage | BufferUsages::COPY_DST;
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        let buffer = self.device.handles.device.create_buffer(&descriptor);
        self.buffers.push(buffer.clone());
        buffer
    }

    /// A storage buffer of `count` items of `bytes` each. `label` names its contents in the error, as a
    /// plural.
    pub fn storage(&mut self, label: &str, count: usize, bytes: usize) -> Result<Buffer> {
        let bytes = count as u64 * bytes as u64;
        let limit = self.device.handles.binding_bytes;
        ensure!(
            bytes <= limit,
            OutOfMemory,
            "the GPU binds at most {limit} bytes, and {label} need {bytes}; use a smaller contextLength or maxConcurrent"
        );
        Ok(self.buffer(label, bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC))
    }

    /// Splits `count` items into ranges that each fit a binding, and that start at multiples of `multiple`.
    fn split(
        &self,
        count: usize,
        item_bytes: u64,
        multiple: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let fitting = ((self.device.binding_bytes / item_bytes.max(1)) as usize / multiple).max(1) * multiple;
        (0..count).step_by(fitting).map(move |first| first..count.min(first + fitting))
    }
}

pub struct MatrixSlice {
    pub rows: Range<usize>,
    pub buffer: Buffer,
}

/// Some KV heads of one layer's KV cache. `shaders/attention/kv_cache_*.wgsl` give the layouts.
pub struct KvCacheSlice {
    pub heads: Range<usize>,
    pub keys: Buffer,
    pub values: Buffer,
    /// The size of a page in `keys`, and in `values`.
    page_bytes: [usize; 2],
}

/// A byte range of a buffer.
pub struct Region<'a> {
    pub buffer: &'a Buffer,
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
}

impl Memory {
    pub fn new(allocator: &mut Allocator, plan: &Plan, capacity: Capacity) -> Result<Self> {
        let weights = plan.weights.iter().map(|weight| allocate_weight(allocator, weight));
        let weights = weights.collect::<Result<_>>()?;
        let kv_caches = plan
            .kv_caches
            .iter()
            .map(|shape| allocate_kv_cache(allocator, shape, plan.cache_type, capacity.cache));
        let kv_caches = kv_caches.collect::<Result<_>>()?;
        let states = plan
            .states
            .iter()
            .map(|floats| allocator.storage("the recurrent states", capacity.cache.states, 4 * floats));
        let states = states.collect::<Result<_>>()?;
        let mut vector_offsets = vec![0usize];
        for (id, weight) in plan.weights.iter().enumerate() {
            let floats = if weight.is_matrix { 0 } else { weight.rows * stride(weight.columns) };
            vector_offsets.push(vector_offsets[id].saturating_add(floats));
        }
        let vectors =
            allocator.storage("the norm weights and biases", vector_offsets[plan.weights.len()], 4)?;
        // A buffer that is written only after rows are dropped needs only the output rows. That matters for
        // the logits, which are far wider than the rest.
        let with_all_rows = || plan.ops.iter().take_while(|op| !matches!(op, Op::KeepOutputRows));
        let buffer = |(id, &width): (BufferId, &usize)| {
            let has_all_rows = with_all_rows().any(|op| op.writes() == Some(id));
            let rows = if has_all_rows { capacity.rows } else { capacity.outputs };
            allocator.storage("the activations", rows, 4 * stride(width))
        };
        Ok(Self {
            weights,
            vectors,
            vector_offsets,
            states,
            kv_caches,
            buffers: plan.buffers.iter().enumerate().map(buffer).collect::<Result<_>>()?,
        })
    }

    /// A vector's offset in `vectors`, in floats. No vector gives the shaders' `NONE`.
    pub fn vector_offset(&self, id: impl Into<Option<WeightId>>) -> usize {
        id.into().map_or(u32::MAX as usize, |id| self.vector_offsets[id])
    }

    /// Uploads rows of a matrix, using `scratch` to repack them.
    pub fn upload(
        &self,
        device: &Device,
        (id, weight): (WeightId, &Weight),
        first_row: usize,
        bytes: &[u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let layout = Layout::of(weight);
        let end = first_row + bytes.len() / weight.row_bytes();
        scratch.clear();
        let finite = bytes.chunks_exact(weight.row_bytes()).all(|row| layout.pack(row, scratch));
        ensure_finite(finite)?;
        for MatrixSlice { rows, buffer } in &self.weights[id] {
            let shared = rows.start.max(first_row)..rows.end.min(end);
            if !shared.is_empty() {
                let bytes = &scratch[(shared.start - first_row) * layout.row_bytes..]
                    [..shared.len() * layout.row_bytes];
                device.handles.queue.write_buffer(
                    buffer,
                    ((shared.start - rows.start) * layout.row_bytes) as u64,
                    bytes,
                );
            }
        }
        Ok(())
    }

    /// The byte ranges of a KV cache page or a recurrent state, in all layers. Their order does not depend on
    /// how the KV cache is sliced.
    pub fn regions(&self, plan: &Plan, slot: CacheSlot) -> Vec<Region<'_>> {
        let (CacheSlot::Page(id) | CacheSlot::WindowPage(id) | CacheSlot::State(id)) = slot;
        let region = |buffer, bytes: usize| Region { buffer, start: u64::from(id) * bytes as u64, bytes };
        if let CacheSlot::State(_) = slot {
            return self
                .states
                .iter()
                .zip(&plan.states)
                .map(|(buffer, floats)| region(buffer, 4 * floats))
                .collect();
        }
        let mut regions = Vec::new();
        for (slices, shape) in self.kv_caches.iter().zip(&plan.kv_caches) {
            if shape.mask.window().is_some() == matches!(slot, CacheSlot::WindowPage(_)) {
                regions.extend(slices.iter().map(|slice| region(&slice.keys, slice.page_bytes[0])));
                regions.extend(slices.iter().map(|slice| region(&slice.values, slice.page_bytes[1])));
            }
        }
        regions
    }

    pub fn cache_bytes(&self) -> u64 {
        let buffers = self.kv_caches.iter().flatten().flat_map(|slice| [&slice.keys, &slice.values]);
        buffers.chain(&self.states).map(Buffer::size).sum()
    }
}

fn allocate_weight(allocator: &mut Allocator, weight: &Weight) -> Result<Vec<MatrixSlice>> {
    let row_bytes = Layout::of(weight).row_bytes;
    let slices = allocator.split(if weight.is_matrix { weight.rows } else { 0 }, row_bytes as u64, TILE_ROWS);
    slices
        .map(|rows| {
            Ok(MatrixSlice { buffer: allocator.storage("the weights", rows.len(), row_bytes)?, rows })
        })
        .collect()
}

fn allocate_kv_cache(
    allocator: &mut Allocator,
    KvCacheShape { heads, mask }: &KvCacheShape,
    kind: KvCacheType,
    size: KvCacheSize,
) -> Result<Vec<KvCacheSlice>> {
    let pages = if mask.window().is_some() { size.window_pages } else { size.pages };
    let head_bytes = match kind {
        KvCacheType::F16 => [kind.head_bytes(heads.size.next_multiple_of(8)); 2],
        // The key buffer also holds the values' scales.
        _ => [4, 0].map(|scales| heads.size.div_ceil(SUB_BLOCK) * (SUB_BLOCK * kind.bits() / 8 + scales)),
    };
    let slices = allocator.split(heads.key_value, pages as u64 * (PAGE_TOKENS * head_bytes[0]) as u64, 1);
    slices
        .map(|heads| {
            let page_bytes = head_bytes.map(|bytes| heads.len() * PAGE_TOKENS * bytes);
            let [keys, values] = page_bytes.map(|bytes| allocator.storage("a KV head's pages", pages, bytes));
            Ok(KvCacheSlice { keys: keys?, values: values?, page_bytes, heads })
        })
        .collect()
}
