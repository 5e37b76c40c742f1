//! Matmul kernels for quantised weights and int8 activations.
//!
//! weights: panels as in [`layout`](super::layout); input: [`Int8Activations`] for each sub-block of each
//! row; out: `[rows, panels × PANEL]` of f32.
//!
//! Decode uses [`MatVec`], which reads the packed weights directly. Prefill unpacks a strip of weights once
//! with [`Unpack`], and runs [`Tiles`] over it for many rows. Both get the same exact integer for each term,
//! and add the terms in order through [`add_term`], so they agree to the bit.

use std::marker::PhantomData;

use minnow_engine::format::Quant;

use super::{
    PANEL,
    layout::{Layout, SubBlockView, Table},
    quantize::{Int8Activations, TILE_ROWS},
    terms::Terms,
};
use crate::{
    memory::CACHE_LINE,
    simd::{Kernel, Simd},
};

/// A tile is this many vectors of columns wide. Its accumulators then take half of x86's registers.
pub const TILE_VECTORS: usize = 8 / TILE_ROWS;

/// The kernel for a piece of `Work`, specialised for the shape `Q`.
pub struct ForShape<'a, Q, Work>(&'a Work, PhantomData<Q>);

impl<'a, Q, Work> ForShape<'a, Q, Work> {
    pub fn new(work: &'a Work) -> Self {
        Self(work, PhantomData)
    }
}

/// Returns [`Sizes`]. Always safe to run.
pub struct Measure;

pub struct Sizes {
    pub lanes: usize,
    /// The bytes of one sub-block of a row of activations.
    pub activations_bytes: usize,
    /// Whether their signs are apart from their magnitudes.
    pub moves_signs: bool,
    /// The bytes of one unpacked sub-block of a tile's columns.
    pub unpacked_bytes: usize,
}

impl<Q: Quant> Kernel for ForShape<'_, Q, Measure> {
    type Output = Sizes;

    #[inline(always)]
    unsafe fn run<S: Simd>(self, _: S) -> Sizes {
        Sizes {
            lanes: S::LANES,
            activations_bytes: Terms::<S, Q>::ACTIVATIONS_BYTES,
            moves_signs: Terms::<S, Q>::MOVES_SIGNS,
            unpacked_bytes: Unpacked::<S, Q>::SUB_BLOCK_BYTES,
        }
    }
}

/// Scales a term's integer sums and adds them to `total`, with the correction for the weights' minimum.
#[inline(always)]
fn add_term<S: Simd, Q: Quant>(
    simd: S,
    total: S::V,
    (term, sums): (usize, S::V),
    [scale, min]: [S::V; 2],
    input: &Int8Activations<S::Quad>,
) -> S::V {
    let product = Terms::<S, Q>::finish(simd, sums);
    let input_scale = simd.splat_f32(input.scale);
    if const { Q::SHAPE.has_min_per_half() } {
        let minus_sum = Terms::<S, Q>::finish(simd, simd.splat(input.minus_sum(term, Terms::<S, Q>::QUADS)));
        return simd.mul_add(simd.mul_add(min, minus_sum, simd.mul(product, scale)), input_scale, total);
    }
    let total = simd.mul_add(product, simd.mul(scale, input_scale), total);
    if const { Q::SHAPE.has_min } {
        simd.mul_add(min, simd.splat_f32(input.minus_total), total)
    } else {
        total
    }
}

/// The most panels that one [`MatVec`] reads side by side: see [`Interleaving`](crate::Interleaving).
pub const STREAMS: usize = 4;

/// How far ahead of its reads a [`MatVec`] prefetches.
const PREFETCH_BYTES: usize = 2048;

/// One row times up to [`STREAMS`] panels that are `panel_step` panels apart, as their outputs are.
///
/// The pointers cover those panels and outputs, and a row that is in no tile, as for a [`QuantMatMul`](super::tiling::Product).
#[derive(Clone, Copy)]
pub struct MatVec {
    pub first: *const u8,
    pub table: [u8; 16],
    pub panels: usize,
    pub panel_step: usize,
    pub blocks: usize,
    pub input: *const u8,
    /// The row's [`lookup`](super::lookup) tables, if the shape uses them.
    #[cfg_attr(not(target_arch = "wasm32"), expect(dead_code, reason = "only wasm has such shapes"))]
    pub input_tables: *const u8,
    pub out: *mut f32,
}

impl<Q: Quant> Kernel for ForShape<'_, Q, MatVec> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let work = *self.0;
        let sub_blocks = const { Q::SHAPE.sub_blocks() };
        let block_bytes = const { Layout::of(Q::SHAPE).block_bytes };
        #[cfg(target_arch = "wasm32")]
        if const { super::lookup::is_used_for(Q::SHAPE) } {
            // SAFETY: the caller's promise.
            return unsafe { super::lookup::matvec::<S, Q>(simd, work) };
        }
        let table = Table::new::<Q>(simd, &work.table);
        let mut totals = [[0f32; PANEL]; STREAMS];
        let totals = &mut totals[..work.panels];
        let stream_bytes = work.panel_step * work.blocks * block_bytes;
        // SAFETY: the pointers walk the caller's panels, row and outputs.
        unsafe {
            for sub_block in 0..work.blocks * sub_blocks {
                let input = work
                    .input
                    .add(sub_block * Terms::<S, Q>::ACTIVATIONS_BYTES)
                    .cast::<Int8Activations<S::Quad>>();
                let mut block = work.first.add(sub_block / sub_blocks * block_bytes);
                for totals in &mut *totals {
                    let bytes_per_sub_block = block_bytes / sub_blocks;
                    for line in 0..bytes_per_sub_block.div_ceil(CACHE_LINE) {
                        simd.prefetch(block.wrapping_add(
                            PREFETCH_BYTES + sub_block % sub_blocks * bytes_per_sub_block + line * CACHE_LINE,
                        ));
                    }
                    unroll!(4, vector in PANEL / S::LANES => {
                        let view = SubBlockView::<Q>::new(block, sub_block % sub_blocks, vector * S::LANES);
                        let accumulator = totals.as_mut_ptr().add(vector * S::LANES);
                        let mut total = simd.load(accumulator);
                        unroll!(2, term in Terms::<S, Q>::COUNT => {
                            let mut sums = Terms::<S, Q>::start(simd, term, &*input);
                            if let Some(words) = view.words(simd)
                                && let Some(whole) = simd.dot_nibbles(sums, words, &(*input).quads)
                            {
                                sums = whole;
                            } else if let Some(words) = view.words(simd)
                                && let Some(whole) = simd.dot_two_bits(sums, words, &(*input).quads)
                            {
                                sums = whole;
                            } else {
                                unroll!(8, quad in Terms::<S, Q>::QUADS => {
                                    let activations = Terms::<S, Q>::activations(simd, input, term, quad);
                                    sums = Terms::<S, Q>::dot(simd, sums, simd.codes(view.codes(simd, &table, term, quad)), activations);
                                });
                            }
                            total = add_term::<S, Q>(simd, total, (term, sums), view.scales(simd, term), &*input);
                        });
                        simd.store(accumulator, total);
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

/// The layout of an unpacked sub-block. Each term has its quads, then its scale and its minimum, and each of
/// those has a value for each vector of the tile.
struct Unpacked<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: Quant> Unpacked<S, Q> {
    const CODES_BYTES: usize = Terms::<S, Q>::QUADS * TILE_VECTORS * size_of::<S::Operand>();
    const TERM_BYTES: usize =
        Self::CODES_BYTES + (1 + Q::SHAPE.has_min as usize) * TILE_VECTORS * size_of::<S::V>();
    const SUB_BLOCK_BYTES: usize = Terms::<S, Q>::COUNT * Self::TERM_BYTES;

    #[inline(always)]
    unsafe fn codes(sub_block: *mut u8, term: usize, quad: usize, vector: usize) -> *mut S::Operand {
        // SAFETY: the caller has a whole sub-block at `sub_block`.
        unsafe {
            sub_block.add(term * Self::TERM_BYTES).cast::<S::Operand>().add(quad * TILE_VECTORS + vector)
        }
    }

    /// `which` is 0 for the scale, and 1 for the minimum.
    #[inline(always)]
    unsafe fn scale(sub_block: *mut u8, term: usize, which: usize, vector: usize) -> *mut S::V {
        // SAFETY: the caller has a whole sub-block at `sub_block`.
        unsafe {
            sub_block
                .add(term * Self::TERM_BYTES + Self::CODES_BYTES)
                .cast::<S::V>()
                .add(which * TILE_VECTORS + vector)
        }
    }
}

/// Unpacks `blocks` blocks of a tile's columns into the scratch, in the layout of [`Unpacked`].
#[derive(Clone, Copy)]
pub struct Unpack {
    pub weights: *const u8,
    pub table: [u8; 16],
    pub panel_bytes: usize,
    pub columns: [usize; TILE_VECTORS],
    pub blocks: usize,
    pub unpacked: *mut u8,
}

impl<Q: Quant> Kernel for ForShape<'_, Q, Unpack> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let work = *self.0;
        let sub_blocks = const { Q::SHAPE.sub_blocks() };
        let block_bytes = const { Layout::of(Q::SHAPE).block_bytes };
        let table = Table::new::<Q>(simd, &work.table);
        for sub_block in 0..work.blocks * sub_blocks {
            for vector in 0..TILE_VECTORS {
                let column = work.columns[vector];
                // SAFETY: `QuantMatMul` gives columns inside its panels, and room for these sub-blocks.
                unsafe {
                    let block = work
                        .weights
                        .add(column / PANEL * work.panel_bytes + sub_block / sub_blocks * block_bytes);
                    let view = SubBlockView::<Q>::new(block, sub_block % sub_blocks, column % PANEL);
                    let out = work.unpacked.add(sub_block * Unpacked::<S, Q>::SUB_BLOCK_BYTES);
                    unroll!(2, term in Terms::<S, Q>::COUNT => {
                        unroll!(8, quad in Terms::<S, Q>::QUADS => {
                            let codes = Terms::<S, Q>::to_unpacked_offset(simd, view.codes(simd, &table, term, quad));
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

/// The GEMM micro-kernel: unpacked columns times whole tiles of rows.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub unpacked: *mut u8,
    pub sub_blocks: usize,
    pub input: *const u8,
    /// The sub-blocks in a whole row.
    pub row_sub_blocks: usize,
    pub rows: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    pub columns: [usize; TILE_VECTORS],
    /// Whether to add to `out`, which then holds the totals of earlier sub-blocks.
    pub accumulates: bool,
    /// Weights that will be unpacked next, so that fetching them overlaps this arithmetic. Each sub-block of
    /// each tile touches the next `upcoming_step` bytes.
    pub upcoming: *const u8,
    pub upcoming_step: usize,
}

impl<Q: Quant> Kernel for ForShape<'_, Q, Tiles> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let work = *self.0;
        let zeros = [[simd.splat(0); TILE_VECTORS]; TILE_ROWS];
        let ones = simd.ones_to_keep_order();
        let mut upcoming = work.upcoming;
        for tile in 0..work.rows / TILE_ROWS {
            // SAFETY: `QuantMatMul` has unpacked these sub-blocks, and gives rows and columns inside its ranges.
            unsafe {
                let out = work.out.add(tile * TILE_ROWS * work.out_stride);
                let mut totals = zeros;
                if work.accumulates {
                    unroll!(4, row in TILE_ROWS => unroll!(4, vector in TILE_VECTORS => {
                        totals[row][vector] = simd.load(out.add(row * work.out_stride + work.columns[vector]));
                    }));
                }
                let mut sub_block = work.unpacked;
                let row_bytes = Terms::<S, Q>::ACTIVATIONS_BYTES;
                let mut input = work.input.add(tile * work.row_sub_blocks * TILE_ROWS * row_bytes);
                for _ in 0..work.sub_blocks {
                    simd.touch(upcoming);
                    if work.upcoming_step > CACHE_LINE {
                        unroll!(4, line in 4 => if (line + 1) * CACHE_LINE < work.upcoming_step {
                            simd.touch(upcoming.add((line + 1) * CACHE_LINE));
                        });
                    }
                    upcoming = upcoming.add(work.upcoming_step);
                    let row_at = |row: usize| input.add(row * row_bytes).cast::<Int8Activations<S::Quad>>();
                    unroll!(2, term in Terms::<S, Q>::COUNT => {
                        let mut sums = zeros;
                        unroll!(4, row in TILE_ROWS => sums[row] = [Terms::<S, Q>::start(simd, term, &*row_at(row)); _]);
                        unroll!(8, quad in Terms::<S, Q>::QUADS => if quad == 0 || ones >> (4 * term + quad) & 1 == 1 {
                            let mut activations = [Terms::<S, Q>::activations(simd, row_at(0), term, quad); TILE_ROWS];
                            unroll!(4, row in TILE_ROWS => activations[row] = Terms::<S, Q>::activations(simd, row_at(row), term, quad));
                            unroll!(4, vector in TILE_VECTORS => {
                                let codes = Unpacked::<S, Q>::codes(sub_block, term, quad, vector).read();
                                unroll!(4, row in TILE_ROWS => {
                                    sums[row][vector] = Terms::<S, Q>::dot(simd, sums[row][vector], codes, activations[row]);
                                });
                            });
                        });
                        unroll!(4, vector in TILE_VECTORS => {
                            let scale = Unpacked::<S, Q>::scale(sub_block, term, 0, vector).read();
                            let min = Unpacked::<S, Q>::scale(sub_block, term, Q::SHAPE.has_min as usize, vector).read();
                            unroll!(4, row in TILE_ROWS => {
                                let total = &mut totals[row][vector];
                                *total = add_term::<S, Q>(simd, *total, (term, sums[row][vector]), [scale, min], &*row_at(row));
                            });
                        });
                    });
                    sub_block = sub_block.add(Unpacked::<S, Q>::SUB_BLOCK_BYTES);
                    input = input.add(TILE_ROWS * row_bytes);
                }
                unroll!(4, row in TILE_ROWS => unroll!(4, vector in TILE_VECTORS => {
                    simd.store(out.add(row * work.out_stride + work.columns[vector]), totals[row][vector]);
                }));
            }
        }
    }
}
