//! The lookup kernels. They are for 16-byte vectors alone, so they use wasm's instructions directly.
//!
//! A sum of four activations has ten bits, and a swizzle looks up bytes. So each sum is split into two digits
//! in base 32, each from −16 to 15, and the eight quads of a sub-block then add up exactly in bytes.

use std::{arch::wasm32::*, hint::black_box, mem::transmute_copy, ops::Range};

use minnow_engine::format::{Quant, QuantShape};

use super::{PLANE_BYTES, TABLES_BYTES};
use crate::{
    kernels::{
        PANEL,
        layout::{Layout, SubBlockView},
        quant_matmul::{MatVec, STREAMS},
        quantize::Int8Activations,
    },
    simd::{Kernel, Simd},
};

/// The tables for one sub-block of activations.
#[repr(C)]
struct Tables {
    /// For each quad, the low and the high digit of each of its 16 sums. The low one is stored 16 too small.
    digits: [[v128; 2]; 8],
    scale: f32,
    /// For 1-bit and for 2-bit codes, the initial sum that makes up for that, and cancels the zero point.
    starts: [i16; 2],
}

const _: () = assert!(size_of::<Tables>() == TABLES_BYTES);

/// Converts between `v128` and the `Simd::V` that it is in every wasm instruction set.
#[inline(always)]
fn cast<From, To>(vector: From) -> To {
    const { assert!(size_of::<From>() == size_of::<v128>() && size_of::<To>() == size_of::<v128>()) };
    // SAFETY: both are `v128`.
    unsafe { transmute_copy(&vector) }
}

/// Builds the tables for some sub-blocks of activations. `input` has those, in the usual form, and `out` is
/// aligned and has room for their tables.
pub struct BuildTables {
    pub input: *const u8,
    pub sub_blocks: Range<usize>,
    pub out: *mut u8,
}

impl Kernel for BuildTables {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        // Entry i of a table is the quad's dot product with the bits of i.
        let first_four = u32x4(0x0000, 0x0001, 0x0100, 0x0101);
        let bits =
            black_box([0, 1 << 16, 1 << 24, 0x0101 << 16].map(|high| v128_or(first_four, u32x4_splat(high))));
        let [low_bits, bias] = black_box([i16x8_splat(31), i8x16_splat(16)]);
        for (index, sub_block) in self.sub_blocks.enumerate() {
            // SAFETY: the caller's promise.
            let (input, tables) = unsafe {
                (
                    &*self.input.cast::<Int8Activations<S::Quad>>().add(sub_block),
                    &mut *self.out.cast::<Tables>().add(index),
                )
            };
            let mut totals = i16x8_splat(0);
            for (quad, digits) in input.quads.iter().zip(&mut tables.digits) {
                let mut sums = [totals; 4];
                unroll!(4, four in 4 => {
                    let products = simd.dot(simd.splat(0), simd.codes(cast(bits[four])), simd.splat_quad(quad));
                    sums[four] = cast(simd.finish_sums(products));
                });
                let [first, last] =
                    [i16x8_narrow_i32x4(sums[0], sums[1]), i16x8_narrow_i32x4(sums[2], sums[3])];
                *digits = [
                    i8x16_sub(i8x16_narrow_i16x8(v128_and(first, low_bits), v128_and(last, low_bits)), bias),
                    i8x16_narrow_i16x8(i16x8_shr(first, 5), i16x8_shr(last, 5)),
                ];
                totals = i16x8_add(totals, last);
            }
            // A 1-bit code counts twice. The planes of a 2-bit one count once and twice.
            let total = i16x8_extract_lane::<7>(totals);
            tables.starts = [2 * 8 * 16 - total, 3 * 8 * 16 - total];
            tables.scale = input.scale;
        }
    }
}

/// Joins a plane's digits into 16-bit sums, times 2 to the `shift`: of the panel's first eight rows, and of its
/// last eight.
#[inline(always)]
fn join_digits<S: Simd>(simd: S, [low, high]: [v128; 2], shift: u32) -> [v128; 2] {
    if const { cfg!(feature = "relaxed") } {
        let places = cast(simd.constant(0x2001_2001 << shift));
        let first = i8x16_shuffle::<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>(low, high);
        let last = i8x16_shuffle::<8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31>(low, high);
        return [i16x8_relaxed_dot_i8x16_i7x16(first, places), i16x8_relaxed_dot_i8x16_i7x16(last, places)];
    }
    let join = |low, high| i16x8_add(i16x8_shl(low, shift), i16x8_shl(high, 5 + shift));
    [
        join(i16x8_extend_low_i8x16(low), i16x8_extend_low_i8x16(high)),
        join(i16x8_extend_high_i8x16(low), i16x8_extend_high_i8x16(high)),
    ]
}

/// The [`MatVec`] of a shape in bit planes. It gets the same integers as the other kernels, and scales and adds
/// them in the same way.
///
/// # Safety
/// As [`MatVec`] states.
#[inline(always)]
pub unsafe fn matvec<S: Simd, Q: Quant>(simd: S, work: MatVec) {
    let layout = const { Layout::of(Q::SHAPE) };
    let nibble = cast(simd.constant(0x0f0f_0f0f));
    let ones = simd.ones_to_keep_order();
    // Hidden from the compiler, which would unroll the loop.
    let sub_blocks = black_box(Q::SHAPE.sub_blocks());
    let mut all_totals = [[simd.splat(0); 4]; STREAMS];
    let all_totals = &mut all_totals[..work.panels];
    // SAFETY: the pointers walk the caller's panels, tables and outputs.
    unsafe {
        for index in 0..work.blocks {
            for (stream, stored) in all_totals.iter_mut().enumerate() {
                let block =
                    work.first.add((stream * work.panel_step * work.blocks + index) * layout.block_bytes);
                let mut totals = *stored;
                let mut scales = totals;
                unroll!(4, vector in 4 => {
                    [scales[vector], _] = SubBlockView::<Q>::new(block, 0, 4 * vector).scales(simd, 0);
                });
                let mut planes = block.add(layout.scales_bytes);
                let mut tables = work.input_tables.cast::<Tables>().add(index * Q::SHAPE.sub_blocks());
                for _ in 0..sub_blocks {
                    let mut digits = [[i8x16_splat(0); 2]; 2];
                    unroll!(4, pair in 4 => if pair == 0 || ones >> pair & 1 == 1 {
                        unroll!(2, plane in planes_of(Q::SHAPE) => {
                            let bits = v128_load(planes.add(plane * PLANE_BYTES + pair * PANEL).cast());
                            let indexes = [v128_and(bits, nibble), v128_and(u32x4_shr(bits, 4), nibble)];
                            unroll!(2, quad in 2 => unroll!(2, digit in 2 => {
                                let table = cast((*tables).digits[2 * pair + quad][digit]);
                                let found = cast(simd.look_up(table, cast(indexes[quad])));
                                digits[plane][digit] = i8x16_add(digits[plane][digit], found);
                            }));
                        });
                    });
                    let mut sums = [i16x8_splat((*tables).starts[planes_of(Q::SHAPE) - 1]); 2];
                    unroll!(2, plane in planes_of(Q::SHAPE) => {
                        let joined = join_digits(simd, digits[plane], (plane + 2 - planes_of(Q::SHAPE)) as u32);
                        sums = [i16x8_add(sums[0], joined[0]), i16x8_add(sums[1], joined[1])];
                    });
                    let input_scale = simd.splat_f32((*tables).scale);
                    unroll!(4, vector in 4 => {
                        let eight = sums[vector / 2];
                        let four = [i32x4_extend_low_i16x8(eight), i32x4_extend_high_i16x8(eight)][vector % 2];
                        let scale = simd.mul(scales[vector], input_scale);
                        totals[vector] = simd.mul_add(simd.to_f32(cast(four)), scale, totals[vector]);
                    });
                    planes = planes.add(layout.sub_block_bytes);
                    tables = tables.add(1);
                }
                *stored = totals;
            }
        }
        for (stream, totals) in all_totals.iter().enumerate() {
            work.out.add(stream * work.panel_step * PANEL).cast::<[S::V; 4]>().write_unaligned(*totals);
        }
    }
}

/// Unpacks the values of one quad for four rows, whose bytes in the first plane start at `rows`. This is for
/// prefill, which multiplies by dot products.
///
/// # Safety
/// The rows are inside a packed sub-block.
#[inline(always)]
pub unsafe fn unpack<S: Simd, Q: Quant>(simd: S, rows: *const u8, quad: usize) -> S::V {
    // Byte i of a lane keeps bit i of its row's nibble.
    let own_bits = cast(simd.constant(if quad.is_multiple_of(2) { 0x0804_0201 } else { 0x8040_2010 }));
    let mut values = i8x16_splat(0);
    unroll!(2, plane in planes_of(Q::SHAPE) => {
        // SAFETY: the caller's promise.
        let bytes = unsafe { v128_load32_zero(rows.add(plane * PLANE_BYTES + quad / 2 * PANEL).cast()) };
        let pairs = i8x16_shuffle::<0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7>(bytes, bytes);
        let fours = i16x8_shuffle::<0, 0, 1, 1, 2, 2, 3, 3>(pairs, pairs);
        let is_set = i8x16_eq(v128_and(fours, own_bits), own_bits);
        let place = simd.constant(0x0101_0101 << (plane + 2 - planes_of(Q::SHAPE)));
        values = v128_or(values, v128_and(is_set, cast(place)));
    });
    cast(values)
}

/// A shape's planes. The kernels are compiled for the shapes that never run them too, so this has a bound.
const fn planes_of(shape: QuantShape) -> usize {
    if shape.bits == 1 { 1 } else { 2 }
}
