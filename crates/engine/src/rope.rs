//! Rotary position embedding. Every back end takes its angles from here.

use alloc::vec::Vec;

use crate::weights::WeightId;

/// Rotates pairs of the first `dimensions` values of each head.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Rope {
    pub dimensions: usize,
    /// Whether a pair is one value from each half. Otherwise it is two neighbours.
    pub is_split: bool,
    pub base: f32,
    /// Positions are divided by this.
    pub stretch: f32,
    /// For YaRN: the stretch sets in gradually between these two pairs.
    pub ramp: Option<[f32; 2]>,
    /// A vector that divides each pair's frequency.
    pub divisors: Option<WeightId>,
    /// Multiplies the rotated values.
    pub magnitude: f32,
}

impl Rope {
    pub const fn plain(dimensions: usize, is_split: bool, base: f32) -> Self {
        Self { dimensions, is_split, base, stretch: 1.0, ramp: None, divisors: None, magnitude: 1.0 }
    }

    /// Radians per position, for each pair.
    pub fn frequencies(&self, divisors: Option<&[f32]>) -> Vec<f64> {
        let frequency = |pair: usize| {
            let stretched = self
                .ramp
                .map_or(1.0, |[first, last]| ((pair as f32 - first) / (last - first)).clamp(0.0, 1.0));
            let factor = f64::from(1.0 - stretched) + f64::from(stretched) / f64::from(self.stretch);
            let divisor = divisors.map_or(1.0, |divisors| divisors[pair].into());
            libm::pow(self.base.into(), -2.0 * pair as f64 / self.dimensions as f64) * factor / divisor
        };
        (0..self.dimensions / 2).map(frequency).collect()
    }

    /// Cosine and sine. The angle is an f64, since an f32 loses it at long positions.
    pub fn rotation(&self, frequency: f64, position: u32) -> [f32; 2] {
        let (sine, cosine) = libm::sincos(frequency * f64::from(position));
        [cosine as f32 * self.magnitude, sine as f32 * self.magnitude]
    }

    #[inline]
    pub fn rotate(&self, head: &mut [f32], rotations: &[[f32; 2]]) {
        let turn = |x: &mut f32, y: &mut f32, [cosine, sine]: [f32; 2]| {
            (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
        };
        if self.is_split {
            let (first, second) = head.split_at_mut(rotations.len());
            first.iter_mut().zip(second).zip(rotations).for_each(|((x, y), &by)| turn(x, y, by));
        } else {
            head.as_chunks_mut().0.iter_mut().zip(rotations).for_each(|([x, y], &by)| turn(x, y, by));
        }
    }
}
