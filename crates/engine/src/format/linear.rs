//! Unpackers for the formats whose codes are evenly spaced. Each comment lists a block's fields in order.

use core::array;

use super::blocks::{NIBBLES, Part, split_nibbles, spread_bits, words_at};

const PAIRS: u32 = 0x0303_0303;
const SINGLES: u32 = 0x0101_0101;

/// Scales in `AT` bytes, then 32 nibbles.
#[inline]
pub fn nibbles<const AT: usize>(block: &[u8], _: usize) -> Part {
    Part::plain(split_nibbles(block, AT))
}

/// Scales in `AT` bytes, 32 fifth bits, then 32 nibbles.
#[inline]
pub fn five_bits<const AT: usize>(block: &[u8], _: usize) -> Part {
    let ([fifth_bits], low) = (words_at(block, AT), split_nibbles(block, AT + 4));
    Part::plain(array::from_fn(|quad| low[quad] | spread_bits(fifth_bits, quad) << 4))
}

/// Scale, then 32 signed bytes.
#[inline]
pub fn q8_0(block: &[u8], _: usize) -> Part {
    Part::plain(words_at(block, 2).map(|word| word ^ 0x8080_8080))
}

/// A part's share of a field of `bits`-bit codes. Each run of 32 bytes holds as many parts as fit, lowest first.
#[inline(always)]
fn layer(block: &[u8], at: usize, index: usize, bits: usize) -> [u32; 8] {
    let (layers, mask) = (8 / bits, [SINGLES, PAIRS, NIBBLES][bits / 2]);
    words_at(block, at + index / layers * 32).map(|word| (word >> (index % layers * bits)) & mask)
}

#[inline(always)]
fn stack(low: [u32; 8], high: [u32; 8], low_bits: u32) -> [u32; 8] {
    array::from_fn(|quad| low[quad] | high[quad] << low_bits)
}

/// Sixteen bytes that each have a factor and that of a minimum, 256 pairs of bits, scale, minimum scale.
#[inline]
pub fn q2_k(block: &[u8], index: usize) -> Part {
    let bytes = [block[2 * index], block[2 * index + 1]];
    Part {
        quads: layer(block, 16, index, 2),
        factors: bytes.map(|byte| (byte & 0xf) as i8),
        min_factors: bytes.map(|byte| (byte >> 4) as i8),
    }
}

/// 256 third bits, 256 pairs of bits, the nibbles and then the top two bits of sixteen factors, scale.
#[inline]
pub fn q3_k(block: &[u8], index: usize) -> Part {
    let factor = |group: usize| {
        let low = (block[96 + group % 8] >> (group / 8 * 4)) & 0xf;
        let high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
        (low | high << 4) as i8 - 32
    };
    let quads = stack(layer(block, 32, index, 2), layer(block, 0, index, 1), 2);
    Part::scaled(quads, [factor(2 * index), factor(2 * index + 1)])
}

/// Adds a part's two 6-bit factors, from the 12 bytes that follow the scales.
#[inline(always)]
fn with_factors(quads: [u32; 8], block: &[u8], index: usize) -> Part {
    let [first, second, third] = [4, 8, 12].map(|at| block[at + index % 4]);
    // The last four parts borrow their top two bits from the bytes of the first four.
    let (factor, min_factor) = if index < 4 {
        (first & 0x3f, second & 0x3f)
    } else {
        (third & 0xf | (first >> 6) << 4, third >> 4 | (second >> 6) << 4)
    };
    Part { quads, factors: [factor as i8; 2], min_factors: [min_factor as i8; 2] }
}

/// Scale, minimum scale, sixteen factors, then 256 nibbles.
#[inline]
pub fn q4_k(block: &[u8], index: usize) -> Part {
    with_factors(layer(block, 16, index, 4), block, index)
}

/// Scale, minimum scale, sixteen factors, 256 fifth bits, then 256 nibbles.
#[inline]
pub fn q5_k(block: &[u8], index: usize) -> Part {
    with_factors(stack(layer(block, 48, index, 4), layer(block, 16, index, 1), 4), block, index)
}

/// 256 nibbles, 256 pairs of high bits, sixteen signed factors, then the scale.
#[inline(always)]
pub fn q6_k(block: &[u8], index: usize) -> Part {
    // In each four parts, the first and the third share their bytes.
    let low = layer(block, index / 4 * 64, index % 2 * 2 + index % 4 / 2, 4);
    let factors = [block[192 + 2 * index] as i8, block[193 + 2 * index] as i8];
    Part::scaled(stack(low, layer(block, 128, index, 2), 4), factors)
}
