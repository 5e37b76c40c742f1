//! How an instruction set multiplies a shape's values: in terms, which are runs of a part that are summed as
//! integers and then scaled once.
//!
//! A narrow dot keeps two 16-bit sums in a lane, each of half the products. With the offset taken off at the
//! start, most terms fit them: 16 × 16 × 127 for five bits, 8 × 32 × 127 for six bits in groups of 16, and
//! 16 × 15 × 127 for nibbles with no offset. The others are borrowed from, widened or split.

use std::marker::PhantomData;

use minnow_engine::format::{Quant, Shape};

use crate::simd::{ByteCodes, Simd};

pub struct Terms<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: Quant> Terms<S, Q> {
    const SHAPE: Shape = Q::SHAPE;
    /// Five bits with a minimum are given an offset, which the minimum pays back.
    pub const BORROWS_OFFSET: bool = S::NARROW_SUMS && Self::SHAPE.has_min && Self::SHAPE.width == 5;
    /// Seven bits fill the narrow sums in one dot, so each dot is widened.
    const WIDENS: bool = S::NARROW_SUMS && Self::SHAPE.width == 7;
    /// Eight bits are a term of high nibbles and then one of low nibbles.
    pub const SPLITS_BYTES: bool = Self::SHAPE.width == 8 && matches!(S::BYTE_CODES, ByteCodes::Nibbles);
    const SIGNS_BYTES: bool = Self::SHAPE.width == 8 && matches!(S::BYTE_CODES, ByteCodes::Signed);

    /// How many terms a part has.
    pub const COUNT: usize = if Self::SPLITS_BYTES { 2 } else { Self::SHAPE.groups() };
    /// How many quads a term has.
    pub const QUADS: usize = Self::SHAPE.group / 4;

    #[inline(always)]
    pub const fn first_quad(term: usize) -> usize {
        if Self::SPLITS_BYTES { 0 } else { term * Self::QUADS }
    }

    /// The operand that stands for zero: 0, or a power of two.
    #[inline(always)]
    pub const fn offset(term: usize) -> u32 {
        if Self::BORROWS_OFFSET {
            1 << (Self::SHAPE.width - 1)
        } else if Self::SPLITS_BYTES && term == 0 {
            Self::SHAPE.offset() >> 4
        } else if Self::SPLITS_BYTES || Self::SIGNS_BYTES {
            0
        } else {
            Self::SHAPE.offset()
        }
    }

    /// What a term multiplies, given the values.
    #[inline(always)]
    pub fn operands(simd: S, term: usize, values: S::V) -> S::V {
        if Self::SPLITS_BYTES {
            simd.and(if term == 0 { simd.shr(values, 4) } else { values }, simd.constant(0x0f0f_0f0f))
        } else if Self::SIGNS_BYTES {
            simd.xor(values, simd.constant(0x8080_8080))
        } else {
            values
        }
    }

    /// Moves values up to the offset of the shape that this one is like.
    #[inline(always)]
    pub fn lifted(simd: S, values: S::V) -> S::V {
        match const { (Q::Like::SHAPE.offset() - Q::SHAPE.offset()) * 0x0101_0101 } {
            0 => values,
            lift => simd.add_i32(values, simd.constant(lift)),
        }
    }

    /// Sums that cancel a term's offset, so that values can stay unsigned. `minus_sum` is that of its activations.
    #[inline(always)]
    pub fn start(simd: S, term: usize, minus_sum: u32) -> S::V {
        match Self::offset(term) {
            0 => simd.splat(0),
            offset if Self::WIDENS => {
                simd.shl(simd.finish_sums(simd.splat(minus_sum)), offset.trailing_zeros())
            }
            offset => simd.start_sums(minus_sum, offset.trailing_zeros()),
        }
    }

    #[inline(always)]
    pub fn dot(simd: S, sums: S::V, codes: S::Operand, activations: S::Operand) -> S::V {
        if Self::WIDENS {
            simd.add_i32(sums, simd.finish_sums(simd.dot(simd.splat(0), codes, activations)))
        } else {
            simd.dot(sums, codes, activations)
        }
    }

    /// The sums as floats.
    #[inline(always)]
    pub fn finish(simd: S, sums: S::V) -> S::V {
        simd.to_f32(if Self::WIDENS { sums } else { simd.finish_sums(sums) })
    }
}
