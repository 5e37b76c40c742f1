//! How the cache stores keys and values.

use half::f16;

use crate::format::PART;

/// A quantised type stores each 32 dimensions of a head as whole numbers, with one f16 to multiply them by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum CacheType {
    #[default]
    F16,
    Q8_0,
    Q4_0,
}

/// The cache saturates, since one infinity would spoil every later row.
fn to_half(value: f32) -> f16 {
    f16::from_f32(value.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()))
}

impl CacheType {
    pub const NAMES: [&str; 3] = ["f16", "q8_0", "q4_0"];

    pub fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().zip([Self::F16, Self::Q8_0, Self::Q4_0]).find(|it| *it.0 == name).map(|it| it.1)
    }

    /// For one dimension.
    pub fn bits(self) -> usize {
        match self {
            Self::F16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    /// For one key or one value.
    pub fn head_bytes(self, size: usize) -> usize {
        match self {
            Self::F16 => 2 * size,
            _ => size.div_ceil(PART) * (PART * self.bits() / 8 + 2),
        }
    }

    /// The lowest code. A block's value of the greatest magnitude gets it, so four bits waste none.
    pub fn lowest_code(self) -> f32 {
        if self == Self::Q4_0 { -8.0 } else { -128.0 }
    }

    /// Gives the bits of the scale, and the codes, for up to 32 values.
    pub fn quantise(self, block: &[f32]) -> (u16, [i8; PART]) {
        let extreme = block.iter().fold(0.0, |best: f32, &x| if x.abs() > best.abs() { x } else { best });
        let (lowest, mut codes) = (self.lowest_code(), [0; PART]);
        let scale = to_half(extreme / lowest);
        let step = if scale.to_f32() == 0.0 { 1.0 } else { scale.to_f32() };
        for (code, value) in codes.iter_mut().zip(block) {
            // Adding and subtracting this rounds to the nearest even number, with no call.
            const ROUNDER: f32 = 12_582_912.0;
            *code = ((value / step).clamp(lowest, -1.0 - lowest) + ROUNDER - ROUNDER) as i8;
        }
        (scale.to_bits(), codes)
    }

    /// Replaces a head's values with those that the cache would give back.
    pub fn round(self, head: &mut [f32]) {
        if self == Self::F16 {
            return head.iter_mut().for_each(|value| *value = to_half(*value).to_f32());
        }
        for block in head.chunks_mut(PART) {
            let (scale, codes) = self.quantise(block);
            let scale = f16::from_bits(scale).to_f32();
            block.iter_mut().zip(codes).for_each(|(value, code)| *value = scale * f32::from(code));
        }
    }
}
