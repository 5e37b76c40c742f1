//! How an instruction set multiplies quantised weights by int8 activations. A sub-block's dot product is a
//! sum of one or two terms. Each term is accumulated exactly, in integers, and then scaled once.
//!
//! An instruction set with `NARROW_SUMS` (such as AVX2's `maddubs`) keeps two 16-bit accumulators in a lane,
//! each for half the products. With the zero point subtracted at the start, most terms fit: 16 × 16 × 127 for
//! five bits, 8 × 32 × 127 for six bits in groups of 16, and 16 × 15 × 127 for nibbles with no zero point.
//! The constants of [`Terms`] handle the cases that would overflow.

use std::marker::PhantomData;

use minnow_engine::format::{Quant, QuantShape};

use super::quantize::Int8Activations;
use crate::simd::{ByteCodes, Simd};

pub struct Terms<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: Quant> Terms<S, Q> {
    const SHAPE: QuantShape = Q::SHAPE;
    /// Five-bit values with a minimum are given a zero point, so that they fit, and the minimum compensates
    /// for it.
    pub const ADDS_ZERO_POINT: bool = S::NARROW_SUMS && Self::SHAPE.has_min && Self::SHAPE.value_bits == 5;
    /// Values of seven or eight bits fill the 16-bit accumulators in one dot product, so each is widened to 32 bits at
    /// once.
    const WIDENS_EACH_DOT: bool = S::NARROW_SUMS && Self::SHAPE.value_bits >= 7;
    /// Eight-bit values are multiplied as [`ByteCodes::SignMoved`] describes.
    pub const MOVES_SIGNS: bool =
        Self::SHAPE.value_bits == 8 && matches!(S::BYTE_CODES, ByteCodes::SignMoved);
    /// Eight-bit values are converted to signed bytes, which need no zero point.
    const SIGNS_BYTES: bool = Self::SHAPE.value_bits == 8 && !matches!(S::BYTE_CODES, ByteCodes::Unsigned);

    /// How many terms a sub-block has.
    pub const COUNT: usize = Self::SHAPE.groups();
    /// How many quads a term has.
    pub const QUADS: usize = Self::SHAPE.group_size / 4;
    /// The bytes of one sub-block of a row of activations.
    pub const ACTIVATIONS_BYTES: usize = Int8Activations::<S::Quad>::bytes(Self::MOVES_SIGNS);

    /// The zero point of the operands: 0, or a power of two.
    pub const OFFSET: u32 = if Self::ADDS_ZERO_POINT {
        1 << (Self::SHAPE.value_bits - 1)
    } else if Self::SIGNS_BYTES {
        0
    } else {
        Self::SHAPE.offset()
    };

    /// What is multiplied, given the values.
    #[inline(always)]
    pub fn operands(simd: S, values: S::V) -> S::V {
        if Self::SIGNS_BYTES { simd.xor(values, simd.constant(0x8080_8080)) } else { values }
    }

    /// Shifts values to the zero point of `Q::Unpacked`, the shape whose tile kernel this one shares.
    #[inline(always)]
    pub fn to_unpacked_offset(simd: S, values: S::V) -> S::V {
        match const { (Q::Unpacked::SHAPE.offset() - Q::SHAPE.offset()) * 0x0101_0101 } {
            0 => values,
            difference => simd.add_i32(values, simd.constant(difference)),
        }
    }

    /// Initial accumulators that cancel a term's zero point, so that values can stay unsigned.
    #[inline(always)]
    pub fn start(simd: S, term: usize, input: &Int8Activations<S::Quad>) -> S::V {
        let minus_sum = input.minus_sum(term, Self::QUADS);
        match Self::OFFSET {
            _ if Self::MOVES_SIGNS => simd.splat(minus_sum),
            0 => simd.splat(0),
            offset if Self::WIDENS_EACH_DOT => {
                simd.shl(simd.finish_sums(simd.splat(minus_sum)), offset.trailing_zeros())
            }
            offset => simd.start_sums(minus_sum, offset.trailing_zeros()),
        }
    }

    /// A term's `quad`th quad of activations, and their signs if those are apart.
    ///
    /// # Safety
    /// `input` has [`ACTIVATIONS_BYTES`](Self::ACTIVATIONS_BYTES) bytes.
    #[inline(always)]
    pub unsafe fn activations(
        simd: S,
        input: *const Int8Activations<S::Quad>,
        term: usize,
        quad: usize,
    ) -> [S::Operand; 2] {
        let quad = term * Self::QUADS + quad;
        // SAFETY: the caller's promise.
        unsafe {
            let values = simd.splat_quad(&(*input).quads[quad]);
            [
                values,
                if Self::MOVES_SIGNS {
                    simd.splat_quad(&*input.add(1).cast::<S::Quad>().add(quad))
                } else {
                    values
                },
            ]
        }
    }

    #[inline(always)]
    pub fn dot(simd: S, sums: S::V, codes: S::Operand, [values, signs]: [S::Operand; 2]) -> S::V {
        let [unsigned, signed] =
            if Self::MOVES_SIGNS { [values, simd.xor_operands(codes, signs)] } else { [codes, values] };
        if Self::WIDENS_EACH_DOT {
            simd.add_i32(sums, simd.finish_sums(simd.dot(simd.splat(0), unsigned, signed)))
        } else {
            simd.dot(sums, unsigned, signed)
        }
    }

    /// The sums as floats.
    #[inline(always)]
    pub fn finish(simd: S, sums: S::V) -> S::V {
        simd.to_f32(if Self::WIDENS_EACH_DOT { sums } else { simd.finish_sums(sums) })
    }
}
