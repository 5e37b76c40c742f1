//! Where a quantised panel keeps its scales and codes.
//!
//! A panel is a run of blocks. Each field has one value for each of the panel's rows:
//!
//! ```text
//! block = scale [min_scale] part…
//! part  = [factor…] [min_factor] word…
//! ```
//!
//! A block of one part has an f16 scale and no factors. Larger blocks have f32 scales: theirs are often
//! subnormal as f16, which is slow to convert on some processors.

use std::marker::PhantomData;

use minnow_engine::format::{PART, Quant};

use super::{PANEL, codes};
use crate::simd::{ByteCodes, Simd};

/// A run of a part's codes that is summed as integers and then scaled once.
#[derive(Clone, Copy)]
pub struct Term {
    pub first_quad: usize,
    pub quads: usize,
    /// The code that stands for zero.
    pub offset: u32,
}

pub struct Layout<Q>(PhantomData<Q>);

impl<Q: Quant> Layout<Q> {
    const HAS_FACTORS: bool = Q::PARTS > 1;
    const GROUPS: usize = PART / Q::GROUP;
    const SCALES_BYTES: usize = PANEL * if Self::HAS_FACTORS { 4 * (1 + Q::HAS_MIN as usize) } else { 2 };
    const FACTORS_BYTES: usize =
        if Self::HAS_FACTORS { PANEL * (Self::GROUPS + Q::HAS_MIN as usize) } else { 0 };
    const WORD_BYTES: usize = 4 * PANEL;
    const PART_BYTES: usize = Self::FACTORS_BYTES + Q::BITS * Self::WORD_BYTES;
    pub const BLOCK_BYTES: usize = Self::SCALES_BYTES + Q::PARTS * Self::PART_BYTES;

    /// Writes one row's share of a panel's block. Returns whether its scales are finite.
    #[inline(always)]
    pub fn pack(source: &[u8], block: &mut [u8], row: usize) -> bool {
        const { assert!(Self::HAS_FACTORS || !Q::HAS_MIN, "a block of one part has no room for a minimum") };
        let (source, block) = (&source[..Q::BYTES], &mut block[..Self::BLOCK_BYTES]);
        let row = row % PANEL;
        let [scale, min_scale] = Q::scales(source);
        if !Self::HAS_FACTORS {
            block[2 * row..][..2].copy_from_slice(&scale.to_le_bytes());
        } else {
            block[4 * row..][..4].copy_from_slice(&scale.to_f32().to_le_bytes());
            if Q::HAS_MIN {
                block[4 * (PANEL + row)..][..4].copy_from_slice(&min_scale.to_f32().to_le_bytes());
            }
        }
        for (index, out) in block[Self::SCALES_BYTES..].chunks_exact_mut(Self::PART_BYTES).enumerate() {
            let part = Q::part(source, index);
            if Self::HAS_FACTORS {
                for group in 0..Self::GROUPS {
                    out[group * PANEL + row] = part.factors[group] as u8;
                }
                if Q::HAS_MIN {
                    out[Self::GROUPS * PANEL + row] = part.min_factor as u8;
                }
            }
            let words = codes::pack(Q::BITS, part.quads);
            for word in 0..Q::BITS {
                let at = Self::FACTORS_BYTES + word * Self::WORD_BYTES + 4 * row;
                out[at..at + 4].copy_from_slice(&words[word].to_le_bytes());
            }
        }
        scale.is_finite() && min_scale.is_finite()
    }

    const fn splits_bytes<S: Simd>() -> bool {
        Q::BITS == 8 && matches!(S::BYTE_CODES, ByteCodes::Nibbles)
    }

    const fn signs_bytes<S: Simd>() -> bool {
        Q::BITS == 8 && matches!(S::BYTE_CODES, ByteCodes::Signed)
    }

    /// How many terms a part has.
    pub const fn terms<S: Simd>() -> usize {
        if Self::splits_bytes::<S>() { 2 } else { Self::GROUPS }
    }

    /// With its offset taken off at the start, each term's halves fit 16 bits: 16 × 16 × 127 for 5-bit
    /// codes, 8 × 32 × 127 for 6-bit codes in groups of 16, and 16 × 15 × 127 for nibbles with no offset.
    #[inline(always)]
    pub const fn term<S: Simd>(index: usize) -> Term {
        if Self::splits_bytes::<S>() {
            Term { first_quad: 0, quads: 8, offset: if index == 0 { Q::OFFSET >> 4 } else { 0 } }
        } else {
            let offset = if Self::signs_bytes::<S>() { 0 } else { Q::OFFSET };
            Term { first_quad: index * Q::GROUP / 4, quads: Q::GROUP / 4, offset }
        }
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
    /// # Safety
    /// `block` is a packed block that outlives the view, `part` is in it, and so is a vector from `row`.
    #[inline(always)]
    pub unsafe fn new(block: *const u8, part: usize, row: usize) -> Self {
        // SAFETY: the caller's promise.
        let part = unsafe { block.add(Layout::<Q>::SCALES_BYTES + part * Layout::<Q>::PART_BYTES) };
        Self { block, part, row, format: PhantomData }
    }

    /// The codes of a term's `quad`th quad, as the instruction set multiplies them.
    #[inline(always)]
    pub fn codes<S: Simd>(&self, simd: S, term: usize, quad: usize) -> S::V {
        let quad = Layout::<Q>::term::<S>(term).first_quad + quad;
        // SAFETY: promised to `new`.
        let codes = unsafe {
            let words = self.part.add(Layout::<Q>::FACTORS_BYTES + 4 * self.row);
            codes::unpack(simd, Q::BITS, words, Layout::<Q>::WORD_BYTES, quad)
        };
        if Layout::<Q>::splits_bytes::<S>() {
            simd.and(if term == 0 { simd.shr(codes, 4) } else { codes }, simd.constant(0x0f0f_0f0f))
        } else if Layout::<Q>::signs_bytes::<S>() {
            simd.xor(codes, simd.constant(0x8080_8080))
        } else {
            codes
        }
    }

    /// The part's packed words, if its codes are nibbles that share one scale.
    #[inline(always)]
    pub fn nibbles<S: Simd>(&self, simd: S) -> Option<[S::V; 4]> {
        if Q::BITS != 4 || Q::GROUP != PART {
            return None;
        }
        let (mut words, start) = ([simd.splat(0); 4], Layout::<Q>::FACTORS_BYTES + 4 * self.row);
        for index in 0..4 {
            // SAFETY: promised to `new`.
            words[index] = unsafe { simd.load(self.part.add(start + index * Layout::<Q>::WORD_BYTES)) };
        }
        Some(words)
    }

    #[inline(always)]
    pub fn scale<S: Simd>(&self, simd: S, term: usize) -> S::V {
        if Layout::<Q>::HAS_FACTORS {
            return self.scaled_factor(simd, 0, term);
        }
        // SAFETY: promised to `new`.
        let scale = unsafe { simd.load_f16(self.block.add(2 * self.row)) };
        if Layout::<Q>::splits_bytes::<S>() && term == 0 {
            simd.mul(scale, simd.splat_f32(16.0))
        } else {
            scale
        }
    }

    /// What is subtracted from each weight. Zero, and unused, in formats that have no minimum.
    #[inline(always)]
    pub fn min<S: Simd>(&self, simd: S) -> S::V {
        if Q::HAS_MIN { self.scaled_factor(simd, 1, Layout::<Q>::GROUPS) } else { simd.splat(0) }
    }

    #[inline(always)]
    fn scaled_factor<S: Simd>(&self, simd: S, scale: usize, factor: usize) -> S::V {
        // SAFETY: promised to `new`; the callers ask only for fields that the format has.
        unsafe {
            let scale = simd.load(self.block.add(4 * (scale * PANEL + self.row)));
            simd.mul(scale, simd.to_f32(simd.load_i8(self.part.add(factor * PANEL + self.row))))
        }
    }
}
