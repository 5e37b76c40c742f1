//! The element types of the KV cache: f16, or quantised to 8 or 4 bits.

use half::f16;

use crate::format::SUB_BLOCK;

/// A quantised type stores each block of 32 dimensions of a head as integers, with one f16 scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum KvCacheType {
    #[default]
    F16,
    Q8_0,
    Q4_0,
}

/// Saturates on overflow, since one infinity in the KV cache would spoil every later token.
fn to_half(value: f32) -> f16 {
    f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()))
}

impl KvCacheType {
    pub const NAMES: [&str; 3] = ["f16", "q8_0", "q4_0"];

    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().zip([Self::F16, Self::Q8_0, Self::Q4_0]).find(|it| *it.0 == name).map(|it| it.1)
    }

    /// Bits per element, not counting scales.
    pub fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    /// The bytes of one head's key, or its value, at one position.
    pub fn head_bytes(self, size: usize) -> usize {
        match self {
            Self::F16 => 2 * size,
            _ => size.div_ceil(SUB_BLOCK) * (SUB_BLOCK * self.bits() / 8 + 2),
        }
    }

    /// The lowest quantised value. A block's element of the greatest magnitude maps to it, so that Q4_0 uses
    /// all of its 16 levels.
    pub fn lowest_code(self) -> f32 {
        if self == Self::Q4_0 { -8.0 } else { -128.0 }
    }

    /// Quantises up to 32 values. Returns the bits of the f16 scale, and the integer codes.
    pub fn quantise(self, block: &[f32]) -> (u16, [i8; SUB_BLOCK]) {
        let signed_max = block.iter().fold(0.0, |best: f32, &x| if x.abs() > best.abs() { x } else { best });
        let lowest = self.lowest_code();
        let mut codes = [0; SUB_BLOCK];
        let scale = to_half(signed_max / lowest);
        let step = if scale.to_f32() == 0.0 { 1.0 } else { scale.to_f32() };
        for (code, value) in codes.iter_mut().zip(block) {
            // Adding and subtracting 1.5 × 2²³ rounds to the nearest integer, ties to even, with no call to
            // libm.
            const ROUNDER: f32 = 12_582_912.0;
            *code = ((value / step).clamp(lowest, -1.0 - lowest) + ROUNDER - ROUNDER) as i8;
        }
        (scale.to_bits(), codes)
    }

    /// Quantises and dequantises a head in place, giving the values that the KV cache would return.
    pub fn round(self, head: &mut [f32]) {
        if self == Self::F16 {
            return head.iter_mut().for_each(|value| *value = to_half(*value).to_f32());
        }
        for block in head.chunks_mut(SUB_BLOCK) {
            let (scale, codes) = self.quantise(block);
            let scale = f16::from_bits(scale).to_f32();
            block.iter_mut().zip(codes).for_each(|(value, code)| *value = scale * f32::from(code));
        }
    }
}
