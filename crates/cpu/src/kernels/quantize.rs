//! Dynamic quantisation of activations to int8, with an absmax scale for every 32 values, much like ggml's
//! Q8_1.
//!
//! Output layout: `[tile][sub_block][TILE_ROWS]` of [`Int8Activations`], and then `[row][sub_block]` for the
//! rows that do not fill a tile.

use minnow_engine::format::SUB_BLOCK;

use super::rowwise::ROUNDER;
use crate::simd::{ByteCodes, Kernel, Simd};

/// Rows are multiplied this many at a time. A tile's sub-blocks are interleaved, so that one pointer reaches
/// them all. In V8 a broadcast load takes two instructions and a plain one takes one, so wasm's tile is wide.
pub const TILE_ROWS: usize = if cfg!(target_arch = "wasm32") { 2 } else { 4 };

/// How many of a batch's rows are in tiles. Fewer than four would not repay unpacking the weights.
pub const fn tiled_rows(rows: usize) -> usize {
    if rows < 4 { 0 } else { rows - rows % TILE_ROWS }
}

/// One sub-block of quantised activations. For [`ByteCodes::SignMoved`] the quads have only magnitudes, eight quads of
/// signs follow the struct, and the sums are of the negative codes alone, in 32 bits.
#[repr(C)]
pub struct Int8Activations<Quad> {
    pub quads: [Quad; 8],
    pub scale: f32,
    /// Minus the sum of the values, for formats with a minimum.
    pub minus_total: f32,
    /// Minus the sum of the codes, in the form that `dot` keeps: of each half, and of the whole.
    minus_sums: [u32; 3],
}

impl<Quad> Int8Activations<Quad> {
    pub const fn bytes(has_signs: bool) -> usize {
        size_of::<Self>() + has_signs as usize * size_of::<[Quad; 8]>()
    }

    /// Minus the sum of the codes in a term of `quads` quads, which is the sub-block or a half of it.
    #[inline(always)]
    pub fn minus_sum(&self, term: usize, quads: usize) -> u32 {
        self.minus_sums[if quads == 8 { 2 } else { term }]
    }
}

/// Quantises one row of a batch. `out` is aligned, and has room for [`Int8Activations`] for each sub-block of each row.
pub struct Quantize<'a> {
    pub values: &'a [f32],
    pub row: usize,
    pub rows: usize,
    /// Whether the activations are for [`ByteCodes::SignMoved`].
    pub moves_signs: bool,
    pub out: *mut u8,
}

impl Kernel for Quantize<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let magnitude = simd.splat(0x7fff_ffff);
        let rounder = simd.splat_f32(ROUNDER);
        let minus_rounder = simd.splat(ROUNDER.to_bits().wrapping_neg());
        let moves_signs = matches!(S::BYTE_CODES, ByteCodes::SignMoved) && self.moves_signs;
        let bytes = Int8Activations::<S::Quad>::bytes(moves_signs);
        let step = if self.row < tiled_rows(self.rows) { TILE_ROWS } else { 1 };
        let first = (self.row - self.row % step) * (self.values.len() / SUB_BLOCK) + self.row % step;
        for (index, values) in self.values.as_chunks::<SUB_BLOCK>().0.iter().enumerate() {
            // SAFETY: the caller made room, and every load is inside `values`.
            unsafe {
                let out = self.out.add((first + index * step) * bytes).cast::<Int8Activations<S::Quad>>();
                let (signs_out, out) = (out.add(1).cast::<S::Quad>(), &mut *out);
                // Compared as integers, NaN is the largest. It reaches the scale, and is never hidden.
                let mut absmax = simd.splat(0);
                for vector in 0..SUB_BLOCK / S::LANES {
                    absmax = simd.max_i32(
                        absmax,
                        simd.and(simd.load(values.as_ptr().add(vector * S::LANES)), magnitude),
                    );
                }
                let lanes = simd.lanes(absmax);
                let mut absmax = 0;
                for lane in 0..S::LANES {
                    absmax = lanes[lane].max(absmax);
                }
                let absmax = f32::from_bits(absmax);
                // Below this the reciprocal would overflow.
                let inverse_scale = simd.splat_f32(if absmax > 1e-30 { 127.0 / absmax } else { 0.0 });

                // For each half, the sums of the first two and of the last two codes of its quads.
                let mut sums = [[0u32; 2]; 2];
                for half in 0..2 {
                    let mut total = simd.splat(0);
                    for vector in 0..SUB_BLOCK / 2 / S::LANES {
                        let first = half * SUB_BLOCK / 2 + vector * S::LANES;
                        let rounded =
                            simd.mul_add(simd.load(values.as_ptr().add(first)), inverse_scale, rounder);
                        let codes = simd.add_i32(rounded, minus_rounder);
                        if moves_signs {
                            let is_negative = simd.shr(codes, 31);
                            let signs =
                                simd.add_i32(simd.xor(is_negative, simd.splat(u32::MAX)), simd.splat(1));
                            let magnitudes = simd.add_i32(simd.xor(codes, signs), is_negative);
                            simd.store_activations(out.quads.as_mut_ptr(), first, magnitudes);
                            simd.store_activations(signs_out, first, signs);
                            total = simd.add_i32(total, simd.and(codes, signs));
                        } else {
                            simd.store_activations(out.quads.as_mut_ptr(), first, codes);
                            total = simd.add_i32(total, codes);
                        }
                    }
                    let lanes = simd.lanes(total);
                    for lane in 0..S::LANES {
                        sums[half][lane / 2 % 2] = sums[half][lane / 2 % 2].wrapping_sub(lanes[lane]);
                    }
                }
                let whole = [sums[0][0].wrapping_add(sums[1][0]), sums[0][1].wrapping_add(sums[1][1])];
                let word = |[low, high]: [u32; 2]| {
                    if S::NARROW_SUMS && !moves_signs {
                        low & 0xffff | high << 16
                    } else {
                        low.wrapping_add(high)
                    }
                };
                out.minus_sums = [word(sums[0]), word(sums[1]), word(whole)];
                out.scale = absmax / 127.0;
                out.minus_total = out.scale * whole[0].wrapping_add(whole[1]) as i32 as f32;
            }
        }
    }
}
