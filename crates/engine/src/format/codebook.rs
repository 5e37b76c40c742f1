//! Unpackers and levels for the formats that have a codebook. Each comment lists a block's fields in order.
//!
//! The IQ2 and IQ3 formats store points of a grid, and signs. They unpack to a code for each weight: the
//! number of its magnitude, with the sign in the bit above.

use core::array;

use super::{
    blocks::{Part, short_at, split_nibbles, spread_bits, words_at},
    grids,
};

pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the 4-bit floats.
pub const MXFP4_LEVELS: [i8; 16] = with_signs(&[0, 1, 2, 3, 4, 6, 8, 12]);
pub const IQ3_S_LEVELS: [i8; 16] = with_signs(&[1, 3, 5, 7, 9, 11, 13, 15]);
pub const IQ3_XXS_LEVELS: [i8; 16] = with_signs(&[4, 12, 20, 28, 36, 44, 52, 62]);
/// No point has the fourth.
pub const IQ2_LEVELS: [i8; 16] = with_signs(&[8, 25, 43, 0]);

const fn with_signs(magnitudes: &[i8]) -> [i8; 16] {
    let (mut levels, mut code) = ([0; 16], 0);
    while code < magnitudes.len() {
        (levels[code], levels[code + magnitudes.len()]) = (magnitudes[code], -magnitudes[code]);
        code += 1;
    }
    levels
}

/// Scale, the top two bits and then the nibbles of eight factors, then 256 nibbles.
#[inline]
pub fn iq4_xs(block: &[u8], index: usize) -> Part {
    let (high, [low]) = (short_at(block, 2), words_at(block, 4));
    let factor = ((low >> (4 * index)) & 0xf) as i8 | (((high >> (2 * index)) & 3) as i8) << 4;
    Part::scaled(split_nibbles(block, 8 + 16 * index), [factor - 32; 2])
}

/// Joins magnitudes of `bits` bits, four in each of `fours`, with 32 signs. A factor is the odd number that
/// a nibble counts to.
#[inline(never)]
fn signed_part(bits: u32, fours: &[u16; 8], signs: u32, nibbles: [u8; 2]) -> Part {
    let mut quads = [0; 8];
    for (index, quad) in quads.iter_mut().enumerate() {
        let four = u32::from(fours[index]);
        let magnitude = |byte: u32| ((four >> (bits * byte)) & ((1 << bits) - 1)) << (8 * byte);
        *quad = magnitude(0) | magnitude(1) | magnitude(2) | magnitude(3) | spread_bits(signs, index) << bits;
    }
    Part::scaled(quads, nibbles.map(|nibble| 2 * (nibble & 0xf) as i8 + 1))
}

#[inline(always)]
fn iq2_part(points: [u16; 4], signs: u32, nibbles: [u8; 2]) -> Part {
    signed_part(2, &array::from_fn(|quad| points[quad / 2] >> (quad % 2 * 8)), signs, nibbles)
}

/// Four runs of seven signs. Each run implies an eighth, which makes its count of negatives even.
#[inline(never)]
fn complete_signs(sevens: u32) -> u32 {
    u32::from_le_bytes(array::from_fn(|run| {
        let seven = (sevens >> (7 * run)) as u8 & 0x7f;
        seven | (seven.count_ones() as u8) << 7
    }))
}

/// Scale, then for each part four points, and a word of 28 signs under a factor.
#[inline(never)]
pub fn iq2_xxs(block: &[u8], index: usize) -> Part {
    let [points, rest] = words_at(block, 2 + 8 * index);
    let points = points.to_le_bytes().map(|point| grids::IQ2_XXS[usize::from(point)]);
    iq2_part(points, complete_signs(rest), [(rest >> 28) as u8; 2])
}

/// Scale, 32 pairs of bytes that each have a 9-bit point under seven signs, then sixteen factors.
#[inline(never)]
pub fn iq2_xs(block: &[u8], index: usize) -> Part {
    let entries: [u16; 4] = array::from_fn(|run| short_at(block, 2 + 8 * index + 2 * run));
    let sevens = entries.iter().rfold(0, |sevens, entry| sevens << 7 | u32::from(entry >> 9));
    let (points, factors) = (entries.map(|entry| grids::IQ2_XS[usize::from(entry % 512)]), block[66 + index]);
    iq2_part(points, complete_signs(sevens), [factors, factors >> 4])
}

/// Scale, the low bytes of 32 points, 256 signs, the points' top two bits, then sixteen factors.
#[inline(never)]
pub fn iq2_s(block: &[u8], index: usize) -> Part {
    let ([low], [signs]) = (words_at(block, 2 + 4 * index), words_at(block, 34 + 4 * index));
    let (high, factors) = (usize::from(block[66 + index]), block[74 + index]);
    let point = |run: usize| usize::from(low.to_le_bytes()[run]) | ((high >> (2 * run)) & 3) << 8;
    iq2_part(array::from_fn(|run| grids::IQ2_S[point(run)]), signs, [factors, factors >> 4])
}

/// Scale, 64 points, then for each part a word of 28 signs under a factor.
#[inline(never)]
pub fn iq3_xxs(block: &[u8], index: usize) -> Part {
    let (points, [rest]) = (&block[2 + 8 * index..][..8], words_at(block, 66 + 4 * index));
    let fours = array::from_fn(|quad| grids::IQ3_XXS[usize::from(points[quad])]);
    signed_part(3, &fours, complete_signs(rest), [(rest >> 28) as u8; 2])
}

/// Scale, the low bytes of 64 points, their top bits, 256 signs, then eight factors.
#[inline(never)]
pub fn iq3_s(block: &[u8], index: usize) -> Part {
    let (low, high) = (&block[2 + 8 * index..][..8], usize::from(block[66 + index]));
    let fours = array::from_fn(|quad| grids::IQ3_S[usize::from(low[quad]) | ((high >> quad) & 1) << 8]);
    let [signs] = words_at(block, 74 + 4 * index);
    signed_part(3, &fours, signs, [block[106 + index / 2] >> (index % 2 * 4); 2])
}
