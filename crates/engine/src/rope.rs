//! RoPE, the rotary position embedding (Su et al., 2021), with linear, YaRN (Peng et al., 2023) and
//! per-frequency scaling. Every back end takes its angles from here.

use alloc::vec::Vec;

use crate::{batch::Row, weights::WeightId};

/// Rotates pairs of the first `dimensions` values of each head.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Rope {
    pub dimensions: usize,
    /// Whether value `i` pairs with `i + dimensions / 2`, as in GPT-NeoX. Otherwise `2i` pairs with `2i + 1`.
    pub is_neox: bool,
    /// The θ of the paper: pair `i` turns by `freq_base ^ (−2i / dimensions)` radians per position.
    pub freq_base: f32,
    /// Positions are divided by this (position interpolation). It is 1 for no scaling.
    pub scaling_factor: f32,
    /// YaRN's correction range. Pairs before the first index are not scaled, pairs after the second are fully
    /// scaled, and those between are blended linearly.
    pub yarn_ramp: Option<[f32; 2]>,
    /// `[dimensions / 2]`: a divisor of each pair's frequency, as in Llama 3.1 and LongRoPE.
    pub freq_factors: Option<WeightId>,
    /// Multiplies the rotated values.
    pub attn_factor: f32,
    /// Only queries are rotated with this.
    pub query_scaling: Option<QueryScaling>,
    pub axes: RopeAxes,
}

/// Which of a row's positions turns each pair.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum RopeAxes {
    /// Its position in the sequence turns them all.
    Sequence,
    /// Interleaved M-RoPE, as in Qwen3-VL: pairs take the three [`Row::axes`] in turn, until the second and the
    /// third have had this many each.
    Interleaved([usize; 2]),
    /// An image encoder's 2-D RoPE: the first half of the pairs take the second axis, and the rest the third.
    /// Both halves have the same frequencies. If `is_split`, each half of a head pairs its values within itself.
    Grid { is_split: bool },
}

/// Attention temperature tuning, as in Llama 4 and Ministral 3: a query is multiplied by
/// `1 + beta × ln(1 + ⌊position / interval⌋)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct QueryScaling {
    pub beta: f32,
    pub interval: usize,
}

impl Rope {
    pub const fn unscaled(dimensions: usize, is_neox: bool, freq_base: f32) -> Self {
        Self {
            dimensions,
            is_neox,
            freq_base,
            scaling_factor: 1.0,
            yarn_ramp: None,
            freq_factors: None,
            attn_factor: 1.0,
            query_scaling: None,
            axes: RopeAxes::Sequence,
        }
    }

    /// Radians per position, for each pair.
    pub fn frequencies(&self, freq_factors: Option<&[f32]>) -> Vec<f64> {
        let frequency = |pair: usize| {
            let ramp = self
                .yarn_ramp
                .map_or(1.0, |[first, last]| ((pair as f32 - first) / (last - first)).clamp(0.0, 1.0));
            let factor = f64::from(1.0 - ramp) + f64::from(ramp) / f64::from(self.scaling_factor);
            let divisor = freq_factors.map_or(1.0, |freq_factors| freq_factors[pair].into());
            let pair =
                if let RopeAxes::Grid { .. } = self.axes { 2 * pair % (self.dimensions / 2) } else { pair };
            libm::pow(self.freq_base.into(), -2.0 * pair as f64 / self.dimensions as f64) * factor / divisor
        };
        (0..self.dimensions / 2).map(frequency).collect()
    }

    /// The cosine and sine of a pair's angle, times the rotated values' factor. The angle is an f64, since an f32 is too
    /// imprecise at large positions.
    pub fn rotation(&self, frequency: f64, position: u32) -> [f32; 2] {
        let (sine, cosine) = libm::sincos(frequency * f64::from(position));
        let scaled = |QueryScaling { beta, interval }| {
            self.attn_factor * (1.0 + beta * libm::logf((1 + position as usize / interval) as f32))
        };
        let factor = self.query_scaling.map_or(self.attn_factor, scaled);
        [cosine as f32 * factor, sine as f32 * factor]
    }

    /// A row's [`rotation`](Self::rotation) for each of the [`frequencies`](Self::frequencies).
    pub fn rotations(&self, frequencies: &[f64], row: &Row) -> impl Iterator<Item = [f32; 2]> {
        let position = move |pair: usize| match self.axes {
            RopeAxes::Sequence => row.position,
            RopeAxes::Interleaved(counts) => {
                let axis = pair % 3;
                row.axes[if axis > 0 && pair / 3 < counts[axis - 1] { axis } else { 0 }]
            }
            RopeAxes::Grid { .. } => row.axes[1 + 2 * pair / frequencies.len()],
        };
        frequencies.iter().enumerate().map(move |(pair, &frequency)| self.rotation(frequency, position(pair)))
    }

    /// In the GPT-NeoX style, how far apart the two values of a pair are.
    pub fn neox_distance(&self) -> usize {
        self.dimensions / if self.axes == (RopeAxes::Grid { is_split: true }) { 4 } else { 2 }
    }

    /// Rotates one head in place. `rotations`: `[dimensions / 2]`, from [`rotation`](Self::rotation).
    #[inline]
    pub fn rotate(&self, head: &mut [f32], rotations: &[[f32; 2]]) {
        let rotate_pair = |x: &mut f32, y: &mut f32, [cosine, sine]: [f32; 2]| {
            (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
        };
        if self.is_neox {
            let distance = self.neox_distance();
            // There is one run of pairs, or two in a split grid. Zipped chunks would cost divisions for every head.
            let mut pair = 0;
            while pair < rotations.len() {
                let (first, second) = head[2 * pair..].split_at_mut(distance);
                let run = first.iter_mut().zip(second).zip(&rotations[pair..]);
                run.for_each(|((x, y), &by)| rotate_pair(x, y, by));
                pair += distance;
            }
        } else {
            head.as_chunks_mut().0.iter_mut().zip(rotations).for_each(|([x, y], &by)| rotate_pair(x, y, by));
        }
    }
}
