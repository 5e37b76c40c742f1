//! Bit packing for quantised weights: the 32 `bits`-bit codes of a sub-block fill `bits` 32-bit words,
//! arranged so that they unpack in few instructions.
//!
//! A quad is four codes, one in each byte of a word. Some quads are simply the low bits of one word's bytes.
//! Each other quad is an XOR of shifted words: packing sets the spare high bits so that this comes out right,
//! which saves a mask for every shift.

use crate::simd::Simd;

/// A word and how far to shift it right.
type Source = (usize, u32);

/// For each quad, the shifted words whose XOR gives it.
#[inline(always)]
const fn sources(bits: usize) -> [&'static [Source]; 8] {
    match bits {
        1 => [&[(0, 0)], &[(0, 1)], &[(0, 2)], &[(0, 3)], &[(0, 4)], &[(0, 5)], &[(0, 6)], &[(0, 7)]],
        2 => [&[(0, 0)], &[(0, 2)], &[(0, 4)], &[(0, 6)], &[(1, 0)], &[(1, 2)], &[(1, 4)], &[(1, 6)]],
        3 => [
            &[(0, 0)],
            &[(0, 3)],
            &[(2, 0)],
            &[(0, 6), (2, 4)],
            &[(1, 0)],
            &[(1, 3)],
            &[(2, 3)],
            &[(1, 6), (2, 5)],
        ],
        4 => [&[(0, 0)], &[(0, 4)], &[(1, 0)], &[(1, 4)], &[(2, 0)], &[(2, 4)], &[(3, 0)], &[(3, 4)]],
        5 => [
            &[(0, 0)],
            &[(1, 0)],
            &[(0, 5), (1, 3)],
            &[(2, 0)],
            &[(3, 0)],
            &[(2, 5), (3, 3)],
            &[(4, 0)],
            &[(4, 5), (1, 2), (3, 1)],
        ],
        6 => [
            &[(0, 0)],
            &[(1, 0)],
            &[(2, 0)],
            &[(0, 6), (1, 4), (2, 2)],
            &[(3, 0)],
            &[(4, 0)],
            &[(5, 0)],
            &[(3, 6), (4, 4), (5, 2)],
        ],
        8 => [&[(0, 0)], &[(1, 0)], &[(2, 0)], &[(3, 0)], &[(4, 0)], &[(5, 0)], &[(6, 0)], &[(7, 0)]],
        _ => panic!("no packing for this width"),
    }
}

/// A quad, which of its sources to adjust, and which bits of that word's bytes are free for it.
type Adjustment = (usize, usize, u8);

/// In an order where no adjustment disturbs an earlier one.
#[inline(always)]
const fn adjustments(bits: usize) -> &'static [Adjustment] {
    match bits {
        1 => &[
            (1, 0, 0x02),
            (2, 0, 0x04),
            (3, 0, 0x08),
            (4, 0, 0x10),
            (5, 0, 0x20),
            (6, 0, 0x40),
            (7, 0, 0x80),
        ],
        2 => &[(1, 0, 0x0c), (2, 0, 0x30), (3, 0, 0xc0), (5, 0, 0x0c), (6, 0, 0x30), (7, 0, 0xc0)],
        3 => &[
            (1, 0, 0x38),
            (5, 0, 0x38),
            (6, 0, 0x38),
            (3, 1, 0x40),
            (7, 1, 0x80),
            (3, 0, 0xc0),
            (7, 0, 0xc0),
        ],
        4 => &[(1, 0, 0xf0), (3, 0, 0xf0), (5, 0, 0xf0), (7, 0, 0xf0)],
        5 => &[
            (2, 1, 0xc0),
            (5, 1, 0xc0),
            (7, 1, 0x20),
            (7, 2, 0x20),
            (2, 0, 0xe0),
            (5, 0, 0xe0),
            (7, 0, 0xe0),
        ],
        6 => &[(3, 0, 0xc0), (3, 1, 0xc0), (3, 2, 0xc0), (7, 0, 0xc0), (7, 1, 0xc0), (7, 2, 0xc0)],
        _ => &[],
    }
}

const EACH_BYTE: u32 = 0x0101_0101;

/// Packs quads of `bits`-bit codes into the first `bits` words.
#[inline(always)]
pub fn pack(bits: usize, quads: [u32; 8]) -> [u32; 8] {
    /// The odd widths take far more code, so their formats share one copy.
    #[inline(never)]
    fn shared<const BITS: usize>(quads: [u32; 8]) -> [u32; 8] {
        adjusted(BITS, quads)
    }
    match bits {
        3 => shared::<3>(quads),
        5 => shared::<5>(quads),
        _ => adjusted(bits, quads),
    }
}

#[inline(always)]
fn adjusted(bits: usize, quads: [u32; 8]) -> [u32; 8] {
    let sources = sources(bits);
    let mut words = [0; 8];
    for quad in 0..8 {
        if let &[(word, 0)] = sources[quad] {
            words[word] = quads[quad];
        }
    }
    unroll!(8, step in 8 => if let Some(&(quad, source, free)) = adjustments(bits).get(step) {
        let mut difference = quads[quad];
        unroll!(4, index in 3 => if let Some(&(word, shift)) = sources[quad].get(index) {
            difference ^= words[word] >> shift;
        });
        let (word, shift) = sources[quad][source];
        words[word] ^= (difference << shift) & (u32::from(free) * EACH_BYTE);
    });
    words
}

/// Unpacks the quads of one row, whose words are `stride` apart.
pub fn unpack_lane(bits: usize, words: &[[u8; 4]], stride: usize) -> [u32; 8] {
    static SOURCES: [[&[Source]; 8]; 7] =
        [sources(1), sources(2), sources(3), sources(4), sources(5), sources(6), sources(8)];
    let mut quads = [0; 8];
    for (quad, sources) in quads.iter_mut().zip(&SOURCES[bits.min(7) - 1]) {
        for &(word, shift) in *sources {
            *quad ^= u32::from_le_bytes(words[word * stride]) >> shift;
        }
        *quad &= ((1 << bits) - 1) * EACH_BYTE;
    }
    quads
}

/// Unpacks one quad for a vector of rows, whose words are `stride` bytes apart. 1-bit codes come doubled, as
/// the values that they stand for.
///
/// # Safety
/// A vector is readable at each of the `bits` words.
#[inline(always)]
pub unsafe fn unpack<S: Simd>(simd: S, bits: usize, words: *const u8, stride: usize, quad: usize) -> S::V {
    if bits == 1 {
        // SAFETY: the caller's promise.
        let word = unsafe { simd.load(words) };
        let moved = if quad == 0 { simd.shl(word, 1) } else { simd.shr(word, quad as u32 - 1) };
        return simd.and(moved, simd.constant(2 * EACH_BYTE));
    }
    let sources = sources(bits)[quad];
    let mut codes = simd.splat(0);
    for index in 0..3 {
        if let Some(&(word, shift)) = sources.get(index) {
            // SAFETY: the caller's promise.
            let word = unsafe { simd.load(words.add(word * stride)) };
            let shifted = if shift == 0 { word } else { simd.shr(word, shift) };
            codes = if index == 0 { shifted } else { simd.xor(codes, shifted) };
        }
    }
    if bits == 8 { codes } else { simd.and(codes, simd.constant(((1 << bits) - 1) * EACH_BYTE)) }
}
