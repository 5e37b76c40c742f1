//! The quantization grid of a ggml type, and the search for a group's best scale on it.
//!
//! A weight is `step × level − min`. A group is the 16 or 32 weights that share a step and a minimum. In K-quants
//! and IQ4_XS, the step is an integer sub-block scale times the super-block's f16 scale.
//!
//! The search works on 32 matrix rows at once, one in each SIMD lane: a group is `[column][lane]`.

use std::array::from_fn;

use minnow_engine::format::{Format, SUB_BLOCK, TensorType};

use super::packing::{Fields, Packing, SUB_SCALES};
use crate::common::float::{ROUNDING_BIAS, clamp, round_to_f16, safe_div};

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

pub struct Grid {
    pub format: &'static Format,
    pub packing: Packing,
    /// Levels are the integers between these, unless there is a lookup table (the IQ4 types).
    lowest: f32,
    highest: f32,
    table: Option<[f32; 16]>,
    /// The stored code of each level, indexed by the level as a byte.
    pub codes: [u8; 256],
    /// The least and the greatest sub-block scale, for types whose groups share a super-block scale.
    pub sub_scale_range: Option<[f32; 2]>,
    /// The clippings that the search tries. For a symmetric type, the level that the value of largest magnitude
    /// maps to. For a type with a minimum, how many steps to clip at the low end and at the high end.
    candidates: Vec<[f32; 2]>,
}

/// The quadratic loss of a group's quantization errors. Column `j` costs `weights[j] × (error[j] + Σ feedback[j][i]
/// × error[i])²`, summed over the columns `i < j`, so each column can compensate for those before it. `feedback` is
/// GPTQ's error propagation; without it the loss is a weighted squared error.
pub struct GroupCost {
    pub size: usize,
    pub weights: [f32; SUB_BLOCK],
    pub feedback: Option<[[f32; SUB_BLOCK]; SUB_BLOCK]>,
}

impl GroupCost {
    /// `Σ feedback[column][i] × values[i]`.
    #[inline(always)]
    pub fn propagated(&self, column: usize, values: &[Lanes; SUB_BLOCK]) -> Lanes {
        let mut sum = [0.0; LANES];
        if let Some(feedback) = &self.feedback {
            for (share, values) in feedback[column][..column].iter().zip(values) {
                sum = lanes(|lane| sum[lane] + share * values[lane]);
            }
        }
        sum
    }
}

/// A quantized group and its loss, in each lane.
#[derive(Clone, Copy)]
pub struct GroupFit {
    pub step: Lanes,
    pub min: Lanes,
    pub levels: [Lanes; SUB_BLOCK],
    pub loss: Lanes,
}

impl GroupFit {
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
        self.step = pick(&self.step, &other.step);
        self.min = pick(&self.min, &other.min);
        self.loss = pick(&self.loss, &other.loss);
    }
}

/// A group to quantize.
struct GroupTarget<'a> {
    cost: &'a GroupCost,
    /// The values, and a vector of ones (the minimum's coefficients), both with the error feedback applied.
    values: [Lanes; SUB_BLOCK],
    ones: [f32; SUB_BLOCK],
    /// The super-block's scale and that of its minima, if steps and minima must be multiples of them.
    scales: Option<&'a [Lanes; 2]>,
}

fn linspace(from: f32, to: f32, count: usize) -> impl Iterator<Item = f32> + Clone {
    (0..count).map(move |at| from + (to - from) * at as f32 / (count - 1) as f32)
}

impl Grid {
    /// None for the float types.
    pub fn of(kind: TensorType) -> Option<Self> {
        let format = kind.format()?;
        let shape = format.shape;
        let packing = Packing::derive(format);
        let level = |code: usize| {
            let value = if shape.has_table() { format.table()[code] } else { code as u8 };
            value.wrapping_sub(shape.offset() as u8) as i8
        };
        let mut codes = [0; 256];
        (0..1 << shape.bits).for_each(|code| codes[usize::from(level(code) as u8)] = code as u8);
        // Some of llama.cpp's kernels negate an int8 weight, and −128 would overflow.
        let lowest = f32::from(level(0).max(-127));
        let highest = f32::from(level((1 << shape.bits) - 1));
        let clips = linspace(-0.3, 0.9, 5);
        let candidates = match (shape.has_min, shape.bits) {
            (true, _) => clips.clone().flat_map(|low| clips.clone().map(move |high| [low, high])).collect(),
            (false, 8) => linspace(120.0, 127.0, 8).map(|level| [level, 0.0]).collect(),
            (false, bits) => {
                let margin = 0.6 / (bits as f32).exp2().sqrt();
                let levels = linspace(-1.0, 1.5, 20).map(|at| lowest * (1.0 + margin * at));
                levels
                    .chain(linspace(-0.5, 1.5, 10).map(|at| highest * (1.0 + margin * at)))
                    .map(|level| [level, 0.0])
                    .collect()
            }
        };
        let sub_scale_range = shape
            .has_sub_scales()
            .then(|| <[i8; 2]>::from(packing.range(SUB_SCALES).into_inner()).map(f32::from));
        let table = shape.has_table().then(|| from_fn(|code| level(code).into()));
        Some(Self { format, packing, lowest, highest, table, codes, sub_scale_range, candidates })
    }

    /// Lossless packing, for a type with one scale in a block. Appends the block and returns true if each value is
    /// exactly a level times `step`.
    pub fn pack_on_step(&self, values: &[f32], step: f32, out: &mut Vec<u8>) -> bool {
        let (mut fields, step): (Fields, _) = ([0; _], round_to_f16(step));
        for (field, &value) in fields.iter_mut().zip(values) {
            let level = safe_div(value, step) + ROUNDING_BIAS - ROUNDING_BIAS;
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
            return lanes(|lane| {
                clamp(wanted[lane], self.lowest, self.highest) + ROUNDING_BIAS - ROUNDING_BIAS
            });
        };
        let mut level = [table[0]; LANES];
        for pair in table.windows(2) {
            level = lanes(|lane| if 2.0 * wanted[lane] > pair[0] + pair[1] { pair[1] } else { level[lane] });
        }
        level
    }

    /// The nearest step (`which` = 0) or minimum (`which` = 1) that a block can store.
    #[inline(always)]
    fn snap(&self, target: &GroupTarget, which: usize, wanted: Lanes) -> Lanes {
        match (self.sub_scale_range, target.scales) {
            (Some([low, high]), Some(scales)) => lanes(|lane| {
                let scale = scales[which][lane];
                scale * (clamp(safe_div(wanted[lane], scale), low, high) + ROUNDING_BIAS - ROUNDING_BIAS)
            }),
            (Some([low, _]), None) => {
                lanes(|lane| if low == 0.0 && wanted[lane] < 0.0 { 0.0 } else { wanted[lane] })
            }
            (None, _) => lanes(|lane| round_to_f16(wanted[lane])),
        }
    }

    /// Quantizes with one step and minimum, and then refits those two to the chosen levels, by weighted least
    /// squares.
    #[inline(always)]
    fn try_scale(&self, target: &GroupTarget, step: Lanes, min: Lanes, out: &mut GroupFit) {
        let cost = target.cost;
        let inverse = lanes(|lane| safe_div(1.0, step[lane]));
        // Weighted inner products of the residual (r), the levels (l) and the ones (o), each with its feedback.
        let [mut rr, mut rl, mut ll, mut ro, mut lo] = [[0.0; LANES]; 5];
        let mut oo = 0.0;
        for column in 0..cost.size {
            let propagated = cost.propagated(column, &out.levels);
            let weight = cost.weights[column];
            let one = target.ones[column];
            let value = lanes(|lane| target.values[column][lane] + min[lane] * one);
            out.levels[column] = self.nearest(lanes(|lane| value[lane] * inverse[lane] - propagated[lane]));
            let level = lanes(|lane| out.levels[column][lane] + propagated[lane]);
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
        let variance = |lane: usize| ll[lane] - lo[lane] * safe_div(lo[lane], oo);
        let step_change = |lane: usize| {
            let is_well_conditioned = variance(lane) > 1e-4 * ll[lane];
            if is_well_conditioned {
                safe_div(rl[lane] - lo[lane] * safe_div(ro[lane], oo), variance(lane))
            } else {
                0.0
            }
        };
        out.step = self.snap(target, 0, lanes(|lane| step[lane] + step_change(lane)));
        let ds = lanes(|lane| out.step[lane] - step[lane]);
        if self.format.shape.has_min {
            out.min =
                self.snap(target, 1, lanes(|lane| min[lane] + safe_div(ds[lane] * lo[lane] - ro[lane], oo)));
        }
        out.loss = lanes(|lane| {
            let ds = ds[lane];
            let dm = out.min[lane] - min[lane];
            rr[lane]
                + ds * (ds * ll[lane] - 2.0 * rl[lane])
                + dm * (dm * oo + 2.0 * (ro[lane] - ds * lo[lane]))
        });
    }

    /// Tries each candidate clipping, and returns the best for each lane.
    #[inline(always)]
    pub fn search(
        &self,
        values: &[Lanes; SUB_BLOCK],
        cost: &GroupCost,
        scales: Option<&[Lanes; 2]>,
    ) -> GroupFit {
        let mut target = GroupTarget { cost, values: *values, ones: [1.0; SUB_BLOCK], scales };
        let mut low = values[0];
        let mut high = values[0];
        for (column, own) in values.iter().enumerate().take(cost.size) {
            let propagated = cost.propagated(column, values);
            target.values[column] = lanes(|lane| own[lane] + propagated[lane]);
            target.ones[column] +=
                cost.feedback.as_ref().map_or(0.0, |rows| rows[column][..column].iter().sum());
            low = lanes(|lane| if own[lane] < low[lane] { own[lane] } else { low[lane] });
            high = lanes(|lane| if own[lane] > high[lane] { own[lane] } else { high[lane] });
        }
        if self.format.shape.has_min && self.sub_scale_range.is_some() {
            // A block's minima share a sign.
            low = lanes(|lane| low[lane].min(0.0));
        }
        let extreme = lanes(|lane| if -low[lane] > high[lane] { low[lane] } else { high[lane] });
        let mut best = GroupFit::NONE;
        let mut next = GroupFit::NONE;
        for &[first, second] in &self.candidates {
            let (step, min) = if self.format.shape.has_min {
                let step = lanes(|lane| (high[lane] - low[lane]) / (self.highest + first + second));
                (step, self.snap(&target, 1, lanes(|lane| -low[lane] - first * step[lane])))
            } else {
                (lanes(|lane| extreme[lane] / first), [0.0; LANES])
            };
            self.try_scale(&target, self.snap(&target, 0, step), min, &mut next);
            best.keep_better(&next, cost.size);
        }
        self.try_scale(&target, best.step, best.min, &mut next);
        best.keep_better(&next, cost.size);
        best
    }
}
