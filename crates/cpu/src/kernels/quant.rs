//! Products of quantised weights and int8 activations.
//!
//! A few rows read the packed weights directly. Many rows share one unpacking. Both ways get the same
//! exact integer for a term and add terms through [`add_term`] in order, so they agree to the bit.

use std::marker::PhantomData;

use minnow_engine::format::Quant;

use super::{
    PANEL,
    layout::{Layout, PartView, Tables},
    quantize::{Activations, TILE_ROWS},
    terms::Terms,
};
use crate::{
    memory::CACHE_LINE,
    simd::{Kernel, Simd},
};

/// The vectors of columns in a tile. With its rows, its sums take half of x86's registers.
pub const TILE_VECTORS: usize = 2;

/// The kernel that does some work for one shape.
pub struct For<'a, Q, Work>(&'a Work, PhantomData<Q>);

impl<'a, Q, Work> For<'a, Q, Work> {
    pub fn new(work: &'a Work) -> Self {
        Self(work, PhantomData)
    }
}

/// Gives [`Sizes`]. Always safe to run.
pub struct Measure;

pub struct Sizes {
    pub lanes: usize,
    /// Of one part of a row.
    pub activations_bytes: usize,
    /// Of one part of a tile's columns.
    pub unpacked_bytes: usize,
}

impl<Q: Quant> Kernel for For<'_, Q, Measure> {
    type Output = Sizes;

    #[inline(always)]
    unsafe fn run<S: Simd>(self, _: S) -> Sizes {
        Sizes {
            lanes: S::LANES,
            activations_bytes: size_of::<Activations<S::Quad>>(),
            unpacked_bytes: Unpacked::<S, Q>::PART_BYTES,
        }
    }
}

#[inline(always)]
fn minus_sum<S: Simd, Q: Quant>(input: &Activations<S::Quad>, term: usize) -> u32 {
    input.minus_sum(Terms::<S, Q>::first_quad(term), Terms::<S, Q>::QUADS)
}

#[inline(always)]
fn add_term<S: Simd, Q: Quant>(
    simd: S,
    total: S::V,
    (term, sums): (usize, S::V),
    [scale, min]: [S::V; 2],
    input: &Activations<S::Quad>,
) -> S::V {
    let (product, step) = (Terms::<S, Q>::finish(simd, sums), simd.splat_f32(input.scale));
    if const { Q::SHAPE.splits_min() } {
        let minus_sum = Terms::<S, Q>::finish(simd, simd.splat(minus_sum::<S, Q>(input, term)));
        return simd.mul_add(simd.mul_add(min, minus_sum, simd.mul(product, scale)), step, total);
    }
    let total = simd.mul_add(product, simd.mul(scale, step), total);
    if const { Q::SHAPE.has_min } {
        simd.mul_add(min, simd.splat_f32(input.minus_total), total)
    } else {
        total
    }
}

/// The most panels that one [`MatVec`] reads side by side. A core fetches several runs of memory a
/// third faster than one, and wasm has no other way to prefetch.
pub const STREAMS: usize = 4;

/// How far ahead of its reads a [`MatVec`] prefetches.
const PREFETCH_BYTES: usize = 2048;

/// One row times up to [`STREAMS`] panels that are `panel_step` panels apart, as their outputs are.
///
/// The pointers cover those panels and outputs, and a row that is in no tile, as for a [`Product`](super::tiling::Product).
#[derive(Clone, Copy)]
pub struct MatVec {
    pub first: *const u8,
    pub table: [u8; 16],
    pub panels: usize,
    pub panel_step: usize,
    pub blocks: usize,
    pub input: *const u8,
    pub out: *mut f32,
}

impl<Q: Quant> Kernel for For<'_, Q, MatVec> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let (work, parts, block_bytes) =
            (*self.0, const { Q::SHAPE.parts() }, const { Layout::of(Q::SHAPE).block_bytes });
        let tables = Tables::new::<Q>(simd, &work.table);
        let mut totals = [[0f32; PANEL]; STREAMS];
        let totals = &mut totals[..work.panels];
        let stream_bytes = work.panel_step * work.blocks * block_bytes;
        // SAFETY: the pointers walk the caller's panels, row and outputs.
        unsafe {
            for part in 0..work.blocks * parts {
                let input = &*work.input.cast::<Activations<S::Quad>>().add(part);
                let mut block = work.first.add(part / parts * block_bytes);
                for totals in &mut *totals {
                    let share = block_bytes / parts;
                    for line in 0..share.div_ceil(CACHE_LINE) {
                        simd.prefetch(
                            block.wrapping_add(PREFETCH_BYTES + part % parts * share + line * CACHE_LINE),
                        );
                    }
                    unroll!(4, vector in PANEL / S::LANES => {
                        let view = PartView::<Q>::new(block, part % parts, vector * S::LANES);
                        let place = totals.as_mut_ptr().add(vector * S::LANES);
                        let mut total = simd.load(place);
                        unroll!(2, term in Terms::<S, Q>::COUNT => {
                            let mut sums = Terms::<S, Q>::start(simd, term, minus_sum::<S, Q>(input, term));
                            if let Some(words) = view.nibbles(simd)
                                && let Some(whole) = simd.dot_nibbles(sums, words, &input.quads)
                            {
                                sums = whole;
                            } else {
                                unroll!(8, quad in Terms::<S, Q>::QUADS => {
                                    let activations = simd.splat_quad(&input.quads[Terms::<S, Q>::first_quad(term) + quad]);
                                    sums = Terms::<S, Q>::dot(simd, sums, simd.codes(view.codes(simd, &tables, term, quad)), activations);
                                });
                            }
                            total = add_term::<S, Q>(simd, total, (term, sums), view.scales(simd, term), input);
                        });
                        simd.store(place, total);
                    });
                    block = block.wrapping_add(stream_bytes);
                }
            }
            for (stream, totals) in totals.iter().enumerate() {
                work.out.add(stream * work.panel_step * PANEL).cast::<[f32; PANEL]>().write(*totals);
            }
        }
    }
}

/// Where an unpacked part keeps things. Each term has its quads, then its scale and its minimum, and
/// each of those has a value for each vector of the tile.
struct Unpacked<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: Quant> Unpacked<S, Q> {
    const CODES_BYTES: usize = Terms::<S, Q>::QUADS * TILE_VECTORS * size_of::<S::Operand>();
    const TERM_BYTES: usize =
        Self::CODES_BYTES + (1 + Q::SHAPE.has_min as usize) * TILE_VECTORS * size_of::<S::V>();
    const PART_BYTES: usize = Terms::<S, Q>::COUNT * Self::TERM_BYTES;

    #[inline(always)]
    unsafe fn codes(part: *mut u8, term: usize, quad: usize, vector: usize) -> *mut S::Operand {
        // SAFETY: the caller has a whole part at `part`.
        unsafe { part.add(term * Self::TERM_BYTES).cast::<S::Operand>().add(quad * TILE_VECTORS + vector) }
    }

    /// Scale 0 is the scale, and 1 the minimum.
    #[inline(always)]
    unsafe fn scale(part: *mut u8, term: usize, which: usize, vector: usize) -> *mut S::V {
        // SAFETY: the caller has a whole part at `part`.
        unsafe {
            part.add(term * Self::TERM_BYTES + Self::CODES_BYTES)
                .cast::<S::V>()
                .add(which * TILE_VECTORS + vector)
        }
    }
}

/// Unpacks `blocks` blocks of a tile's columns.
#[derive(Clone, Copy)]
pub struct Unpack {
    pub weights: *const u8,
    pub table: [u8; 16],
    pub panel_bytes: usize,
    pub columns: [usize; TILE_VECTORS],
    pub blocks: usize,
    pub unpacked: *mut u8,
}

impl<Q: Quant> Kernel for For<'_, Q, Unpack> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let (work, parts, block_bytes) =
            (*self.0, const { Q::SHAPE.parts() }, const { Layout::of(Q::SHAPE).block_bytes });
        let tables = Tables::new::<Q>(simd, &work.table);
        for part in 0..work.blocks * parts {
            for vector in 0..TILE_VECTORS {
                let column = work.columns[vector];
                // SAFETY: `Product` gives columns inside its panels, and room for these parts.
                unsafe {
                    let block =
                        work.weights.add(column / PANEL * work.panel_bytes + part / parts * block_bytes);
                    let view = PartView::<Q>::new(block, part % parts, column % PANEL);
                    let out = work.unpacked.add(part * Unpacked::<S, Q>::PART_BYTES);
                    unroll!(2, term in Terms::<S, Q>::COUNT => {
                        unroll!(8, quad in Terms::<S, Q>::QUADS => {
                            let codes = Terms::<S, Q>::lifted(simd, view.codes(simd, &tables, term, quad));
                            Unpacked::<S, Q>::codes(out, term, quad, vector).write(simd.codes(codes));
                        });
                        let [scale, min] = view.scales(simd, term);
                        Unpacked::<S, Q>::scale(out, term, 0, vector).write(scale);
                        if Q::SHAPE.has_min {
                            Unpacked::<S, Q>::scale(out, term, 1, vector).write(min);
                        }
                    });
                }
            }
        }
    }
}

/// Unpacked columns times whole tiles of rows.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub unpacked: *mut u8,
    pub parts: usize,
    pub input: *const u8,
    /// The parts in a whole row.
    pub row_parts: usize,
    pub rows: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    pub columns: [usize; TILE_VECTORS],
    /// Whether `out` holds the totals of earlier parts.
    pub continues: bool,
}

impl<Q: Quant> Kernel for For<'_, Q, Tiles> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let work = *self.0;
        let zeros = [[simd.splat(0); TILE_VECTORS]; TILE_ROWS];
        for tile in 0..work.rows / TILE_ROWS {
            // SAFETY: `Product` has unpacked these parts, and gives rows and columns inside its ranges.
            unsafe {
                let out = work.out.add(tile * TILE_ROWS * work.out_stride);
                let mut totals = zeros;
                if work.continues {
                    unroll!(4, row in TILE_ROWS => unroll!(2, vector in TILE_VECTORS => {
                        totals[row][vector] = simd.load(out.add(row * work.out_stride + work.columns[vector]));
                    }));
                }
                let mut part = work.unpacked;
                let mut input =
                    work.input.cast::<[Activations<S::Quad>; TILE_ROWS]>().add(tile * work.row_parts);
                for _ in 0..work.parts {
                    let rows = &*input;
                    unroll!(2, term in Terms::<S, Q>::COUNT => {
                        let mut sums = zeros;
                        unroll!(4, row in TILE_ROWS => {
                            sums[row] = [Terms::<S, Q>::start(simd, term, minus_sum::<S, Q>(&rows[row], term)); _];
                        });
                        // Unrolled for wasm, this is reordered sum by sum, and then spills.
                        for quad in 0..Terms::<S, Q>::QUADS {
                            unroll!(4, row in TILE_ROWS => {
                                let quads = simd.splat_quad(&rows[row].quads[Terms::<S, Q>::first_quad(term) + quad]);
                                unroll!(2, vector in TILE_VECTORS => {
                                    let codes = Unpacked::<S, Q>::codes(part, term, quad, vector).read();
                                    sums[row][vector] = Terms::<S, Q>::dot(simd, sums[row][vector], codes, quads);
                                });
                            });
                        }
                        unroll!(2, vector in TILE_VECTORS => {
                            let scale = Unpacked::<S, Q>::scale(part, term, 0, vector).read();
                            let min = Unpacked::<S, Q>::scale(part, term, Q::SHAPE.has_min as usize, vector).read();
                            unroll!(4, row in TILE_ROWS => {
                                let total = &mut totals[row][vector];
                                *total = add_term::<S, Q>(simd, *total, (term, sums[row][vector]), [scale, min], &rows[row]);
                            });
                        });
                    });
                    part = part.add(Unpacked::<S, Q>::PART_BYTES);
                    input = input.add(1);
                }
                unroll!(4, row in TILE_ROWS => unroll!(2, vector in TILE_VECTORS => {
                    simd.store(out.add(row * work.out_stride + work.columns[vector]), totals[row][vector]);
                }));
            }
        }
    }
}
