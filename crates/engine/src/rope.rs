//! Rotary position embedding. Every back end takes its angles from here.

use alloc::vec::Vec;

use crate::weights::WeightId;

/// Rotates adjacent pairs of the first `dimensions` values of each head.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Rope {
    pub dimensions: usize,
    pub base: f32,
    /// Positions are divided by this.
    pub stretch: f32,
    /// A vector that divides each pair's frequency.
    pub divisors: Option<WeightId>,
}

impl Rope {
    /// Radians per position, for each pair.
    pub fn frequencies(&self, divisors: Option<&[f32]>) -> Vec<f64> {
        let frequency = |pair: usize| {
            let divisor = f64::from(self.stretch) * divisors.map_or(1.0, |divisors| divisors[pair].into());
            libm::pow(self.base.into(), -2.0 * pair as f64 / self.dimensions as f64) / divisor
        };
        (0..self.dimensions / 2).map(frequency).collect()
    }
}

/// Cosine and sine. The angle is an f64, since an f32 loses it at long positions.
pub fn rotation(frequency: f64, position: u32) -> [f32; 2] {
    let (sine, cosine) = libm::sincos(frequency * f64::from(position));
    [cosine as f32, sine as f32]
}

#[inline]
pub fn rotate(head: &mut [f32], rotations: &[[f32; 2]]) {
    for (pair, &[cosine, sine]) in head.as_chunks_mut().0.iter_mut().zip(rotations) {
        let [x, y] = *pair;
        *pair = [x * cosine - y * sine, x * sine + y * cosine];
    }
}
