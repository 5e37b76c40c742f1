//! Where a quantised panel keeps its scales and codes.
//!
//! A panel is a run of blocks. Each field has one value for each of the panel's rows:
//!
//! ```text
//! block = scale [min_scale] part…
//! part  = [factor…] [min_factor] word…
//! ```
//!
//! A block of one part has 16-bit scales and no factors. Larger blocks have f32 scales: theirs are often
//! subnormal as f16, which is slow to convert on some processors. Where each half of a part has a minimum,
//! its factor is the high nibble of the other's byte.

use std::{array, marker::PhantomData};

use minnow_engine::format::{Blocks, Format, PART, Part, Quant, Scales, Shape};

use super::{PANEL, codes, terms::Terms};
use crate::simd::Simd;

const WORD_BYTES: usize = 4 * PANEL;

#[derive(Clone, Copy)]
pub struct Layout {
    scales_bytes: usize,
    factors_bytes: usize,
    part_bytes: usize,
    pub block_bytes: usize,
}

impl Layout {
    #[inline(always)]
    pub const fn of(shape: Shape) -> Self {
        let (scale_bytes, factors) = if shape.has_factors() {
            (4, shape.groups() + (shape.has_min && !shape.splits_min()) as usize)
        } else {
            (2, 0)
        };
        let (scales_bytes, factors_bytes) =
            (PANEL * scale_bytes * (1 + shape.has_min as usize), PANEL * factors);
        let part_bytes = factors_bytes + shape.bits * WORD_BYTES;
        Self {
            scales_bytes,
            factors_bytes,
            part_bytes,
            block_bytes: scales_bytes + shape.parts() * part_bytes,
        }
    }
}

/// Writes a row of the file into a panel. Returns whether its scales are finite.
pub fn pack_row<B: Blocks>(source: &[u8], panel: &mut [u8], row: usize) -> bool {
    const { assert!(Layout::of(B::FORMAT.shape).block_bytes <= PANEL * B::FORMAT.shape.loaded_bytes()) };
    let (format, shape, layout) = (B::FORMAT, B::Quant::SHAPE, const { Layout::of(B::Quant::SHAPE) });
    let (row, mut finite) = (row % PANEL, true);
    for (source, block) in source.chunks_exact(format.bytes).zip(panel.chunks_exact_mut(layout.block_bytes)) {
        let shorts = format.short_scales(source);
        finite &= format.are_finite(shorts);
        for which in 0..1 + usize::from(shape.has_min) {
            let at = which * PANEL + row;
            if shape.has_factors() {
                block[4 * at..][..4].copy_from_slice(&format.widen(shorts[which]).to_le_bytes());
            } else {
                block[2 * at..][..2].copy_from_slice(&shorts[which].to_le_bytes());
            }
        }
        for index in 0..shape.parts() {
            let out = &mut block[layout.scales_bytes + index * layout.part_bytes..][..layout.part_bytes];
            let part = (B::FORMAT.part)(source, index);
            for (field, factor) in part.factor_bytes(shape).into_iter().enumerate() {
                if field * PANEL < layout.factors_bytes {
                    out[field * PANEL + row] = factor;
                }
            }
            let words = codes::pack(shape.bits, part.quads);
            for word in 0..shape.bits {
                let at = layout.factors_bytes + word * WORD_BYTES + 4 * row;
                out[at..at + 4].copy_from_slice(&words[word].to_le_bytes());
            }
        }
    }
    finite
}

/// Decodes one row of a panel. A token needs only one, so a single scalar routine serves every shape.
#[inline(never)]
pub fn decode_row(format: &Format, panel: &[u8], row: usize, out: &mut [f32]) {
    let (shape, layout) = (format.shape, Layout::of(format.shape));
    let blocks = out.as_chunks_mut::<PART>().0.chunks_mut(shape.parts());
    for (parts, block) in blocks.zip(panel.chunks_exact(layout.block_bytes)) {
        let fields = [row, if shape.has_min { PANEL + row } else { row }];
        let mut scales = if shape.has_factors() {
            fields.map(|at| f32::from_le_bytes(block.as_chunks().0[at]))
        } else {
            fields.map(|at| format.widen(u16::from_le_bytes(block.as_chunks().0[at])))
        };
        if !shape.has_min {
            scales[1] = 0.0;
        }
        for (out, packed) in
            parts.iter_mut().zip(block[layout.scales_bytes..].chunks_exact(layout.part_bytes))
        {
            let (factors, words) = packed.split_at(layout.factors_bytes);
            let mut part = Part::plain(codes::unpack_lane(shape.bits, &words.as_chunks().0[row..], PANEL));
            if shape.has_factors() {
                part.set_factors(
                    shape,
                    array::from_fn(|field| factors[(field * PANEL + row) % factors.len()]),
                );
            }
            format.decode_part(&part, scales, out);
        }
    }
}

/// For each term, the operands that a format's table gives for each code.
pub struct Tables<S: Simd>([S::V; 2]);

impl<S: Simd> Tables<S> {
    #[inline(always)]
    pub fn new<Q: Quant>(simd: S, table: &[u8; 16]) -> Self {
        let values = if Q::SHAPE.has_table() { simd.splat_table(table) } else { simd.splat(0) };
        Self([Terms::<S, Q>::operands(simd, 0, values), Terms::<S, Q>::operands(simd, 1, values)])
    }
}

/// One part of a panel, for the vector of rows from `row`.
pub struct PartView<Q> {
    block: *const u8,
    part: *const u8,
    row: usize,
    format: PhantomData<Q>,
}

impl<Q: Quant> PartView<Q> {
    const SHAPE: Shape = Q::SHAPE;
    const LAYOUT: Layout = Layout::of(Q::SHAPE);

    /// # Safety
    /// `block` is a packed block that outlives the view, `part` is in it, and so is a vector from `row`.
    #[inline(always)]
    pub unsafe fn new(block: *const u8, part: usize, row: usize) -> Self {
        // SAFETY: the caller's promise.
        let part = unsafe { block.add(Self::LAYOUT.scales_bytes + part * Self::LAYOUT.part_bytes) };
        Self { block, part, row, format: PhantomData }
    }

    /// A term's `quad`th quad, as the instruction set multiplies it.
    #[inline(always)]
    pub fn codes<S: Simd>(&self, simd: S, tables: &Tables<S>, term: usize, quad: usize) -> S::V {
        let quad = Terms::<S, Q>::first_quad(term) + quad;
        // SAFETY: promised to `new`.
        let codes = unsafe {
            let words = self.part.add(Self::LAYOUT.factors_bytes + 4 * self.row);
            codes::unpack(simd, Self::SHAPE.bits, words, WORD_BYTES, quad)
        };
        if const { Self::SHAPE.has_table() } {
            simd.look_up(tables.0[term], codes)
        } else {
            Terms::<S, Q>::operands(simd, term, codes)
        }
    }

    /// The part's packed words, if its values are nibbles that share one scale.
    #[inline(always)]
    pub fn nibbles<S: Simd>(&self, simd: S) -> Option<[S::V; 4]> {
        if const { Self::SHAPE.bits != 4 || Self::SHAPE.has_table() || Self::SHAPE.group != PART } {
            return None;
        }
        let (mut words, start) = ([simd.splat(0); 4], Self::LAYOUT.factors_bytes + 4 * self.row);
        for index in 0..4 {
            // SAFETY: promised to `new`.
            words[index] = unsafe { simd.load(self.part.add(start + index * WORD_BYTES)) };
        }
        Some(words)
    }

    /// A term's scale, and what is subtracted from each of its weights. That is zero, and unused, in shapes
    /// that have no minimum.
    #[inline(always)]
    pub fn scales<S: Simd>(&self, simd: S, term: usize) -> [S::V; 2] {
        let splits_bytes = Terms::<S, Q>::SPLITS_BYTES;
        let group = if splits_bytes { 0 } else { term };
        let mut scale = self.scale(simd, 0, group);
        let mut min = if const { Self::SHAPE.has_min } { self.scale(simd, 1, group) } else { simd.splat(0) };
        if splits_bytes && term == 0 {
            scale = simd.mul(scale, simd.splat_f32(16.0));
        }
        if Terms::<S, Q>::BORROWS_OFFSET {
            let minus_offset = -(Terms::<S, Q>::offset(term) as f32);
            min = simd.mul_add(scale, simd.constant(minus_offset.to_bits()), min);
        }
        [scale, min]
    }

    /// Scale 0 is the scale, and 1 the minimum.
    #[inline(always)]
    fn scale<S: Simd>(&self, simd: S, which: usize, group: usize) -> S::V {
        let at = which * PANEL + self.row;
        // SAFETY: promised to `new`; the caller asks only for fields that the shape has.
        unsafe {
            if const { matches!(Self::SHAPE.scales, Scales::Half) } {
                return simd.load_f16(self.block.add(2 * at));
            } else if const { matches!(Self::SHAPE.scales, Scales::Brain) } {
                return simd.shl(simd.load_i16(self.block.add(2 * at)), 16);
            }
            let factor = if const { Self::SHAPE.splits_min() } {
                let both = simd.load_i8(self.part.add(group * PANEL + self.row));
                simd.and(if which == 0 { both } else { simd.shr(both, 4) }, simd.constant(0xf))
            } else {
                simd.load_i8(self.part.add((group + which) * PANEL + self.row))
            };
            simd.mul(simd.load(self.block.add(4 * at)), simd.to_f32(factor))
        }
    }
}
