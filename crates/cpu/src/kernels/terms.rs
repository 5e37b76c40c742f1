//! How an instruction set multiplies quantised weights by int8 activations. A sub-block's dot product is a
//! sum of one or two terms. Each term is accumulated exactly, in integers, and then scaled once.
//!
//! An instruction set with `NARROW_SUMS` (such as AVX2's `maddubs`) keeps two 16-bit accumulators in a lane,
//! each for half the products. With the zero point subtracted at the start, most terms fit: 16 × 16 × 127 for
//! five bits, 8 × 32 × 127 for six bits in groups of 16, and 16 × 15 × 127 for nibbles with no zero point.
//! The constants of [`Terms`] handle the cases that would overflow.

use std::marker::PhantomData;

use minnow_engine::format::{Quant, QuantShape};

use crate::simd::{ByteCodes, Simd};

pub struct Terms<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: Quant> Terms<S, Q> {
    const SHAPE: QuantShape = Q::SHAPE;
    /// Five-bit values with a minimum are given a zero point, so that they fit, and the minimum compensates
    /// for it.
    pub const ADDS_ZERO_POINT: bool = S::NARROW_SUMS && Self::SHAPE.has_min && Self::SHAPE.value_bits == 5;
    /// Seven-bit values fill the 16-bit accumulators in one dot product, so each is widened to 32 bits at
    /// once.
    const WIDENS_EACH_DOT: bool = S::NARROW_SUMS && Self::SHAPE.value_bits == 7;
    /// Eight-bit values are split into a term of high nibbles and a term of low nibbles.
    pub const SPLITS_BYTES: bool = Self::SHAPE.value_bits == 8 && matches!(S::BYTE_CODES, ByteCodes::Nibbles);
    /// Eight-bit values are converted to signed bytes, which need no zero point.
    const SIGNS_BYTES: bool = Self::SHAPE.value_bits == 8 && matches!(S::BYTE_CODES, ByteCodes::Signed);

    /// How many terms a sub-block has.
    pub const COUNT: usize = if Self::SPLITS_BYTES { 2 } else { Self::SHAPE.groups() };
    /// How many quads a term has.
    pub const QUADS: usize = Self::SHAPE.group_size / 4;

    #[inline(always)]
    pub const fn first_quad(term: usize) -> usize {
        if Self::SPLITS_BYTES { 0 } else { term * Self::QUADS }
    }

    /// The zero point of a term's operands: 0, or a power of two.
    #[inline(always)]
    pub const fn offset(term: usize) -> u32 {
        if Self::ADDS_ZERO_POINT {
            1 << (Self::SHAPE.value_bits - 1)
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

    /// Shifts values to the zero point of `Q::Unpacked`, the shape whose tile kernel this one shares.
    #[inline(always)]
    pub fn to_unpacked_offset(simd: S, values: S::V) -> S::V {
        match const { (Q::Unpacked::SHAPE.offset() - Q::SHAPE.offset()) * 0x0101_0101 } {
            0 => values,
            difference => simd.add_i32(values, simd.constant(difference)),
        }
    }

    /// Initial accumulators that cancel a term's zero point, so that values can stay unsigned. `minus_sum` is
    /// minus the sum of its activations.
    #[inline(always)]
    pub fn start(simd: S, term: usize, minus_sum: u32) -> S::V {
        match Self::offset(term) {
            0 => simd.splat(0),
            offset if Self::WIDENS_EACH_DOT => {
                simd.shl(simd.finish_sums(simd.splat(minus_sum)), offset.trailing_zeros())
            }
            offset => simd.start_sums(minus_sum, offset.trailing_zeros()),
        }
    }

    #[inline(always)]
    pub fn dot(simd: S, sums: S::V, codes: S::Operand, activations: S::Operand) -> S::V {
        if Self::WIDENS_EACH_DOT {
            simd.add_i32(sums, simd.finish_sums(simd.dot(simd.splat(0), codes, activations)))
        } else {
            simd.dot(sums, codes, activations)
        }
    }

    /// The sums as floats.
    #[inline(always)]
    pub fn finish(simd: S, sums: S::V) -> S::V {
        simd.to_f32(if Self::WIDENS_EACH_DOT { sums } else { simd.finish_sums(sums) })
    }
}
