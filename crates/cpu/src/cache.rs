//! The bytes of the paged cache, as f16 or quantised.
//!
//! A head's page of keys is one float panel, with a column for each position. Its page of values is a
//! panel for every 16 dimensions, with a step for each position. For codes, see [`Widen`](crate::kernels::widen::Widen).

use std::slice;

use minnow_engine::{
    Result,
    cache::CacheType,
    format::PART,
    pages::{CacheSize, PAGE_TOKENS},
    spec::{CacheShape, Heads},
};

use crate::{
    Isa,
    kernels::{PANEL, attend::SPAN_PAGES, rowwise::ToHalves},
    memory::Allocation,
};

/// Pages are allocated this many at a time. A slab keeps each head's pages together, so that attention
/// reads long runs of memory.
const SLAB_PAGES: usize = SPAN_PAGES;

#[derive(Default)]
struct Slabs {
    bytes_each: u64,
    slabs: Vec<Allocation>,
}

pub struct Cache {
    pub kind: CacheType,
    /// Each layer's shape, and where it starts in a slab.
    layers: Vec<(CacheShape, usize)>,
    /// Of the layers with no window, and of those with one.
    pools: [Slabs; 2],
}

fn pool(shape: &CacheShape) -> usize {
    shape.reach.window().is_some().into()
}

/// The size of one head's page of keys, or of values.
fn page_bytes(kind: CacheType, heads: &Heads) -> usize {
    PAGE_TOKENS * kind.head_bytes(heads.size.next_multiple_of(PANEL))
}

impl Cache {
    pub fn new(shapes: &[CacheShape], kind: CacheType) -> Self {
        let mut pools = <[Slabs; 2]>::default();
        let place = |shape: &CacheShape| {
            let bytes = &mut pools[pool(shape)].bytes_each;
            // If this wraps, a slab is too large to allocate, and the offset is never used.
            let offset = *bytes as usize;
            *bytes += (2 * SLAB_PAGES * shape.heads.key_value) as u64 * page_bytes(kind, &shape.heads) as u64;
            (*shape, offset)
        };
        Self { kind, layers: shapes.iter().map(place).collect(), pools }
    }

    pub fn reserve(&mut self, size: CacheSize) -> Result<()> {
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

    pub fn shape(&self, layer: usize) -> CacheShape {
        self.layers[layer].0
    }

    /// The keys and the values of one head in one page.
    pub fn page(&self, layer: usize, head: usize, page: usize) -> [*mut u8; 2] {
        let (shape @ CacheShape { heads, .. }, offset) = &self.layers[layer];
        assert!(head < heads.key_value, "the head must exist");
        let start = self.pools[pool(shape)].slabs[page / SLAB_PAGES].start().wrapping_add(*offset);
        [0, 1].map(|half| {
            start.wrapping_add(
                ((2 * head + half) * SLAB_PAGES + page % SLAB_PAGES) * page_bytes(self.kind, heads),
            )
        })
    }

    /// The bytes of a page, in every layer that has a window, or in every one that has none.
    pub fn regions(&mut self, has_window: bool, page: usize) -> Result<Vec<&mut [u8]>> {
        let (pages, window_pages) = if has_window { (0, page + 1) } else { (page + 1, 0) };
        self.reserve(CacheSize { pages, window_pages, states: 0 })?;
        let mut regions = Vec::new();
        for (layer, (shape, _)) in
            self.layers.iter().enumerate().filter(|(_, it)| pool(&it.0) == has_window.into())
        {
            let starts = (0..shape.heads.key_value).flat_map(|head| self.page(layer, head, page));
            // SAFETY: these are apart from each other, and `self` is borrowed exclusively while they live.
            regions.extend(starts.map(|start| unsafe {
                slice::from_raw_parts_mut(start, page_bytes(self.kind, &shape.heads))
            }));
        }
        Ok(regions)
    }

    /// # Safety
    /// `page` is a head's, and nothing else uses it meanwhile.
    unsafe fn write_codes(&self, page: *mut u8, slot: usize, head: &[f32], is_key: bool) {
        let bytes = PAGE_TOKENS * self.kind.head_bytes(PART);
        // The steps from a dimension to the next, and to the slot.
        let (step, first) = if is_key { (PANEL, slot) } else { (1, slot * PANEL) };
        for (index, values) in head.chunks(PART).enumerate() {
            // SAFETY: the caller's promise, and a page has a block for each 32 dimensions.
            let block = unsafe { slice::from_raw_parts_mut(page.add(index * bytes), bytes) };
            let ((scale, codes), (scales, lines)) =
                (self.kind.quantise(values), block.split_at_mut(2 * PANEL));
            scales[2 * slot..][..2].copy_from_slice(&scale.to_le_bytes());
            for dimension in 0..PANEL {
                let (at, low, high) =
                    (first + dimension * step, codes[dimension] as u8, codes[PANEL + dimension] as u8);
                match self.kind {
                    CacheType::Q4_0 => lines[at] = low & 0xf | high << 4,
                    _ => (lines[at], lines[PANEL * PANEL + at]) = (low, high),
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
        const AT_ONCE: usize = 4 * PANEL;
        let size = self.shape(layer).heads.size;
        let pages = self.page(layer, head, page);
        if self.kind != CacheType::F16 {
            for (half, row) in rows.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { self.write_codes(pages[half], slot, &row[head * size..][..size], half == 0) };
            }
            return;
        }
        let [keys, values] = pages.map(<*mut u8>::cast::<u16>);
        let [key, value] = rows.map(|row| row[head * size..][..size].chunks(AT_ONCE));
        let (mut key_halves, mut value_halves) = ([0; AT_ONCE], [0; AT_ONCE]);
        for (index, (key, value)) in key.zip(value).enumerate() {
            // SAFETY: every dimension is below the head's padded size, and the slot is inside the page.
            unsafe {
                isa.run(ToHalves { values: key, out: &mut key_halves });
                isa.run(ToHalves { values: value, out: &mut value_halves });
                let first = index * AT_ONCE * PAGE_TOKENS;
                for (dimension, &half) in key_halves[..key.len()].iter().enumerate() {
                    *keys.add(first + dimension * PAGE_TOKENS + slot % PAGE_TOKENS) = half as u16;
                }
                for (panel, halves) in
                    value_halves.as_chunks::<PANEL>().0[..value.len().div_ceil(PANEL)].iter().enumerate()
                {
                    let at = values.add(first + (panel * PAGE_TOKENS + slot % PAGE_TOKENS) * PANEL);
                    at.cast::<[u16; PANEL]>().write(halves.map(|half| half as u16));
                }
            }
        }
    }
}
