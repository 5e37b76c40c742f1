//! The buffers of a plan: weights, activations, the cache and recurrent states.

use std::ops::Range;

use minnow_engine::{
    Result,
    backend::Capacity,
    cache::CacheType,
    ensure,
    format::PART,
    pages::{CacheSize, PAGE_TOKENS, Slot},
    plan::{BufferId, Op, Plan},
    spec::CacheShape,
    weights::{Weight, WeightId, ensure_finite},
};
use wgpu::{Buffer, BufferUsages};

use crate::{Device, layout::Layout};

/// A matrix is split at multiples of the matmul's tile.
pub const TILE_ROWS: usize = 64;

/// The floats in a buffer's row. The padding stays zero, so that products can read whole parts.
pub fn stride(width: usize) -> usize {
    width.next_multiple_of(PART)
}

/// Makes buffers, and frees them when it is dropped, which a browser would leave to a garbage collection.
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
        let (size, usage) = (bytes.max(64), usage | BufferUsages::COPY_DST);
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        let buffer = self.device.handles.device.create_buffer(&descriptor);
        self.buffers.push(buffer.clone());
        buffer
    }

    /// A buffer of `count` items of `bytes` each.
    pub fn storage(&mut self, label: &str, count: usize, bytes: usize) -> Result<Buffer> {
        let (bytes, limit) = (count as u64 * bytes as u64, self.device.handles.binding_bytes);
        ensure!(
            bytes <= limit,
            OutOfMemory,
            "the GPU binds at most {limit} bytes, and {label} need {bytes}; use a smaller contextLength or maxConcurrent"
        );
        Ok(self.buffer(label, bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC))
    }

    /// Cuts `count` items into runs that each fit a binding, at multiples of `grain`.
    fn split(
        &self,
        count: usize,
        item_bytes: u64,
        grain: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let fitting = ((self.device.binding_bytes / item_bytes.max(1)) as usize / grain).max(1) * grain;
        (0..count).step_by(fitting).map(move |first| first..count.min(first + fitting))
    }
}

pub struct MatrixSlice {
    pub rows: Range<usize>,
    pub buffer: Buffer,
}

pub struct CacheSlice {
    pub heads: Range<usize>,
    pub keys: Buffer,
    pub values: Buffer,
    /// Of a page of the keys, and of the values.
    page_bytes: [usize; 2],
}

/// Some bytes of a buffer.
pub struct Region<'a> {
    pub buffer: &'a Buffer,
    pub start: u64,
    pub bytes: usize,
}

pub struct Memory {
    /// A vector has none.
    pub weights: Vec<Vec<MatrixSlice>>,
    /// All of them as f32, so that a shader needs one binding for any number.
    pub vectors: Buffer,
    vector_starts: Vec<usize>,
    pub states: Vec<Buffer>,
    pub buffers: Vec<Buffer>,
    pub caches: Vec<Vec<CacheSlice>>,
}

impl Memory {
    pub fn new(allocator: &mut Allocator, plan: &Plan, capacity: Capacity) -> Result<Self> {
        let weights = plan.weights.iter().map(|weight| allocate_weight(allocator, weight));
        let weights = weights.collect::<Result<_>>()?;
        let caches =
            plan.caches.iter().map(|shape| allocate_cache(allocator, shape, plan.cache_type, capacity.cache));
        let caches = caches.collect::<Result<_>>()?;
        let states = plan
            .states
            .iter()
            .map(|floats| allocator.storage("the recurrent states", capacity.cache.states, 4 * floats));
        let states = states.collect::<Result<_>>()?;
        let mut vector_starts = vec![0usize];
        for (id, weight) in plan.weights.iter().enumerate() {
            let floats = if weight.is_matrix { 0 } else { weight.rows * stride(weight.columns) };
            vector_starts.push(vector_starts[id].saturating_add(floats));
        }
        let vectors = allocator.storage("the gains and biases", vector_starts[plan.weights.len()], 4)?;
        // The logits are far wider than the rest, and have only the rows that were kept.
        let with_all_rows = || plan.ops.iter().take_while(|op| !matches!(op, Op::KeepOutputRows));
        let buffer = |(id, &width): (BufferId, &usize)| {
            let has_all_rows = with_all_rows().any(|op| op.writes() == Some(id));
            let rows = if has_all_rows { capacity.rows } else { capacity.outputs };
            allocator.storage("the activations", rows, 4 * stride(width))
        };
        Ok(Self {
            weights,
            vectors,
            vector_starts,
            states,
            caches,
            buffers: plan.buffers.iter().enumerate().map(buffer).collect::<Result<_>>()?,
        })
    }

    /// In floats. With no vector, it is `ABSENT` in the shaders.
    pub fn vector_start(&self, id: impl Into<Option<WeightId>>) -> usize {
        id.into().map_or(u32::MAX as usize, |id| self.vector_starts[id])
    }

    /// Sends rows of a matrix, using `scratch` to repack them.
    pub fn upload(
        &self,
        device: &Device,
        (id, weight): (WeightId, &Weight),
        first_row: usize,
        bytes: &[u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let (layout, end) = (Layout::of(weight), first_row + bytes.len() / weight.row_bytes());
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

    /// Where a slot is. Its bytes have the same order however the cache is sliced.
    pub fn regions(&self, plan: &Plan, slot: Slot) -> Vec<Region<'_>> {
        let (Slot::Page(id) | Slot::WindowPage(id) | Slot::State(id)) = slot;
        let region = |buffer, bytes: usize| Region { buffer, start: u64::from(id) * bytes as u64, bytes };
        if let Slot::State(_) = slot {
            return self
                .states
                .iter()
                .zip(&plan.states)
                .map(|(buffer, floats)| region(buffer, 4 * floats))
                .collect();
        }
        let mut regions = Vec::new();
        for (slices, shape) in self.caches.iter().zip(&plan.caches) {
            if shape.reach.window().is_some() == matches!(slot, Slot::WindowPage(_)) {
                regions.extend(slices.iter().map(|slice| region(&slice.keys, slice.page_bytes[0])));
                regions.extend(slices.iter().map(|slice| region(&slice.values, slice.page_bytes[1])));
            }
        }
        regions
    }

    pub fn cache_bytes(&self) -> u64 {
        let halves = self.caches.iter().flatten().flat_map(|slice| [&slice.keys, &slice.values]);
        halves.chain(&self.states).map(Buffer::size).sum()
    }
}

fn allocate_weight(allocator: &mut Allocator, weight: &Weight) -> Result<Vec<MatrixSlice>> {
    let row_bytes = Layout::of(weight).row_bytes;
    let runs = allocator.split(if weight.is_matrix { weight.rows } else { 0 }, row_bytes as u64, TILE_ROWS);
    runs.map(|rows| {
        Ok(MatrixSlice { buffer: allocator.storage("the weights", rows.len(), row_bytes)?, rows })
    })
    .collect()
}

fn allocate_cache(
    allocator: &mut Allocator,
    CacheShape { heads, reach }: &CacheShape,
    kind: CacheType,
    size: CacheSize,
) -> Result<Vec<CacheSlice>> {
    let pages = if reach.window().is_some() { size.window_pages } else { size.pages };
    let head_bytes = match kind {
        CacheType::F16 => [kind.head_bytes(heads.size.next_multiple_of(8)); 2],
        // The keys have the values' scales too.
        _ => [4, 0].map(|scales| heads.size.div_ceil(PART) * (PART * kind.bits() / 8 + scales)),
    };
    let runs = allocator.split(heads.key_value, pages as u64 * (PAGE_TOKENS * head_bytes[0]) as u64, 1);
    runs.map(|heads| {
        let page_bytes = head_bytes.map(|bytes| heads.len() * PAGE_TOKENS * bytes);
        let [keys, values] = page_bytes.map(|bytes| allocator.storage("a head's keys", pages, bytes));
        Ok(CacheSlice { keys: keys?, values: values?, page_bytes, heads })
    })
    .collect()
}
