//! Unpackers and levels for the formats that have a codebook: the I-quants, MXFP4 and NVFP4. Each comment
//! lists a block's fields in order, where `d` is the f16 scale.
//!
//! The IQ2 and IQ3 formats store indices of grid points, and signs. They unpack to a code for each weight:
//! the index of its magnitude, with the sign in the bit above. The IQ1 formats store indices of ternary grid
//! points, and whether to move each up or down by an eighth. That bit goes above the ternary digit.

use core::array;

use super::{
    blocks::{NIBBLES, SubBlock, split_nibbles, spread_bits, u16_at, words_at},
    grids,
};

pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The E2M1 values, doubled so that they are integers.
pub const MXFP4_LEVELS: [i8; 16] = with_signs(&[0, 1, 2, 3, 4, 6, 8, 12]);
pub const IQ3_S_LEVELS: [i8; 16] = with_signs(&[1, 3, 5, 7, 9, 11, 13, 15]);
pub const IQ3_XXS_LEVELS: [i8; 16] = with_signs(&[4, 12, 20, 28, 36, 44, 52, 62]);
/// No grid point uses the fourth magnitude.
pub const IQ2_LEVELS: [i8; 16] = with_signs(&[8, 25, 43, 0]);
/// In eighths: −1, 0 and 1 moved up, and then moved down.
pub const IQ1_LEVELS: [i8; 16] = [-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// With its fields moved into place, an E4M3 is an f32 that is 2^120 times too small. NVFP4's scales are also
/// halved here, since its levels are doubled.
const E4M3_TO_F32: f32 = f32::from_bits((127 + 119) << 23);
const E4M3_NAN: u8 = 0x7f;

const fn with_signs(magnitudes: &[i8]) -> [i8; 16] {
    let mut levels = [0; 16];
    let mut code = 0;
    while code < magnitudes.len() {
        levels[code] = magnitudes[code];
        levels[code + magnitudes.len()] = -magnitudes[code];
        code += 1;
    }
    levels
}

/// `d`, 8 6-bit sub-scales (their high bits, then their low nibbles), then 256 4-bit codes.
#[inline]
pub fn iq4_xs(block: &[u8], index: usize) -> SubBlock {
    let high = u16_at(block, 2);
    let [low] = words_at(block, 4);
    let sub_scale = ((low >> (4 * index)) & 0xf) as i8 | (((high >> (2 * index)) & 3) as i8) << 4;
    SubBlock::scaled(split_nibbles(block, 8 + 16 * index), [sub_scale - 32; 2])
}

/// Combines 32 magnitudes of `bits` bits, four in each of `fours`, with 32 signs. Each sub-scale is
/// `2 × nibble + 1`.
#[inline(never)]
fn signed_sub_block(bits: u32, fours: &[u16; 8], signs: u32, nibbles: [u8; 2]) -> SubBlock {
    let mut codes = [0; 8];
    for (index, quad) in codes.iter_mut().enumerate() {
        let four = u32::from(fours[index]);
        let magnitude = |byte: u32| ((four >> (bits * byte)) & ((1 << bits) - 1)) << (8 * byte);
        *quad = magnitude(0) | magnitude(1) | magnitude(2) | magnitude(3) | spread_bits(signs, index) << bits;
    }
    SubBlock::scaled(codes, nibbles.map(|nibble| 2 * (nibble & 0xf) as i8 + 1))
}

#[inline(always)]
fn iq2_sub_block(points: [u16; 4], signs: u32, nibbles: [u8; 2]) -> SubBlock {
    signed_sub_block(2, &array::from_fn(|quad| points[quad / 2] >> (quad % 2 * 8)), signs, nibbles)
}

/// Expands four groups of seven sign bits. The eighth bit of each is its parity, which makes the count of
/// negatives even.
#[inline(never)]
fn complete_signs(sevens: u32) -> u32 {
    u32::from_le_bytes(array::from_fn(|run| {
        let seven = (sevens >> (7 * run)) as u8 & 0x7f;
        seven | (seven.count_ones() as u8) << 7
    }))
}

/// `d`, then for each sub-block 4 grid indices, and a word with 28 signs and a 4-bit sub-scale above them.
#[inline(never)]
pub fn iq2_xxs(block: &[u8], index: usize) -> SubBlock {
    let [points, rest] = words_at(block, 2 + 8 * index);
    let points = points.to_le_bytes().map(|point| grids::IQ2_XXS[usize::from(point)]);
    iq2_sub_block(points, complete_signs(rest), [(rest >> 28) as u8; 2])
}

/// `d`, 32 u16s that each have a 9-bit grid index and 7 signs above it, then 16 4-bit sub-scales.
#[inline(never)]
pub fn iq2_xs(block: &[u8], index: usize) -> SubBlock {
    let entries: [u16; 4] = array::from_fn(|run| u16_at(block, 2 + 8 * index + 2 * run));
    let sevens = entries.iter().rfold(0, |sevens, entry| sevens << 7 | u32::from(entry >> 9));
    let points = entries.map(|entry| grids::IQ2_XS[usize::from(entry % 512)]);
    let sub_scales = block[66 + index];
    iq2_sub_block(points, complete_signs(sevens), [sub_scales, sub_scales >> 4])
}

/// `d`, the low bytes of 32 grid indices, 256 signs, the indices' top two bits, then 16 4-bit sub-scales.
#[inline(never)]
pub fn iq2_s(block: &[u8], index: usize) -> SubBlock {
    let [low] = words_at(block, 2 + 4 * index);
    let [signs] = words_at(block, 34 + 4 * index);
    let high = usize::from(block[66 + index]);
    let sub_scales = block[74 + index];
    let point = |run: usize| usize::from(low.to_le_bytes()[run]) | ((high >> (2 * run)) & 3) << 8;
    iq2_sub_block(array::from_fn(|run| grids::IQ2_S[point(run)]), signs, [sub_scales, sub_scales >> 4])
}

/// `d`, 64 grid indices, then for each sub-block a word with 28 signs and a 4-bit sub-scale above them.
#[inline(never)]
pub fn iq3_xxs(block: &[u8], index: usize) -> SubBlock {
    let points = &block[2 + 8 * index..][..8];
    let [rest] = words_at(block, 66 + 4 * index);
    let fours = array::from_fn(|quad| grids::IQ3_XXS[usize::from(points[quad])]);
    signed_sub_block(3, &fours, complete_signs(rest), [(rest >> 28) as u8; 2])
}

/// `d`, the low bytes of 64 grid indices, their top bits, 256 signs, then 8 4-bit sub-scales.
#[inline(never)]
pub fn iq3_s(block: &[u8], index: usize) -> SubBlock {
    let low = &block[2 + 8 * index..][..8];
    let high = usize::from(block[66 + index]);
    let fours = array::from_fn(|quad| grids::IQ3_S[usize::from(low[quad]) | ((high >> quad) & 1) << 8]);
    let [signs] = words_at(block, 74 + 4 * index);
    signed_sub_block(3, &fours, signs, [block[106 + index / 2] >> (index % 2 * 4); 2])
}

/// The low bytes of a sub-block's grid indices are at `at`. `high` has the three top bits of each, `stride`
/// bits apart.
#[inline(never)]
fn iq1_points(block: &[u8], at: usize, high: u16, stride: usize) -> [u16; 4] {
    array::from_fn(|run| {
        grids::iq1(usize::from(block[at + run]) | usize::from((high >> (stride * run)) & 7) << 8)
    })
}

/// `d`, the low bytes of 32 grid indices, then for each sub-block a u16 with its indices' top three bits, a
/// 3-bit sub-scale, and a bit that moves all its points down.
#[inline(never)]
pub fn iq1_s(block: &[u8], index: usize) -> SubBlock {
    let high = u16_at(block, 34 + 2 * index);
    let moved_down = u32::from(high >> 15) * u32::MAX;
    iq2_sub_block(iq1_points(block, 2 + 4 * index, high, 3), moved_down, [(high >> 12) as u8 & 7; 2])
}

/// The low bytes of 32 grid indices, then for each a nibble with its top three bits and a bit that moves its
/// point down, then four u16s that each have four 3-bit sub-scales and a nibble of `d`.
#[inline(never)]
pub fn iq1_m(block: &[u8], index: usize) -> SubBlock {
    let high = u16_at(block, 32 + 2 * index);
    let moved_down = u32::from_le_bytes(array::from_fn(|run| ((high >> (4 * run + 3)) & 1) as u8 * 0xff));
    let sub_scales = (u16_at(block, 48 + index / 2 * 2) >> (index % 2 * 6)) as u8;
    iq2_sub_block(iq1_points(block, 4 * index, high, 4), moved_down, [sub_scales & 7, (sub_scales >> 3) & 7])
}

/// Four E4M3 scales, then for each 8 bytes, whose low nibbles are its first 8 codes and whose high nibbles are
/// the rest. As in ggml, a scale's sign is ignored, and the positive NaN is zero.
#[inline]
pub fn nvfp4(block: &[u8], index: usize) -> SubBlock {
    let words = words_at::<4>(block, 4 + 16 * index);
    let float8 = |half: usize| {
        let e4m3 = block[2 * index + half];
        let magnitude = if e4m3 == E4M3_NAN { 0 } else { u32::from(e4m3 & 0x7f) };
        let scale = f32::from_bits(magnitude << 20) * E4M3_TO_F32;
        // From an f32's exponent bias to an f16's.
        (scale.to_bits() >> 20).saturating_sub((127 - 15) << 3) as i8
    };
    let codes = array::from_fn(|quad| (words[quad / 4 * 2 + quad % 2] >> (quad / 2 % 2 * 4)) & NIBBLES);
    SubBlock::scaled(codes, [float8(0), float8(1)])
}

/// The NVFP4 scale that is nearest to the magnitude of `scale`.
pub fn to_e4m3(scale: f32) -> u8 {
    (((scale.abs() / E4M3_TO_F32).to_bits() + (1 << 19)) >> 20).min(u32::from(E4M3_NAN) - 1) as u8
}
