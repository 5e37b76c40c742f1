//! One unpacker for each block format. Every format unpacks to the same shape, a [`Part`].

use core::array;

use half::f16;

/// Weights in a [`Part`].
pub const PART: usize = 32;

/// 32 consecutive weights. Weight `i` is
/// `scale × factors[i / GROUP] × (code[i] − OFFSET) − min_scale × min_factor`.
#[derive(Clone, Copy)]
pub struct Part {
    /// Unsigned codes, one a byte and four a word, so that they can be moved four at a time.
    pub quads: [u32; 8],
    pub factors: [i8; 2],
    pub min_factor: i8,
}

impl Part {
    fn plain(quads: [u32; 8]) -> Self {
        Self { quads, factors: [1, 1], min_factor: 0 }
    }
}

/// A format that stores blocks of small integer codes with shared scales.
pub trait Quant: 'static {
    /// The size of a block.
    const BYTES: usize;
    /// Parts in a block. With only one, its factors are 1.
    const PARTS: usize = 1;
    /// The width of a code.
    const BITS: usize;
    /// The code that stands for zero: 0, or a power of two.
    const OFFSET: u32 = 1 << (Self::BITS - 1);
    /// Weights that share a factor: 32 or 16.
    const GROUP: usize = PART;
    const HAS_MIN: bool = false;
    /// Where the block keeps its `scale`. A `min_scale` comes next.
    const SCALE_AT: usize = 0;

    /// The block's `scale` and `min_scale`.
    #[inline]
    fn scales(block: &[u8]) -> [f16; 2] {
        [
            half_at(block, Self::SCALE_AT),
            if Self::HAS_MIN { half_at(block, Self::SCALE_AT + 2) } else { f16::ZERO },
        ]
    }

    fn part(block: &[u8], index: usize) -> Part;

    fn decode_part(block: &[u8], index: usize, out: &mut [f32; PART]) {
        let [scale, min_scale] = Self::scales(block).map(f16::to_f32);
        let part = Self::part(block, index);
        let min = min_scale * f32::from(part.min_factor);
        for (i, value) in out.iter_mut().enumerate() {
            let code = i32::from(part.quads[i / 4].to_le_bytes()[i % 4]) - Self::OFFSET as i32;
            *value = scale * f32::from(part.factors[i / Self::GROUP]) * code as f32 - min;
        }
    }
}

const NIBBLES: u32 = 0x0f0f_0f0f;

#[inline]
fn half_at(block: &[u8], at: usize) -> f16 {
    f16::from_le_bytes([block[at], block[at + 1]])
}

#[inline]
fn words_at<const N: usize>(block: &[u8], at: usize) -> [u32; N] {
    let words = block[at..at + 4 * N].as_chunks().0;
    array::from_fn(|i| u32::from_le_bytes(words[i]))
}

/// Sixteen bytes whose low nibbles are the first 16 codes and whose high nibbles are the rest.
#[inline]
fn split_nibbles(block: &[u8], at: usize) -> [u32; 8] {
    let words = words_at::<4>(block, at);
    array::from_fn(|quad| (words[quad % 4] >> (quad / 4 * 4)) & NIBBLES)
}

/// Scale, then 32 nibbles.
pub struct Q4_0;

impl Quant for Q4_0 {
    const BYTES: usize = 18;
    const BITS: usize = 4;

    #[inline]
    fn part(block: &[u8], _: usize) -> Part {
        Part::plain(split_nibbles(block, 2))
    }
}

/// Scale, 32 fifth bits, then 32 nibbles.
pub struct Q5_0;

impl Quant for Q5_0 {
    const BYTES: usize = 22;
    const BITS: usize = 5;

    #[inline]
    fn part(block: &[u8], _: usize) -> Part {
        let [fifth_bits] = words_at(block, 2);
        let low = split_nibbles(block, 6);
        // The product copies four adjacent bits 7 places apart, which puts one at bit 4 of each byte.
        let spread = |quad: usize| (((fifth_bits >> (4 * quad)) & 0xf) * 0x0204_0810) & 0x1010_1010;
        Part::plain(array::from_fn(|quad| low[quad] | spread(quad)))
    }
}

/// Scale, then 32 signed bytes.
pub struct Q8_0;

impl Quant for Q8_0 {
    const BYTES: usize = 34;
    const BITS: usize = 8;

    #[inline]
    fn part(block: &[u8], _: usize) -> Part {
        Part::plain(words_at(block, 2).map(|word| word ^ 0x8080_8080))
    }
}

/// Scale, minimum scale, sixteen 6-bit factors in 12 bytes, then 256 nibbles.
pub struct Q4K;

impl Quant for Q4K {
    const BYTES: usize = 144;
    const PARTS: usize = 8;
    const BITS: usize = 4;
    const OFFSET: u32 = 0;
    const HAS_MIN: bool = true;

    #[inline]
    fn part(block: &[u8], index: usize) -> Part {
        let [first, second, third] = [4, 8, 12].map(|at| block[at + index % 4]);
        // The last four parts borrow their top two bits from the bytes of the first four.
        let (factor, min_factor) = if index < 4 {
            (first & 0x3f, second & 0x3f)
        } else {
            (third & 0xf | (first >> 6) << 4, third >> 4 | (second >> 6) << 4)
        };
        Part {
            quads: words_at(block, 16 + index / 2 * 32).map(|word| (word >> (index % 2 * 4)) & NIBBLES),
            factors: [factor as i8; 2],
            min_factor: min_factor as i8,
        }
    }
}

/// 256 nibbles, 256 pairs of high bits, sixteen signed factors, then the scale.
pub struct Q6K;

impl Quant for Q6K {
    const BYTES: usize = 210;
    const PARTS: usize = 8;
    const BITS: usize = 6;
    const GROUP: usize = 16;
    const SCALE_AT: usize = 208;

    #[inline]
    fn part(block: &[u8], index: usize) -> Part {
        let (half, quarter) = (index / 4, index % 4);
        let low = words_at::<8>(block, half * 64 + quarter % 2 * 32);
        let high = words_at::<8>(block, 128 + half * 32);
        Part {
            quads: array::from_fn(|quad| {
                (low[quad] >> (quarter / 2 * 4)) & NIBBLES
                    | ((high[quad] >> (quarter * 2)) & 0x0303_0303) << 4
            }),
            factors: [block[192 + 2 * index] as i8, block[193 + 2 * index] as i8],
            min_factor: 0,
        }
    }
}
