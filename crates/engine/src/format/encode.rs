//! Round-to-nearest (RTN) quantisation, for the types that need no search: the floats, Q8_0 and Q4_0.

use alloc::vec::Vec;
use core::array;

use half::{bf16, f16};

use super::{SUB_BLOCK, TensorType};
use crate::{Result, bail, ensure};

impl TensorType {
    /// Appends the encoding of `values`, which fill whole blocks.
    pub fn encode(self, values: &[f32], out: &mut Vec<u8>) -> Result<()> {
        let blocks = values.as_chunks::<SUB_BLOCK>().0;
        let limit = if matches!(self, Self::F32 | Self::BF16) { f32::MAX } else { f16::MAX.to_f32() };
        ensure!(
            values.iter().all(|value| value.abs() <= limit),
            CorruptModel,
            "a weight is not a number, or is too large for {}",
            self.name()
        );
        match self {
            Self::F32 => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
            Self::F16 => out.extend(values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes())),
            Self::BF16 => out.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes())),
            Self::Q8_0 => blocks.iter().for_each(|block| encode_q8_0(block, out)),
            Self::Q4_0 => blocks.iter().for_each(|block| encode_q4_0(block, out)),
            _ => bail!(InvalidArgument, "cannot write {}", self.name()),
        }
        Ok(())
    }
}

/// The first value of the greatest magnitude, with its sign.
fn signed_max(block: &[f32; SUB_BLOCK]) -> f32 {
    block.iter().fold(0.0, |best, &value| if value.abs() > f32::abs(best) { value } else { best })
}

/// Writes the scale, and returns what to multiply a weight by to get its code.
fn write_scale(scale: f32, out: &mut Vec<u8>) -> f32 {
    out.extend(f16::from_f32(scale).to_le_bytes());
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

fn encode_q8_0(block: &[f32; SUB_BLOCK], out: &mut Vec<u8>) {
    let inverse_scale = write_scale(signed_max(block).abs() / 127.0, out);
    out.extend(block.map(|value| libm::roundf(value * inverse_scale) as i8 as u8));
}

fn encode_q4_0(block: &[f32; SUB_BLOCK], out: &mut Vec<u8>) {
    // The value of the greatest magnitude maps to −8, the one level that has no positive counterpart.
    let inverse_scale = write_scale(signed_max(block) / -8.0, out);
    let codes = block.map(|value| ((value * inverse_scale + 8.5) as u8).min(15));
    out.extend(array::from_fn::<u8, 16, _>(|i| codes[i] | codes[i + 16] << 4));
}
