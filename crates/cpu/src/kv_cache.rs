//! The memory of the paged KV cache, in f16, Q8_0 or Q4_0. The engine owns the block tables.
//!
//! A slab holds `SLAB_PAGES` pages of every layer: `[layer][kv_head][keys, values][page]`. In f16, one head's
//! page is laid out as the panels that [`float_matmul`](crate::kernels::float_matmul) reads:
//!
//! ```text
//! keys:   [head_size][PAGE_TOKENS]
//! values: [head_size / PANEL][PAGE_TOKENS][PANEL]
//! ```
//!
//! For the quantised layouts, see [`DequantizeKv`](crate::kernels::dequantize_kv::DequantizeKv).

use std::slice;

use minnow_engine::{
    Result,
    format::SUB_BLOCK,
    kv_cache::{KvCacheSize, PAGE_TOKENS},
    kv_type::KvCacheType,
    spec::{Heads, KvCacheShape},
};

use crate::{
    Isa,
    kernels::{PANEL, flash_attention::KV_CHUNK_PAGES, rowwise::ToF16},
    memory::Allocation,
};

/// Pages are allocated this many at a time. A slab keeps each head's pages together, so that attention
/// reads long runs of memory.
const SLAB_PAGES: usize = KV_CHUNK_PAGES;

#[derive(Default)]
struct Slabs {
    bytes_each: u64,
    slabs: Vec<Allocation>,
}

pub struct KvCache {
    pub kind: KvCacheType,
    /// Each layer's shape, and where it starts in a slab.
    layers: Vec<(KvCacheShape, usize)>,
    /// One pool for the full-attention layers, and one for the sliding window layers.
    pools: [Slabs; 2],
}

fn pool_index(shape: &KvCacheShape) -> usize {
    shape.mask.window().is_some().into()
}

/// The size of one head's page of keys, or of values.
fn page_bytes(kind: KvCacheType, heads: &Heads) -> usize {
    PAGE_TOKENS * kind.head_bytes(heads.size.next_multiple_of(PANEL))
}

impl KvCache {
    pub fn new(shapes: &[KvCacheShape], kind: KvCacheType) -> Self {
        let mut pools = <[Slabs; 2]>::default();
        let place = |shape: &KvCacheShape| {
            let bytes = &mut pools[pool_index(shape)].bytes_each;
            // If this wraps, a slab is too large to allocate, and the offset is never used.
            let offset = *bytes as usize;
            *bytes += (2 * SLAB_PAGES * shape.heads.key_value) as u64 * page_bytes(kind, &shape.heads) as u64;
            (*shape, offset)
        };
        Self { kind, layers: shapes.iter().map(place).collect(), pools }
    }

    pub fn reserve(&mut self, size: KvCacheSize) -> Result<()> {
        for (Slabs { bytes_each, slabs }, pages) in self.pools.iter_mut().zip([size.pages, size.window_pages])
        {
            while *bytes_each > 0 && slabs.len() * SLAB_PAGES < pages {
                slabs.push(Allocation::zeroed(*bytes_each)?);
            }
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.pools.iter().map(|pool| pool.slabs.len() as u64 * pool.bytes_each).sum()
    }

    pub fn shape(&self, layer: usize) -> KvCacheShape {
        self.layers[layer].0
    }

    /// The keys and the values of one head in one page.
    pub fn page(&self, layer: usize, head: usize, page: usize) -> [*mut u8; 2] {
        let (shape @ KvCacheShape { heads, .. }, offset) = &self.layers[layer];
        assert!(head < heads.key_value, "the head must exist");
        let start = self.pools[pool_index(shape)].slabs[page / SLAB_PAGES].start().wrapping_add(*offset);
        [0, 1].map(|which| {
            start.wrapping_add(
                ((2 * head + which) * SLAB_PAGES + page % SLAB_PAGES) * page_bytes(self.kind, heads),
            )
        })
    }

    /// The memory of a page: in every sliding window layer, or in every full-attention layer.
    pub fn regions(&mut self, has_window: bool, page: usize) -> Result<Vec<&mut [u8]>> {
        let (pages, window_pages) = if has_window { (0, page + 1) } else { (page + 1, 0) };
        self.reserve(KvCacheSize { pages, window_pages, states: 0 })?;
        let mut regions = Vec::new();
        for (layer, (shape, _)) in
            self.layers.iter().enumerate().filter(|(_, it)| pool_index(&it.0) == has_window.into())
        {
            let starts = (0..shape.heads.key_value).flat_map(|head| self.page(layer, head, page));
            // SAFETY: these do not overlap, and `self` is borrowed exclusively while they live.
            regions.extend(starts.map(|start| unsafe {
                slice::from_raw_parts_mut(start, page_bytes(self.kind, &shape.heads))
            }));
        }
        Ok(regions)
    }

    /// Quantises one position's key or value into a page.
    ///
    /// # Safety
    /// `page` is one head's page, and nothing else uses it meanwhile.
    unsafe fn write_quantised(&self, page: *mut u8, slot: usize, head: &[f32], is_key: bool) {
        let bytes = PAGE_TOKENS * self.kind.head_bytes(SUB_BLOCK);
        // The stride between dimensions, and the offset of the slot.
        let (step, first) = if is_key { (PANEL, slot) } else { (1, slot * PANEL) };
        for (index, values) in head.chunks(SUB_BLOCK).enumerate() {
            // SAFETY: the caller's promise, and a page has a block for each 32 dimensions.
            let block = unsafe { slice::from_raw_parts_mut(page.add(index * bytes), bytes) };
            let (scale, codes) = self.kind.quantise(values);
            let (scales, lines) = block.split_at_mut(2 * PANEL);
            scales[2 * slot..][..2].copy_from_slice(&scale.to_le_bytes());
            for dimension in 0..PANEL {
                let at = first + dimension * step;
                let low = codes[dimension] as u8;
                let high = codes[PANEL + dimension] as u8;
                match self.kind {
                    KvCacheType::Q4_0 => lines[at] = low & 0xf | high << 4,
                    _ => {
                        lines[at] = low;
                        lines[PANEL * PANEL + at] = high;
                    }
                }
            }
        }
    }

    /// Stores one position's key and value for one head.
    ///
    /// # Safety
    /// Nothing else uses that page of that head meanwhile.
    pub unsafe fn write(
        &self,
        isa: Isa,
        layer: usize,
        head: usize,
        (page, slot): (usize, usize),
        rows: [&[f32]; 2],
    ) {
        const DIMENSIONS_AT_ONCE: usize = 4 * PANEL;
        let size = self.shape(layer).heads.size;
        let pages = self.page(layer, head, page);
        if self.kind != KvCacheType::F16 {
            for (which, row) in rows.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { self.write_quantised(pages[which], slot, &row[head * size..][..size], which == 0) };
            }
            return;
        }
        let [keys, values] = pages.map(<*mut u8>::cast::<u16>);
        let [key, value] = rows.map(|row| row[head * size..][..size].chunks(DIMENSIONS_AT_ONCE));
        let mut key_f16 = [0; DIMENSIONS_AT_ONCE];
        let mut value_f16 = [0; DIMENSIONS_AT_ONCE];
        for (index, (key, value)) in key.zip(value).enumerate() {
            // SAFETY: every dimension is below the head's padded size, and the slot is inside the page.
            unsafe {
                isa.run(ToF16 { values: key, out: &mut key_f16 });
                isa.run(ToF16 { values: value, out: &mut value_f16 });
                let first = index * DIMENSIONS_AT_ONCE * PAGE_TOKENS;
                for (dimension, &half) in key_f16[..key.len()].iter().enumerate() {
                    *keys.add(first + dimension * PAGE_TOKENS + slot % PAGE_TOKENS) = half as u16;
                }
                for (panel, halves) in
                    value_f16.as_chunks::<PANEL>().0[..value.len().div_ceil(PANEL)].iter().enumerate()
                {
                    let at = values.add(first + (panel * PAGE_TOKENS + slot % PAGE_TOKENS) * PANEL);
                    at.cast::<[u16; PANEL]>().write(halves.map(|half| half as u16));
                }
            }
        }
    }
}
