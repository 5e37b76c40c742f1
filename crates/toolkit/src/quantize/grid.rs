//! The values that a type can hold, and the search for a group's best scale among them.
//!
//! A weight is `step × level − min`. All of this works on many rows at once, one in each lane.

use std::array::from_fn;

use minnow_engine::format::{Format, PART, TensorType};

use super::packing::{FACTORS, Fields, Packing};
use crate::math::{ROUNDER, clamp};

pub const LANES: usize = 32;
pub type Lanes = [f32; LANES];

#[inline(always)]
pub fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (lane, out) in lanes.iter_mut().enumerate() {
        *out = value(lane);
    }
    lanes
}

#[inline(always)]
pub fn over(top: f32, bottom: f32) -> f32 {
    if bottom.abs() > 1e-30 { top / bottom } else { 0.0 }
}

/// The nearest f16.
#[inline(always)]
pub fn to_half(x: f32) -> f32 {
    let x = clamp(x, -65504.0, 65504.0);
    let power = f32::from_bits((x.to_bits() & 0x7f80_0000).max(0x3880_0000));
    x + power * 12288.0 - power * 12288.0
}

pub struct Grid {
    pub format: &'static Format,
    pub packing: Packing,
    /// Levels are the whole numbers between these, unless there is a table.
    lowest: f32,
    highest: f32,
    table: Option<[f32; 16]>,
    /// The code of each level, as a byte.
    pub codes: [u8; 256],
    /// The least and the greatest multiple of a block's scale, where its groups share one.
    pub factors: Option<[f32; 2]>,
    /// Where to put a group's extremes. With no minimum, the level of its largest value. With one, how many
    /// steps of the lowest and the highest values to cut off.
    candidates: Vec<[f32; 2]>,
}

/// How a group's errors count. Column `j` costs `weights[j] × (error[j] + Σ feedback[j][i] × error[i])²`, over
/// the columns before it, so each can make up for those.
pub struct Cost {
    pub size: usize,
    pub weights: [f32; PART],
    pub feedback: Option<[[f32; PART]; PART]>,
}

impl Cost {
    /// `Σ feedback[column][i] × values[i]`.
    #[inline(always)]
    pub fn carried(&self, column: usize, values: &[Lanes; PART]) -> Lanes {
        let mut sum = [0.0; LANES];
        if let Some(feedback) = &self.feedback {
            for (share, values) in feedback[column][..column].iter().zip(values) {
                sum = lanes(|lane| sum[lane] + share * values[lane]);
            }
        }
        sum
    }
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub step: Lanes,
    pub min: Lanes,
    pub levels: [Lanes; PART],
    pub loss: Lanes,
}

impl Choice {
    const NONE: Self =
        Self { step: [0.0; _], min: [0.0; _], levels: [[0.0; _]; _], loss: [f32::INFINITY; _] };

    #[inline(always)]
    fn keep_better(&mut self, other: &Self, size: usize) {
        let pick = |mine: &Lanes, theirs: &Lanes| {
            lanes(|lane| if other.loss[lane] < self.loss[lane] { theirs[lane] } else { mine[lane] })
        };
        for column in 0..size {
            self.levels[column] = pick(&self.levels[column], &other.levels[column]);
        }
        (self.step, self.min, self.loss) =
            (pick(&self.step, &other.step), pick(&self.min, &other.min), pick(&self.loss, &other.loss));
    }
}

/// A group to round.
struct Aim<'a> {
    cost: &'a Cost,
    /// The values, and a minimum of one, with the feedback applied.
    values: [Lanes; PART],
    ones: [f32; PART],
    /// The block's scale and that of its minima, if the steps must be multiples of them.
    scales: Option<&'a [Lanes; 2]>,
}

fn spread(from: f32, to: f32, count: usize) -> impl Iterator<Item = f32> + Clone {
    (0..count).map(move |at| from + (to - from) * at as f32 / (count - 1) as f32)
}

impl Grid {
    /// None for the floats.
    pub fn of(kind: TensorType) -> Option<Self> {
        let format = kind.format()?;
        let (shape, packing) = (format.shape, Packing::learn(format));
        let level = |code: usize| {
            let value = if shape.has_table() { format.table()[code] } else { code as u8 };
            value.wrapping_sub(shape.offset() as u8) as i8
        };
        let mut codes = [0; 256];
        (0..1 << shape.bits).for_each(|code| codes[usize::from(level(code) as u8)] = code as u8);
        // Some of llama.cpp's kernels negate a weight, which −128 would not survive.
        let (lowest, highest) = (f32::from(level(0).max(-127)), f32::from(level((1 << shape.bits) - 1)));
        let cuts = spread(-0.3, 0.9, 5);
        let candidates = match (shape.has_min, shape.bits) {
            (true, _) => cuts.clone().flat_map(|low| cuts.clone().map(move |high| [low, high])).collect(),
            (false, 8) => spread(120.0, 127.0, 8).map(|level| [level, 0.0]).collect(),
            (false, bits) => {
                let room = 0.6 / (bits as f32).exp2().sqrt();
                let levels = spread(-1.0, 1.5, 20).map(|at| lowest * (1.0 + room * at));
                levels
                    .chain(spread(-0.5, 1.5, 10).map(|at| highest * (1.0 + room * at)))
                    .map(|level| [level, 0.0])
                    .collect()
            }
        };
        let factors =
            shape.has_factors().then(|| <[i8; 2]>::from(packing.range(FACTORS).into_inner()).map(f32::from));
        let table = shape.has_table().then(|| from_fn(|code| level(code).into()));
        Some(Self { format, packing, lowest, highest, table, codes, factors, candidates })
    }

    /// For a type with one scale in a block: appends the block, if each value is exactly a level times `step`.
    pub fn pack_on_step(&self, values: &[f32], step: f32, out: &mut Vec<u8>) -> bool {
        let (mut fields, step): (Fields, _) = ([0; _], to_half(step));
        for (field, &value) in fields.iter_mut().zip(values) {
            let level = over(value, step) + ROUNDER - ROUNDER;
            if level * step != value || !(-self.highest - 1.0..=self.highest).contains(&level) {
                return false;
            }
            *field = self.codes[usize::from(level as i8 as u8)];
        }
        let start = out.len();
        out.resize(start + self.format.bytes, 0);
        self.format.set_scales(&mut out[start..], step, 0.0);
        self.packing.pack(&fields, &mut out[start..]);
        true
    }

    #[inline(always)]
    fn nearest(&self, wanted: Lanes) -> Lanes {
        let Some(table) = &self.table else {
            return lanes(|lane| clamp(wanted[lane], self.lowest, self.highest) + ROUNDER - ROUNDER);
        };
        let mut level = [table[0]; LANES];
        for pair in table.windows(2) {
            level = lanes(|lane| if 2.0 * wanted[lane] > pair[0] + pair[1] { pair[1] } else { level[lane] });
        }
        level
    }

    /// The nearest step, or with `which` as 1 the nearest minimum, that a block can store.
    #[inline(always)]
    fn snap(&self, aim: &Aim, which: usize, wanted: Lanes) -> Lanes {
        match (self.factors, aim.scales) {
            (Some([low, high]), Some(scales)) => lanes(|lane| {
                let scale = scales[which][lane];
                scale * (clamp(over(wanted[lane], scale), low, high) + ROUNDER - ROUNDER)
            }),
            (Some([low, _]), None) => {
                lanes(|lane| if low == 0.0 && wanted[lane] < 0.0 { 0.0 } else { wanted[lane] })
            }
            (None, _) => lanes(|lane| to_half(wanted[lane])),
        }
    }

    /// Rounds with one step and minimum, and then moves those to suit the levels, by least squares.
    #[inline(always)]
    fn attempt(&self, aim: &Aim, step: Lanes, min: Lanes, out: &mut Choice) {
        let (cost, inverse) = (aim.cost, lanes(|lane| over(1.0, step[lane])));
        // Sums of products of the residual, the level and the one, each with its feedback.
        let ([mut rr, mut rl, mut ll, mut ro, mut lo], mut oo) = ([[0.0; LANES]; 5], 0.0);
        for column in 0..cost.size {
            let (carried, weight, one) =
                (cost.carried(column, &out.levels), cost.weights[column], aim.ones[column]);
            let value = lanes(|lane| aim.values[column][lane] + min[lane] * one);
            out.levels[column] = self.nearest(lanes(|lane| value[lane] * inverse[lane] - carried[lane]));
            let level = lanes(|lane| out.levels[column][lane] + carried[lane]);
            let residual = lanes(|lane| value[lane] - step[lane] * level[lane]);
            rr = lanes(|lane| rr[lane] + weight * residual[lane] * residual[lane]);
            rl = lanes(|lane| rl[lane] + weight * residual[lane] * level[lane]);
            ll = lanes(|lane| ll[lane] + weight * level[lane] * level[lane]);
            if self.format.shape.has_min {
                ro = lanes(|lane| ro[lane] + weight * one * residual[lane]);
                lo = lanes(|lane| lo[lane] + weight * one * level[lane]);
                oo += weight * one * one;
            }
        }
        let free = |lane: usize| ll[lane] - lo[lane] * over(lo[lane], oo);
        let moved = |lane: usize| {
            let is_sound = free(lane) > 1e-4 * ll[lane];
            if is_sound { over(rl[lane] - lo[lane] * over(ro[lane], oo), free(lane)) } else { 0.0 }
        };
        out.step = self.snap(aim, 0, lanes(|lane| step[lane] + moved(lane)));
        let ds = lanes(|lane| out.step[lane] - step[lane]);
        if self.format.shape.has_min {
            out.min = self.snap(aim, 1, lanes(|lane| min[lane] + over(ds[lane] * lo[lane] - ro[lane], oo)));
        }
        out.loss = lanes(|lane| {
            let (ds, dm) = (ds[lane], out.min[lane] - min[lane]);
            rr[lane]
                + ds * (ds * ll[lane] - 2.0 * rl[lane])
                + dm * (dm * oo + 2.0 * (ro[lane] - ds * lo[lane]))
        });
    }

    /// Tries each candidate, and gives each lane its best.
    #[inline(always)]
    pub fn choose(&self, values: &[Lanes; PART], cost: &Cost, scales: Option<&[Lanes; 2]>) -> Choice {
        let mut aim = Aim { cost, values: *values, ones: [1.0; PART], scales };
        let (mut low, mut high) = (values[0], values[0]);
        for (column, own) in values.iter().enumerate().take(cost.size) {
            let carried = cost.carried(column, values);
            aim.values[column] = lanes(|lane| own[lane] + carried[lane]);
            aim.ones[column] +=
                cost.feedback.as_ref().map_or(0.0, |rows| rows[column][..column].iter().sum());
            low = lanes(|lane| if own[lane] < low[lane] { own[lane] } else { low[lane] });
            high = lanes(|lane| if own[lane] > high[lane] { own[lane] } else { high[lane] });
        }
        if self.format.shape.has_min && self.factors.is_some() {
            // A block's minima share a sign.
            low = lanes(|lane| low[lane].min(0.0));
        }
        let extreme = lanes(|lane| if -low[lane] > high[lane] { low[lane] } else { high[lane] });
        let (mut best, mut next) = (Choice::NONE, Choice::NONE);
        for &[first, second] in &self.candidates {
            let (step, min) = if self.format.shape.has_min {
                let step = lanes(|lane| (high[lane] - low[lane]) / (self.highest + first + second));
                (step, self.snap(&aim, 1, lanes(|lane| -low[lane] - first * step[lane])))
            } else {
                (lanes(|lane| extreme[lane] / first), [0.0; LANES])
            };
            self.attempt(&aim, self.snap(&aim, 0, step), min, &mut next);
            best.keep_better(&next, cost.size);
        }
        self.attempt(&aim, best.step, best.min, &mut next);
        best.keep_better(&next, cost.size);
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn to_half_matches_the_half_crate() {
        for bits in (0x3000_0000..0x477f_e000u32).step_by(4099) {
            for x in [f32::from_bits(bits), -f32::from_bits(bits)] {
                assert_eq!(to_half(x), half::f16::from_f32(x).to_f32(), "{x}");
            }
        }
    }
}
