//! Products of quantised weights and int8 activations.
//!
//! A few rows read the packed weights directly. Many rows share one unpacking. Both ways get the same
//! exact integer for a term and add terms through [`add_term`] in order, so they agree to the bit.

use std::{marker::PhantomData, mem::MaybeUninit};

use minnow_engine::format::{PART, Quant};

use super::{
    PANEL, SCRATCH_BYTES, Scratch,
    layout::{Layout, PartView},
    quantize::{Activations, TILE_ROWS},
};
use crate::{
    memory::CACHE_LINE,
    simd::{Kernel, Simd},
};

/// The vectors of columns in a tile. With its rows, its sums take half of x86's registers.
const TILE_VECTORS: usize = 2;

/// `out[row][column] = weights[column] · input[row]`, for `panels × PANEL` columns.
///
/// `weights` has that many packed panels of `blocks` blocks. `input` has `rows` rows of activations to
/// match, made on the same instruction set. `out` has `rows` rows, whose columns no other thread uses.
pub struct Product<Q> {
    pub weights: *const u8,
    pub panels: usize,
    pub blocks: usize,
    pub input: *const u8,
    pub rows: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    pub format: PhantomData<Q>,
}

impl<Q: Quant> Kernel for Product<Q> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let Self { weights, panels, blocks, input, rows, out, out_stride, format } = self;
        let (panel_bytes, parts) = (blocks * Layout::<Q>::BLOCK_BYTES, blocks * Q::PARTS);
        let input = input.cast::<Activations<S::Quad>>();
        let tiled_rows = rows - rows % TILE_ROWS;
        let panels_at_once = (TILE_VECTORS * S::LANES).div_ceil(PANEL);
        let blocks_at_once = SCRATCH_BYTES / (Q::PARTS * Unpacked::<S, Q>::PART_BYTES);
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        let unpacked = scratch.as_mut_ptr().cast::<u8>();

        for first_panel in (0..panels).step_by(panels_at_once) {
            let end_panel = panels.min(first_panel + panels_at_once);
            for first_column in (first_panel * PANEL..end_panel * PANEL).step_by(TILE_VECTORS * S::LANES) {
                // A tile that overhangs the last panel repeats the last vector.
                let mut columns = [0; TILE_VECTORS];
                for vector in 0..TILE_VECTORS {
                    columns[vector] = (first_column + vector * S::LANES).min(end_panel * PANEL - S::LANES);
                }
                for first_block in (0..blocks).step_by(blocks_at_once) {
                    let blocks = blocks_at_once.min(blocks - first_block);
                    // SAFETY: all of these stay inside the caller's ranges, and the scratch holds `blocks`.
                    unsafe {
                        let weights = weights.add(first_block * Layout::<Q>::BLOCK_BYTES);
                        simd.enter(Unpack { weights, panel_bytes, columns, blocks, unpacked, format });
                        simd.enter(Tiles {
                            unpacked,
                            parts: blocks * Q::PARTS,
                            input: input.add(first_block * Q::PARTS * TILE_ROWS).cast(),
                            row_parts: parts,
                            rows: tiled_rows,
                            out,
                            out_stride,
                            columns,
                            continues: first_block > 0,
                            format,
                        });
                    }
                }
            }
            for row in tiled_rows..rows {
                // SAFETY: these panels and this row are the caller's.
                unsafe {
                    simd.enter(MatVec {
                        first: weights.add(first_panel * panel_bytes),
                        panels: end_panel - first_panel,
                        panel_step: 1,
                        blocks,
                        input: input.add(row * parts).cast(),
                        out: out.add(row * out_stride + first_panel * PANEL),
                        format,
                    });
                }
            }
        }
    }
}

#[inline(always)]
fn add_term<S: Simd, Q: Quant>(
    simd: S,
    total: S::V,
    sums: S::V,
    [scale, min]: [S::V; 2],
    input: &Activations<S::Quad>,
) -> S::V {
    let product = simd.to_f32(simd.finish_sums(sums));
    let total = simd.mul_add(product, simd.mul(scale, simd.splat_f32(input.scale)), total);
    if Q::HAS_MIN { simd.mul_add(min, simd.splat_f32(input.minus_total), total) } else { total }
}

/// The most panels that one [`MatVec`] reads side by side. A core fetches several runs of memory a
/// third faster than one, and wasm has no other way to prefetch.
pub const STREAMS: usize = 4;

/// How far ahead of its reads a [`MatVec`] prefetches.
const PREFETCH_BYTES: usize = 2048;

/// One row times up to [`STREAMS`] panels that are `panel_step` panels apart, as their outputs are.
///
/// The pointers cover those panels and outputs, and a row that is in no tile, as for [`Product`].
pub struct MatVec<Q> {
    pub first: *const u8,
    pub panels: usize,
    pub panel_step: usize,
    pub blocks: usize,
    pub input: *const u8,
    pub out: *mut f32,
    pub format: PhantomData<Q>,
}

impl<Q: Quant> Kernel for MatVec<Q> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let mut totals = [[0f32; PANEL]; STREAMS];
        let totals = &mut totals[..self.panels];
        let stream_bytes = self.panel_step * self.blocks * Layout::<Q>::BLOCK_BYTES;
        // SAFETY: the pointers walk the caller's panels, row and outputs.
        unsafe {
            for part in 0..self.blocks * Q::PARTS {
                let input = &*self.input.cast::<Activations<S::Quad>>().add(part);
                let mut block = self.first.add(part / Q::PARTS * Layout::<Q>::BLOCK_BYTES);
                for totals in &mut *totals {
                    let share = Layout::<Q>::BLOCK_BYTES / Q::PARTS;
                    for line in 0..share.div_ceil(CACHE_LINE) {
                        simd.prefetch(
                            block.wrapping_add(PREFETCH_BYTES + part % Q::PARTS * share + line * CACHE_LINE),
                        );
                    }
                    unroll!(4, vector in PANEL / S::LANES => {
                        let view = PartView::<Q>::new(block, part % Q::PARTS, vector * S::LANES);
                        let place = totals.as_mut_ptr().add(vector * S::LANES);
                        let mut total = simd.load(place);
                        unroll!(2, index in Layout::<Q>::terms::<S>() => {
                            let term = Layout::<Q>::term::<S>(index);
                            let mut sums = input.start(simd, term);
                            if let Some(words) = view.nibbles(simd)
                                && let Some(whole) = simd.dot_nibbles(sums, words, &input.quads)
                            {
                                sums = whole;
                            } else {
                                unroll!(8, quad in Layout::<Q>::term::<S>(0).quads => {
                                    let activations = simd.splat_quad(&input.quads[term.first_quad + quad]);
                                    sums = simd.dot(sums, simd.codes(view.codes(simd, index, quad)), activations);
                                });
                            }
                            total = add_term::<S, Q>(simd, total, sums, [view.scale(simd, index), view.min(simd)], input);
                        });
                        simd.store(place, total);
                    });
                    block = block.wrapping_add(stream_bytes);
                }
            }
            for (stream, totals) in totals.iter().enumerate() {
                self.out.add(stream * self.panel_step * PANEL).cast::<[f32; PANEL]>().write(*totals);
            }
        }
    }
}

/// Where an unpacked part keeps things. Each term has its quads, then its scale and its minimum, and
/// each of those has a value for each vector of the tile.
struct Unpacked<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: Quant> Unpacked<S, Q> {
    const CODES_BYTES: usize = Layout::<Q>::term::<S>(0).quads * TILE_VECTORS * size_of::<S::Operand>();
    const TERM_BYTES: usize =
        Self::CODES_BYTES + (1 + Q::HAS_MIN as usize) * TILE_VECTORS * size_of::<S::V>();
    const PART_BYTES: usize = Layout::<Q>::terms::<S>() * Self::TERM_BYTES;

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
struct Unpack<Q> {
    weights: *const u8,
    panel_bytes: usize,
    columns: [usize; TILE_VECTORS],
    blocks: usize,
    unpacked: *mut u8,
    format: PhantomData<Q>,
}

impl<Q: Quant> Kernel for Unpack<Q> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        for part in 0..self.blocks * Q::PARTS {
            for vector in 0..TILE_VECTORS {
                let column = self.columns[vector];
                // SAFETY: `Product` gives columns inside its panels, and room for these parts.
                unsafe {
                    let block = self
                        .weights
                        .add(column / PANEL * self.panel_bytes + part / Q::PARTS * Layout::<Q>::BLOCK_BYTES);
                    let view = PartView::<Q>::new(block, part % Q::PARTS, column % PANEL);
                    let out = self.unpacked.add(part * Unpacked::<S, Q>::PART_BYTES);
                    unroll!(2, term in Layout::<Q>::terms::<S>() => {
                        unroll!(8, quad in Layout::<Q>::term::<S>(0).quads => {
                            Unpacked::<S, Q>::codes(out, term, quad, vector).write(simd.codes(view.codes(simd, term, quad)));
                        });
                        Unpacked::<S, Q>::scale(out, term, 0, vector).write(view.scale(simd, term));
                        if Q::HAS_MIN {
                            Unpacked::<S, Q>::scale(out, term, 1, vector).write(view.min(simd));
                        }
                    });
                }
            }
        }
    }
}

/// Unpacked columns times whole tiles of rows.
struct Tiles<Q> {
    unpacked: *mut u8,
    parts: usize,
    input: *const u8,
    /// The parts in a whole row.
    row_parts: usize,
    rows: usize,
    out: *mut f32,
    out_stride: usize,
    columns: [usize; TILE_VECTORS],
    /// Whether `out` holds the totals of earlier parts.
    continues: bool,
    format: PhantomData<Q>,
}

impl<Q: Quant> Kernel for Tiles<Q> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let zeros = [[simd.splat(0); TILE_VECTORS]; TILE_ROWS];
        for tile in 0..self.rows / TILE_ROWS {
            // SAFETY: `Product` has unpacked these parts, and gives rows and columns inside its ranges.
            unsafe {
                let out = self.out.add(tile * TILE_ROWS * self.out_stride);
                let mut totals = zeros;
                if self.continues {
                    unroll!(4, row in TILE_ROWS => unroll!(2, vector in TILE_VECTORS => {
                        totals[row][vector] = simd.load(out.add(row * self.out_stride + self.columns[vector]));
                    }));
                }
                let mut part = self.unpacked;
                let mut input =
                    self.input.cast::<[Activations<S::Quad>; TILE_ROWS]>().add(tile * self.row_parts);
                for _ in 0..self.parts {
                    let rows = &*input;
                    unroll!(2, index in Layout::<Q>::terms::<S>() => {
                        let term = Layout::<Q>::term::<S>(index);
                        let mut sums = zeros;
                        unroll!(4, row in TILE_ROWS => sums[row] = [rows[row].start(simd, term); TILE_VECTORS]);
                        // Unrolled for wasm, this is reordered sum by sum, and then spills.
                        for quad in 0..term.quads {
                            unroll!(4, row in TILE_ROWS => {
                                let quads = simd.splat_quad(&rows[row].quads[term.first_quad + quad]);
                                unroll!(2, vector in TILE_VECTORS => {
                                    let codes = Unpacked::<S, Q>::codes(part, index, quad, vector).read();
                                    sums[row][vector] = simd.dot(sums[row][vector], codes, quads);
                                });
                            });
                        }
                        unroll!(2, vector in TILE_VECTORS => {
                            let scale = Unpacked::<S, Q>::scale(part, index, 0, vector).read();
                            let min = Unpacked::<S, Q>::scale(part, index, Q::HAS_MIN as usize, vector).read();
                            unroll!(4, row in TILE_ROWS => {
                                let total = &mut totals[row][vector];
                                *total = add_term::<S, Q>(simd, *total, sums[row][vector], [scale, min], &rows[row]);
                            });
                        });
                    });
                    part = part.add(Unpacked::<S, Q>::PART_BYTES);
                    input = input.add(1);
                }
                unroll!(4, row in TILE_ROWS => unroll!(2, vector in TILE_VECTORS => {
                    simd.store(out.add(row * self.out_stride + self.columns[vector]), totals[row][vector]);
                }));
            }
        }
    }
}

/// Decodes one row. `panel` is a packed panel with as many weights in a row as `out` has.
pub struct DecodeRow<'a, Q> {
    pub panel: *const u8,
    pub row: usize,
    pub out: &'a mut [f32],
    pub format: PhantomData<Q>,
}

impl<Q: Quant> Kernel for DecodeRow<'_, Q> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let lane = self.row % S::LANES;
        for (part, out) in self.out.as_chunks_mut::<PART>().0.iter_mut().enumerate() {
            // SAFETY: the caller's panel has this part.
            let view = unsafe {
                let block = self.panel.add(part / Q::PARTS * Layout::<Q>::BLOCK_BYTES);
                PartView::<Q>::new(block, part % Q::PARTS, self.row % PANEL - lane)
            };
            out.fill(-f32::from_bits(simd.lanes(view.min(simd))[lane]));
            for index in 0..Layout::<Q>::terms::<S>() {
                let term = Layout::<Q>::term::<S>(index);
                let scale = f32::from_bits(simd.lanes(view.scale(simd, index))[lane]);
                for quad in 0..term.quads {
                    let codes = simd.lanes(view.codes(simd, index, quad))[lane].to_le_bytes();
                    for (out, code) in out[4 * (term.first_quad + quad)..].iter_mut().zip(codes) {
                        // Every code less its offset fits a signed byte.
                        *out += scale * f32::from(code.wrapping_sub(term.offset as u8) as i8);
                    }
                }
            }
        }
    }
}
