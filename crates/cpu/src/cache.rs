//! The bytes of the paged cache, in f16.
//!
//! A head's page of keys is one float panel, with a column for each position. Its page of values is a
//! panel for every 16 dimensions, with a step for each position.

use minnow_engine::{
    Result,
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
    /// Each layer's shape, and where it starts in a slab.
    layers: Vec<(CacheShape, usize)>,
    /// Of the layers with no window, and of those with one.
    kinds: [Slabs; 2],
}

fn kind(shape: &CacheShape) -> usize {
    shape.reach.window().is_some().into()
}

/// The size of one head's page of keys, or of values.
fn page_bytes(heads: &Heads) -> usize {
    PAGE_TOKENS * heads.size.next_multiple_of(PANEL) * 2
}

impl Cache {
    pub fn new(shapes: &[CacheShape]) -> Self {
        let mut kinds = <[Slabs; 2]>::default();
        let place = |shape: &CacheShape| {
            let bytes = &mut kinds[kind(shape)].bytes_each;
            // If this wraps, a slab is too large to allocate, and the offset is never used.
            let offset = *bytes as usize;
            *bytes += (2 * SLAB_PAGES * shape.heads.key_value) as u64 * page_bytes(&shape.heads) as u64;
            (*shape, offset)
        };
        Self { layers: shapes.iter().map(place).collect(), kinds }
    }

    pub fn reserve(&mut self, size: CacheSize) -> Result<()> {
        for (Slabs { bytes_each, slabs }, pages) in self.kinds.iter_mut().zip([size.pages, size.window_pages])
        {
            while *bytes_each > 0 && slabs.len() * SLAB_PAGES < pages {
                slabs.push(Allocation::zeroed(*bytes_each)?);
            }
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.kinds.iter().map(|kind| kind.slabs.len() as u64 * kind.bytes_each).sum()
    }

    pub fn shape(&self, layer: usize) -> CacheShape {
        self.layers[layer].0
    }

    /// The keys and the values of one head in one page.
    pub fn page(&self, layer: usize, head: usize, page: usize) -> [*mut u8; 2] {
        let (shape @ CacheShape { heads, .. }, offset) = &self.layers[layer];
        assert!(head < heads.key_value, "the head must exist");
        let start = self.kinds[kind(shape)].slabs[page / SLAB_PAGES].start().wrapping_add(*offset);
        [0, 1].map(|half| {
            start.wrapping_add(((2 * head + half) * SLAB_PAGES + page % SLAB_PAGES) * page_bytes(heads))
        })
    }

    /// Stores one position's key and value for one head.
    ///
    /// # Safety
    /// Nothing else uses that position of that head meanwhile.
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
        let [keys, values] = self.page(layer, head, page).map(<*mut u8>::cast::<u16>);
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
