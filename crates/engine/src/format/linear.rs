//! Unpackers for the formats whose levels are evenly spaced: the legacy quants, the K-quants, and the binary
//! and ternary types. Each comment lists a block's fields in order, where `d` is the f16 scale and `dmin` that
//! of the minimums, as in ggml.

use core::array;

use super::blocks::{NIBBLES, SubBlock, split_nibbles, spread_bits, words_at};

const LOW_TWO_BITS: u32 = 0x0303_0303;
const LOW_BITS: u32 = 0x0101_0101;

/// Q4_0, Q4_1, IQ4_NL and MXFP4: `AT` bytes of scales, then 32 4-bit codes.
#[inline]
pub fn nibbles<const AT: usize>(block: &[u8], _: usize) -> SubBlock {
    SubBlock::plain(split_nibbles(block, AT))
}

/// Q5_0 and Q5_1: `AT` bytes of scales, 32 high bits, then 32 low nibbles.
#[inline]
pub fn five_bits<const AT: usize>(block: &[u8], _: usize) -> SubBlock {
    let [fifth_bits] = words_at(block, AT);
    let low = split_nibbles(block, AT + 4);
    SubBlock::plain(array::from_fn(|quad| low[quad] | spread_bits(fifth_bits, quad) << 4))
}

/// `d`, then 32 signed bytes.
#[inline]
pub fn q8_0(block: &[u8], _: usize) -> SubBlock {
    SubBlock::plain(words_at(block, 2).map(|word| word ^ 0x8080_8080))
}

/// Reads sub-block `index` from a bit plane at byte `at`, which has `bits` bits for each weight. Each 32
/// bytes hold `8 / bits` sub-blocks, the first in the lowest bits.
#[inline(always)]
fn bit_plane(block: &[u8], at: usize, index: usize, bits: usize) -> [u32; 8] {
    let per_byte = 8 / bits;
    let mask = [LOW_BITS, LOW_TWO_BITS, NIBBLES][bits / 2];
    words_at(block, at + index / per_byte * 32).map(|word| (word >> (index % per_byte * bits)) & mask)
}

#[inline(always)]
fn join_bits(low: [u32; 8], high: [u32; 8], low_bits: u32) -> [u32; 8] {
    array::from_fn(|quad| low[quad] | high[quad] << low_bits)
}

/// 16 bytes that each hold a 4-bit sub-scale and sub-minimum, 256 2-bit codes, `d`, `dmin`.
#[inline]
pub fn q2_k(block: &[u8], index: usize) -> SubBlock {
    let bytes = [block[2 * index], block[2 * index + 1]];
    SubBlock {
        codes: bit_plane(block, 16, index, 2),
        sub_scales: bytes.map(|byte| (byte & 0xf) as i8),
        sub_mins: bytes.map(|byte| (byte >> 4) as i8),
    }
}

/// 256 high bits, 256 low 2-bit fields, 16 6-bit sub-scales (their low nibbles, then their high bits), `d`.
#[inline]
pub fn q3_k(block: &[u8], index: usize) -> SubBlock {
    let sub_scale = |group: usize| {
        let low = (block[96 + group % 8] >> (group / 8 * 4)) & 0xf;
        let high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
        (low | high << 4) as i8 - 32
    };
    let codes = join_bits(bit_plane(block, 32, index, 2), bit_plane(block, 0, index, 1), 2);
    SubBlock::scaled(codes, [sub_scale(2 * index), sub_scale(2 * index + 1)])
}

/// Adds a sub-block's 6-bit sub-scale and sub-minimum, from the 12 bytes after `d` and `dmin`.
#[inline(always)]
fn with_sub_scales(codes: [u32; 8], block: &[u8], index: usize) -> SubBlock {
    let [first, second, third] = [4, 8, 12].map(|at| block[at + index % 4]);
    // The last four sub-blocks keep their top two bits in the bytes of the first four.
    let (sub_scale, sub_min) = if index < 4 {
        (first & 0x3f, second & 0x3f)
    } else {
        (third & 0xf | (first >> 6) << 4, third >> 4 | (second >> 6) << 4)
    };
    SubBlock { codes, sub_scales: [sub_scale as i8; 2], sub_mins: [sub_min as i8; 2] }
}

/// `d`, `dmin`, 8 sub-scales and 8 sub-minimums, then 256 4-bit codes.
#[inline]
pub fn q4_k(block: &[u8], index: usize) -> SubBlock {
    with_sub_scales(bit_plane(block, 16, index, 4), block, index)
}

/// `d`, `dmin`, 8 sub-scales and 8 sub-minimums, 256 high bits, then 256 low nibbles.
#[inline]
pub fn q5_k(block: &[u8], index: usize) -> SubBlock {
    with_sub_scales(
        join_bits(bit_plane(block, 48, index, 4), bit_plane(block, 16, index, 1), 4),
        block,
        index,
    )
}

/// 256 low nibbles, 256 high 2-bit fields, 16 signed 8-bit sub-scales, then `d`.
#[inline(always)]
pub fn q6_k(block: &[u8], index: usize) -> SubBlock {
    // In each four sub-blocks, the first and third share their bytes, as do the second and fourth.
    let low = bit_plane(block, index / 4 * 64, index % 2 * 2 + index % 4 / 2, 4);
    let sub_scales = [block[192 + 2 * index] as i8, block[193 + 2 * index] as i8];
    SubBlock::scaled(join_bits(low, bit_plane(block, 128, index, 2), 4), sub_scales)
}

/// `d`, then 128 bits. A set bit is +1, and a clear one −1.
#[inline]
pub fn q1_0(block: &[u8], index: usize) -> SubBlock {
    let [bits] = words_at(block, 2 + 4 * index);
    SubBlock::plain(array::from_fn(|quad| spread_bits(bits, quad)))
}

/// 256 2-bit codes, then `d`.
#[inline]
pub fn tq2_0(block: &[u8], index: usize) -> SubBlock {
    SubBlock::plain(bit_plane(block, 0, index, 2))
}

/// Runs of 32, 16 and 4 bytes, then `d`. A byte is a fraction of 256 whose first five digits in base 3 are
/// codes, or four in the last run. A run gives the first digit of each of its bytes, then the second, and so on.
#[inline(never)]
pub fn tq1_0(block: &[u8], index: usize) -> SubBlock {
    const EVEN_BYTES: u32 = 0x00ff_00ff;
    let mut codes = [0; 8];
    for (quad, codes) in (8 * index..).zip(&mut codes) {
        let (word, digit) = match quad {
            0..40 => (quad % 8, quad / 8),
            40..60 => (8 + quad % 4, (quad - 40) / 4),
            _ => (12, quad % 4),
        };
        let [bytes] = words_at(block, 4 * word);
        // Multiplying by 3 moves a fraction's first digit above the byte, so each byte needs 16 bits of room.
        let digits =
            |pair: u32| ((((pair & EVEN_BYTES) * [1, 3, 9, 27, 81][digit]) & EVEN_BYTES) * 3) & !EVEN_BYTES;
        *codes = digits(bytes) >> 8 | digits(bytes >> 8);
    }
    SubBlock::plain(codes)
}
