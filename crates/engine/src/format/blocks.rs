//! Describes a quantised block format: its shape, where its scales are, and how a block unpacks to
//! [`SubBlock`]s.

use core::array;

use half::{bf16, f16};

use super::{Quant, QuantShape, SUB_BLOCK, ScaleKind, codebook};

/// 32 consecutive weights of a block, unpacked. With `half = i / 16`, weight `i` is
/// `scale × sub_scales[half] × (value(code[i]) − offset) − min_scale × sub_mins[half]`.
#[derive(Clone, Copy)]
pub struct SubBlock {
    /// 32 unsigned codes of one byte each, packed four to a word (a quad) so that they can be moved together.
    pub codes: [u32; 8],
    /// Integers, or the bits of [`ScaleKind::Float8`]s.
    pub sub_scales: [i8; 2],
    pub sub_mins: [i8; 2],
}

impl SubBlock {
    /// For the shapes that have no sub-scales.
    pub fn plain(codes: [u32; 8]) -> Self {
        Self::scaled(codes, [1; 2])
    }

    pub(super) fn scaled(codes: [u32; 8], sub_scales: [i8; 2]) -> Self {
        Self { codes, sub_scales, sub_mins: [1; 2] }
    }

    /// Packs the sub-scales and sub-minimums into two bytes:
    ///
    /// - with no minimum, the sub-scale of each half
    /// - with one minimum, the sub-scale and then the sub-minimum
    /// - with a minimum for each half, that half's sub-scale in the low nibble and its sub-minimum in the
    ///   high one
    #[inline(always)]
    pub fn sub_scale_bytes(&self, shape: QuantShape) -> [u8; 2] {
        let [sub_scales, mins] = [self.sub_scales, self.sub_mins].map(|pair| [pair[0] as u8, pair[1] as u8]);
        if shape.has_min_per_half() {
            [sub_scales[0] | mins[0] << 4, sub_scales[1] | mins[1] << 4]
        } else {
            [sub_scales[0], if shape.has_min { mins[0] } else { sub_scales[1] }]
        }
    }

    /// Undoes [`sub_scale_bytes`](Self::sub_scale_bytes).
    pub fn set_sub_scales(&mut self, shape: QuantShape, bytes: [u8; 2]) {
        if shape.has_min_per_half() {
            self.sub_scales = bytes.map(|byte| (byte & 0xf) as i8);
            self.sub_mins = bytes.map(|byte| (byte >> 4) as i8);
        } else {
            self.sub_scales = [bytes[0] as i8, bytes[usize::from(!shape.has_min)] as i8];
            self.sub_mins = [bytes[1] as i8; 2];
        }
    }
}

/// A format that stores blocks of small integer codes with shared scales.
pub struct Format {
    pub shape: QuantShape,
    /// The size of a block.
    pub bytes: usize,
    /// Unpacks sub-block `index` of a block.
    pub unpack: fn(block: &[u8], index: usize) -> SubBlock,
    /// The byte offset of the block's scale. The scale of the minimums follows it.
    pub(super) scale_at: usize,
    /// Whether the scale is spread over the top nibbles of four u16s, as in IQ1_M.
    pub(super) has_split_scale: bool,
    /// A power of two that multiplies the scale, so that sub-scales can be integers.
    pub(super) unit: f32,
    /// The signed value of each code, if the shape has a lookup table.
    pub(super) levels: [i8; 16],
}

/// A [`Format`] as a type, so that repacking can inline its unpacker.
pub trait BlockFormat: 'static {
    const FORMAT: &'static Format;
    type Quant: Quant;
}

const HALF: usize = SUB_BLOCK / 2;
const SIGN: u16 = 0x8000;

/// With its fields moved into place, an f16 is an f32 that is this many times too small.
const F16_TO_F32: f32 = f32::from_bits((127 + 112) << 23);

/// The least bf16 whose product with the greatest MXFP4 level overflows.
const MIN_OVERFLOWING_BF16: u16 = 0x7e00;

impl Format {
    pub(super) const fn new(shape: QuantShape, bytes: usize, unpack: fn(&[u8], usize) -> SubBlock) -> Self {
        Self { shape, bytes, unpack, scale_at: 0, has_split_scale: false, unit: 1.0, levels: [0; 16] }
    }

    /// The unsigned value of each code, if the shape has a lookup table.
    pub fn table(&self) -> [u8; 16] {
        self.levels.map(|level| (level as u8).wrapping_add(self.shape.offset() as u8))
    }

    /// The bits of a block's `scale` and `min_scale`, as 16-bit floats of the shape's kind.
    #[inline(always)]
    pub fn scale_bits(&self, block: &[u8]) -> [u16; 2] {
        let shape = self.shape;
        let at = self.scale_at;
        if shape.scales == ScaleKind::BF16 {
            // MXFP4's E8M0 exponent. Its bias is 128 here, since the levels are doubled, so the lowest two
            // are subnormal.
            let exponent = u16::from(block[at]);
            return [if exponent < 2 { 0x20 << exponent } else { (exponent - 1) << 7 }, 0];
        }
        if shape.scales == ScaleKind::Float8 {
            return [f16::ONE.to_bits(), 0];
        }
        if self.has_split_scale {
            return [
                (0..4).fold(0, |bits, nibble| bits | (u16_at(block, at + 2 * nibble) >> 12) << (4 * nibble)),
                0,
            ];
        }
        let min = if shape.has_min { u16_at(block, at + 2) ^ min_sign(shape) } else { 0 };
        [u16_at(block, at), min]
    }

    /// Converts one of the [`scale_bits`](Self::scale_bits) to f32, exactly.
    #[inline(never)]
    pub fn scale_to_f32(&self, bits: u16) -> f32 {
        match self.shape.scales {
            ScaleKind::BF16 => bf16::from_bits(bits).to_f32(),
            _ => f16::from_bits(bits).to_f32() * self.unit,
        }
    }

    /// Whether every code gives a finite weight with these [`scale_bits`](Self::scale_bits).
    #[inline(always)]
    pub fn are_finite(&self, scale_bits: [u16; 2]) -> bool {
        if self.shape.scales == ScaleKind::BF16 {
            return scale_bits[0] < MIN_OVERFLOWING_BF16;
        }
        f16::from_bits(scale_bits[0]).is_finite() & f16::from_bits(scale_bits[1]).is_finite()
    }

    /// Overwrites a block's `scale` and `min_scale` with the nearest values that it can hold. If it has
    /// only its groups' scales, each becomes `scale`.
    pub fn set_scales(&self, block: &mut [u8], scale: f32, min_scale: f32) {
        let out = &mut block[self.scale_at..];
        if self.shape.scales == ScaleKind::BF16 {
            out[0] = (((scale * core::f32::consts::SQRT_2).to_bits() >> 23) as u8).saturating_add(1);
            return;
        }
        if self.shape.scales == ScaleKind::Float8 {
            out[..self.shape.block_size / self.shape.group_size].fill(codebook::to_e4m3(scale));
            return;
        }
        let bits = f16::from_f32(scale / self.unit).to_bits();
        if self.has_split_scale {
            for nibble in 0..4 {
                out[2 * nibble + 1] = out[2 * nibble + 1] & 0xf | ((bits >> (4 * nibble)) as u8) << 4;
            }
            return;
        }
        out[..2].copy_from_slice(&bits.to_le_bytes());
        if self.shape.has_min {
            let bits = f16::from_f32(min_scale).to_bits() ^ min_sign(self.shape);
            out[2..4].copy_from_slice(&bits.to_le_bytes());
        }
    }

    /// Dequantises whole blocks.
    #[inline(never)]
    pub fn decode(&self, bytes: &[u8], out: &mut [f32]) {
        let blocks = out.as_chunks_mut().0.chunks_mut(self.shape.sub_blocks());
        for (sub_blocks, block) in blocks.zip(bytes.chunks_exact(self.bytes)) {
            let scales = self.scale_bits(block).map(|bits| self.scale_to_f32(bits));
            for (index, out) in sub_blocks.iter_mut().enumerate() {
                self.decode_sub_block(&(self.unpack)(block, index), scales, out);
            }
        }
    }

    #[inline(never)]
    pub fn decode_sub_block(
        &self,
        sub_block: &SubBlock,
        [scale, min_scale]: [f32; 2],
        out: &mut [f32; SUB_BLOCK],
    ) {
        let mut levels = sub_block.codes.map(u32::to_le_bytes);
        let levels = levels.as_flattened_mut();
        if self.shape.has_table() {
            levels.iter_mut().for_each(|code| *code = self.levels[usize::from(*code % 16)] as u8);
        } else if self.shape.bits == 1 {
            levels.iter_mut().for_each(|code| *code *= 2);
        }
        let offset = if self.shape.has_table() { 0 } else { self.shape.offset() as u8 };
        let halves = out.as_chunks_mut::<HALF>().0.iter_mut().zip(levels.as_chunks::<HALF>().0);
        for (half, (out, levels)) in halves.enumerate() {
            let sub_scale = sub_block.sub_scales[half];
            let scale = match self.shape.scales {
                ScaleKind::Float8 => f32::from_bits(u32::from(sub_scale as u8) << 20) * F16_TO_F32,
                _ => scale * f32::from(sub_scale),
            };
            let min = min_scale * f32::from(sub_block.sub_mins[half]);
            *out = levels.map(|level| scale * f32::from(level.wrapping_sub(offset) as i8) - min);
        }
    }
}

/// The sign bit to flip in a stored minimum: Q4_1 and Q5_1 store a value to add, and the K-quants one to
/// subtract.
const fn min_sign(shape: QuantShape) -> u16 {
    if shape.has_sub_scales() { 0 } else { SIGN }
}

pub(super) const NIBBLES: u32 = 0x0f0f_0f0f;

#[inline(always)]
pub(super) fn u16_at(block: &[u8], at: usize) -> u16 {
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

/// `bits` has one bit for each of 32 codes. This puts the four of `quad` in the lowest bit of each byte of a
/// word.
#[inline(always)]
pub(super) fn spread_bits(bits: u32, quad: usize) -> u32 {
    // The product copies four adjacent bits 7 places apart.
    (((bits >> (4 * quad)) & 0xf) * 0x0020_4081) & 0x0101_0101
}
