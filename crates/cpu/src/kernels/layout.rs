//! The memory layout of a quantised panel: packing it from a GGUF row, and reading its scales and codes.
//!
//! A panel is a run of blocks. Each field has one value for each of the panel's `PANEL` rows:
//!
//! ```text
//! block     = scale [min_scale] sub_block…
//! sub_block = [sub_scale…] [sub_min] word…
//! ```
//!
//! Blocks of 256 weights have f32 scales, because those of K-quants are often subnormal as f16, which is slow
//! to convert on some processors. Smaller blocks have 16-bit scales and no sub-scales, except that NVFP4 has
//! only sub-scales. Where each half of a sub-block has a minimum (Q2_K), the sub-min is the high nibble of the
//! sub-scale's byte. For a shape that is multiplied by [`lookup`], bit planes take the place of the words.

use std::{array, marker::PhantomData};

use minnow_engine::format::{BlockFormat, Format, Quant, QuantShape, SUB_BLOCK, ScaleKind, SubBlock};

use super::{PANEL, bit_packing, lookup, terms::Terms};
use crate::simd::Simd;

const WORD_BYTES: usize = 4 * PANEL;

#[derive(Clone, Copy)]
pub struct Layout {
    pub scales_bytes: usize,
    sub_scales_bytes: usize,
    pub sub_block_bytes: usize,
    pub block_bytes: usize,
}

impl Layout {
    #[inline(always)]
    pub const fn of(shape: QuantShape) -> Self {
        let sub_scales = if shape.has_sub_scale_bytes() {
            shape.groups() + (shape.has_min && !shape.has_min_per_half()) as usize
        } else {
            0
        };
        let scales_bytes = PANEL * shape.loaded_scale_bytes() * (1 + shape.has_min as usize);
        let sub_scales_bytes = PANEL * sub_scales;
        let sub_block_bytes = sub_scales_bytes + shape.bits * WORD_BYTES;
        Self {
            scales_bytes,
            sub_scales_bytes,
            sub_block_bytes,
            block_bytes: scales_bytes + shape.sub_blocks() * sub_block_bytes,
        }
    }
}

/// Packs a GGUF row into a panel. Returns whether its scales are finite.
pub fn pack_row<B: BlockFormat>(source: &[u8], panel: &mut [u8], row: usize) -> bool {
    const { assert!(Layout::of(B::FORMAT.shape).block_bytes <= PANEL * B::FORMAT.shape.loaded_bytes()) };
    let format = B::FORMAT;
    let shape = B::Quant::SHAPE;
    let layout = const { Layout::of(B::Quant::SHAPE) };
    let row = row % PANEL;
    let mut finite = true;
    for (source, block) in source.chunks_exact(format.bytes).zip(panel.chunks_exact_mut(layout.block_bytes)) {
        let scale_bits = format.scale_bits(source);
        finite &= format.are_finite(scale_bits);
        for which in 0..1 + usize::from(shape.has_min) {
            let at = which * PANEL + row;
            match shape.loaded_scale_bytes() {
                4 => block[4 * at..][..4]
                    .copy_from_slice(&format.scale_to_f32(scale_bits[which]).to_le_bytes()),
                2 => block[2 * at..][..2].copy_from_slice(&scale_bits[which].to_le_bytes()),
                _ => {}
            }
        }
        for index in 0..shape.sub_blocks() {
            let out =
                &mut block[layout.scales_bytes + index * layout.sub_block_bytes..][..layout.sub_block_bytes];
            let sub_block = (B::FORMAT.unpack)(source, index);
            for (field, sub_scale) in sub_block.sub_scale_bytes(shape).into_iter().enumerate() {
                if field * PANEL < layout.sub_scales_bytes {
                    out[field * PANEL + row] = sub_scale;
                }
            }
            if const { lookup::is_used_for(B::Quant::SHAPE) } {
                lookup::pack(sub_block.codes, out, row);
                continue;
            }
            let words = bit_packing::pack(shape.bits, sub_block.codes);
            for word in 0..shape.bits {
                let at = layout.sub_scales_bytes + word * WORD_BYTES + 4 * row;
                out[at..at + 4].copy_from_slice(&words[word].to_le_bytes());
            }
        }
    }
    finite
}

/// Dequantises one row of a panel. An embedding lookup needs only one row a token, so a single scalar routine
/// serves every shape.
#[inline(never)]
pub fn decode_row(format: &Format, panel: &[u8], row: usize, out: &mut [f32]) {
    let shape = format.shape;
    let layout = Layout::of(format.shape);
    let blocks = out.as_chunks_mut::<SUB_BLOCK>().0.chunks_mut(shape.sub_blocks());
    for (sub_blocks, block) in blocks.zip(panel.chunks_exact(layout.block_bytes)) {
        let fields = [row, if shape.has_min { PANEL + row } else { row }];
        let mut scales = match shape.loaded_scale_bytes() {
            4 => fields.map(|at| f32::from_le_bytes(block.as_chunks().0[at])),
            2 => fields.map(|at| format.scale_to_f32(u16::from_le_bytes(block.as_chunks().0[at]))),
            _ => [1.0; 2],
        };
        if !shape.has_min {
            scales[1] = 0.0;
        }
        for (out, packed) in
            sub_blocks.iter_mut().zip(block[layout.scales_bytes..].chunks_exact(layout.sub_block_bytes))
        {
            let (sub_scales, words) = packed.split_at(layout.sub_scales_bytes);
            let mut sub_block = SubBlock::plain(if lookup::is_used_for(shape) {
                lookup::unpack_row(words, row)
            } else {
                bit_packing::unpack_lane(shape.bits, &words.as_chunks().0[row..], PANEL)
            });
            if shape.has_sub_scale_bytes() {
                sub_block.set_sub_scales(
                    shape,
                    array::from_fn(|field| sub_scales[(field * PANEL + row) % sub_scales.len()]),
                );
            }
            format.decode_sub_block(&sub_block, scales, out);
        }
    }
}

/// The format's lookup table (as in IQ4_NL), from a code to the operand that is multiplied.
pub struct Table<S: Simd>(S::V);

impl<S: Simd> Table<S> {
    #[inline(always)]
    pub fn new<Q: Quant>(simd: S, table: &[u8; 16]) -> Self {
        let values = if Q::SHAPE.has_table() { simd.splat_table(table) } else { simd.splat(0) };
        Self(Terms::<S, Q>::operands(simd, values))
    }
}

/// One sub-block of a panel, for the `LANES` rows that start at `row`.
pub struct SubBlockView<Q> {
    block: *const u8,
    sub_block: *const u8,
    row: usize,
    format: PhantomData<Q>,
}

impl<Q: Quant> SubBlockView<Q> {
    const SHAPE: QuantShape = Q::SHAPE;
    const LAYOUT: Layout = Layout::of(Q::SHAPE);

    /// # Safety
    /// `block` is a packed block that outlives the view, `sub_block` is in it, and so is a vector from `row`.
    #[inline(always)]
    pub unsafe fn new(block: *const u8, sub_block: usize, row: usize) -> Self {
        // SAFETY: the caller's promise.
        let sub_block =
            unsafe { block.add(Self::LAYOUT.scales_bytes + sub_block * Self::LAYOUT.sub_block_bytes) };
        Self { block, sub_block, row, format: PhantomData }
    }

    /// A term's `quad`th quad, as the instruction set multiplies it.
    #[inline(always)]
    pub fn codes<S: Simd>(&self, simd: S, table: &Table<S>, term: usize, quad: usize) -> S::V {
        let quad = term * Terms::<S, Q>::QUADS + quad;
        #[cfg(target_arch = "wasm32")]
        if const { lookup::is_used_for(Q::SHAPE) } {
            // SAFETY: promised to `new`.
            return unsafe { lookup::unpack::<S, Q>(simd, self.sub_block.add(self.row), quad) };
        }
        // SAFETY: promised to `new`.
        let codes = unsafe {
            let words = self.sub_block.add(Self::LAYOUT.sub_scales_bytes + 4 * self.row);
            bit_packing::unpack(simd, Self::SHAPE.bits, words, WORD_BYTES, quad)
        };
        if const { Self::SHAPE.has_table() } {
            simd.look_up(table.0, codes)
        } else {
            Terms::<S, Q>::operands(simd, codes)
        }
    }

    /// The sub-block's packed words, if its values have `BITS` bits and share one scale.
    #[inline(always)]
    pub fn words<S: Simd, const BITS: usize>(&self, simd: S) -> Option<[S::V; BITS]> {
        if const { Self::SHAPE.bits != BITS || Self::SHAPE.has_table() || Self::SHAPE.group_size != SUB_BLOCK }
        {
            return None;
        }
        let mut words = [simd.splat(0); BITS];
        let start = Self::LAYOUT.sub_scales_bytes + 4 * self.row;
        for index in 0..BITS {
            // SAFETY: promised to `new`.
            words[index] = unsafe { simd.load(self.sub_block.add(start + index * WORD_BYTES)) };
        }
        Some(words)
    }

    /// A term's scale, and what is subtracted from each of its weights. That is zero, and unused, in shapes
    /// that have no minimum.
    #[inline(always)]
    pub fn scales<S: Simd>(&self, simd: S, term: usize) -> [S::V; 2] {
        let scale = self.scale(simd, 0, term);
        let mut min = if const { Self::SHAPE.has_min } { self.scale(simd, 1, term) } else { simd.splat(0) };
        if Terms::<S, Q>::ADDS_ZERO_POINT {
            let minus_offset = -(Terms::<S, Q>::OFFSET as f32);
            min = simd.mul_add(scale, simd.constant(minus_offset.to_bits()), min);
        }
        [scale, min]
    }

    /// `which` is 0 for the scale, and 1 for the minimum.
    #[inline(always)]
    fn scale<S: Simd>(&self, simd: S, which: usize, group: usize) -> S::V {
        let at = which * PANEL + self.row;
        // SAFETY: promised to `new`; the caller asks only for fields that the shape has.
        unsafe {
            if const { matches!(Self::SHAPE.scales, ScaleKind::F16) } {
                return if const { Self::SHAPE.loaded_scale_bytes() == 4 } {
                    simd.load(self.block.add(4 * at))
                } else {
                    simd.load_f16(self.block.add(2 * at))
                };
            } else if const { matches!(Self::SHAPE.scales, ScaleKind::BF16) } {
                return simd.shl(simd.load_i16(self.block.add(2 * at)), 16);
            } else if const { matches!(Self::SHAPE.scales, ScaleKind::Float8) } {
                // As in `load_f16`.
                let bytes = simd.shl(simd.load_i8(self.sub_block.add(group * PANEL + self.row)), 24);
                return simd.mul(simd.shr(bytes, 4), simd.constant((127 + 112) << 23));
            }
            let sub_scale = if const { Self::SHAPE.has_min_per_half() } {
                let both = simd.load_i8(self.sub_block.add(group * PANEL + self.row));
                simd.and(if which == 0 { both } else { simd.shr(both, 4) }, simd.constant(0xf))
            } else {
                simd.load_i8(self.sub_block.add((group + which) * PANEL + self.row))
            };
            simd.mul(simd.load(self.block.add(4 * at)), simd.to_f32(sub_scale))
        }
    }
}
