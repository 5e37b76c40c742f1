//! What a block format is: a shape, the place of its scales, and an unpacker to [`Part`]s.

use core::array;

use half::{bf16, f16};

use super::{PART, Quant, Scales, Shape};

/// 32 consecutive weights. With `half` as `i / 16`, weight `i` is
/// `scale × factors[half] × (value(code[i]) − offset) − min_scale × min_factors[half]`.
#[derive(Clone, Copy)]
pub struct Part {
    /// Unsigned codes, one a byte and four a word, so that they can be moved four at a time.
    pub quads: [u32; 8],
    pub factors: [i8; 2],
    pub min_factors: [i8; 2],
}

impl Part {
    /// For the shapes that have no factors.
    pub fn plain(quads: [u32; 8]) -> Self {
        Self::scaled(quads, [1; 2])
    }

    pub(super) fn scaled(quads: [u32; 8], factors: [i8; 2]) -> Self {
        Self { quads, factors, min_factors: [1; 2] }
    }

    /// All the factors in two bytes: those of the halves, or that of the part and then that of its minimum.
    /// Where each half has a minimum, its factor is the high nibble.
    #[inline(always)]
    pub fn factor_bytes(&self, shape: Shape) -> [u8; 2] {
        let [factors, mins] = [self.factors, self.min_factors].map(|pair| [pair[0] as u8, pair[1] as u8]);
        if shape.splits_min() {
            [factors[0] | mins[0] << 4, factors[1] | mins[1] << 4]
        } else {
            [factors[0], if shape.has_min { mins[0] } else { factors[1] }]
        }
    }

    /// Undoes [`factor_bytes`](Self::factor_bytes).
    pub fn set_factors(&mut self, shape: Shape, bytes: [u8; 2]) {
        if shape.splits_min() {
            self.factors = bytes.map(|byte| (byte & 0xf) as i8);
            self.min_factors = bytes.map(|byte| (byte >> 4) as i8);
        } else {
            self.factors = [bytes[0] as i8, bytes[usize::from(!shape.has_min)] as i8];
            self.min_factors = [bytes[1] as i8; 2];
        }
    }
}

/// A format that stores blocks of small integer codes with shared scales.
pub struct Format {
    pub shape: Shape,
    /// The size of a block.
    pub bytes: usize,
    /// Gives one of a block's parts.
    pub part: fn(block: &[u8], index: usize) -> Part,
    /// Where the block keeps its scale. That of the minimum comes next.
    pub(super) scale_at: usize,
    /// A power of two that multiplies the scale, so that factors can be integers.
    pub(super) unit: f32,
    /// What each code stands for, if the shape has a table.
    pub(super) levels: [i8; 16],
}

/// A [`Format`] as a type, so that repacking can inline its unpacker.
pub trait Blocks: 'static {
    const FORMAT: &'static Format;
    type Quant: Quant;
}

const HALF: usize = PART / 2;
const SIGN: u16 = 0x8000;

/// The least bf16 whose product with the greatest MXFP4 level overflows.
const HUGE_BRAIN: u16 = 0x7e00;

impl Format {
    pub(super) const fn new(shape: Shape, bytes: usize, part: fn(&[u8], usize) -> Part) -> Self {
        Self { shape, bytes, part, scale_at: 0, unit: 1.0, levels: [0; 16] }
    }

    /// The value of each code, if the shape has a table.
    pub fn table(&self) -> [u8; 16] {
        self.levels.map(|level| (level as u8).wrapping_add(self.shape.offset() as u8))
    }

    /// The bits of a block's `scale` and `min_scale`, as 16-bit floats of the shape's kind.
    #[inline(always)]
    pub fn short_scales(&self, block: &[u8]) -> [u16; 2] {
        let (shape, at) = (self.shape, self.scale_at);
        if shape.scales == Scales::Brain {
            // The byte is an exponent with a bias of 128, so the least two are subnormal.
            let exponent = u16::from(block[at]);
            return [if exponent < 2 { 0x20 << exponent } else { (exponent - 1) << 7 }, 0];
        }
        let min = if shape.has_min { short_at(block, at + 2) ^ min_sign(shape) } else { 0 };
        [short_at(block, at), min]
    }

    /// Widens one of the [`short_scales`](Self::short_scales), exactly.
    #[inline(never)]
    pub fn widen(&self, short: u16) -> f32 {
        match self.shape.scales {
            Scales::Brain => bf16::from_bits(short).to_f32(),
            Scales::Half | Scales::Factors => f16::from_bits(short).to_f32() * self.unit,
        }
    }

    /// Whether every code gives a finite weight with these [`short_scales`](Self::short_scales).
    #[inline(always)]
    pub fn are_finite(&self, shorts: [u16; 2]) -> bool {
        if self.shape.scales == Scales::Brain {
            return shorts[0] < HUGE_BRAIN;
        }
        f16::from_bits(shorts[0]).is_finite() & f16::from_bits(shorts[1]).is_finite()
    }

    /// Overwrites a block's scale, and that of its minimum, with the nearest that it can hold.
    pub fn set_scales(&self, block: &mut [u8], scale: f32, min_scale: f32) {
        let out = &mut block[self.scale_at..];
        if self.shape.scales == Scales::Brain {
            out[0] = (((scale * core::f32::consts::SQRT_2).to_bits() >> 23) as u8).saturating_add(1);
            return;
        }
        out[..2].copy_from_slice(&f16::from_f32(scale / self.unit).to_le_bytes());
        if self.shape.has_min {
            let bits = f16::from_f32(min_scale).to_bits() ^ min_sign(self.shape);
            out[2..4].copy_from_slice(&bits.to_le_bytes());
        }
    }

    /// Decodes whole blocks.
    #[inline(never)]
    pub fn decode(&self, bytes: &[u8], out: &mut [f32]) {
        let blocks = out.as_chunks_mut().0.chunks_mut(self.shape.parts());
        for (parts, block) in blocks.zip(bytes.chunks_exact(self.bytes)) {
            let scales = self.short_scales(block).map(|short| self.widen(short));
            for (index, out) in parts.iter_mut().enumerate() {
                self.decode_part(&(self.part)(block, index), scales, out);
            }
        }
    }

    #[inline(never)]
    pub fn decode_part(&self, part: &Part, [scale, min_scale]: [f32; 2], out: &mut [f32; PART]) {
        let mut levels = part.quads.map(u32::to_le_bytes);
        let levels = levels.as_flattened_mut();
        if self.shape.has_table() {
            levels.iter_mut().for_each(|code| *code = self.levels[usize::from(*code % 16)] as u8);
        }
        let offset = if self.shape.has_table() { 0 } else { self.shape.offset() as u8 };
        let halves = out.as_chunks_mut::<HALF>().0.iter_mut().zip(levels.as_chunks::<HALF>().0);
        for (half, (out, levels)) in halves.enumerate() {
            let scale = scale * f32::from(part.factors[half]);
            let min = min_scale * f32::from(part.min_factors[half]);
            *out = levels.map(|level| scale * f32::from(level.wrapping_sub(offset) as i8) - min);
        }
    }
}

/// A block of one part stores what to add, and a larger block what to subtract.
const fn min_sign(shape: Shape) -> u16 {
    if shape.has_factors() { 0 } else { SIGN }
}

pub(super) const NIBBLES: u32 = 0x0f0f_0f0f;

#[inline(always)]
pub(super) fn short_at(block: &[u8], at: usize) -> u16 {
    let bytes = &block[at..at + 2];
    u16::from_le_bytes([bytes[0], bytes[1]])
}

#[inline(always)]
pub(super) fn words_at<const N: usize>(block: &[u8], at: usize) -> [u32; N] {
    let words = block[at..at + 4 * N].as_chunks().0;
    array::from_fn(|i| u32::from_le_bytes(words[i]))
}

/// Sixteen bytes whose low nibbles are the first 16 codes and whose high nibbles are the rest.
#[inline(always)]
pub(super) fn split_nibbles(block: &[u8], at: usize) -> [u32; 8] {
    let words = words_at::<4>(block, at);
    array::from_fn(|quad| (words[quad % 4] >> (quad / 4 * 4)) & NIBBLES)
}

/// Puts each of a quad's four bits, of 32, at the bottom of a byte.
#[inline(always)]
pub(super) fn spread_bits(bits: u32, quad: usize) -> u32 {
    // The product copies four adjacent bits 7 places apart.
    (((bits >> (4 * quad)) & 0xf) * 0x0020_4081) & 0x0101_0101
}
