//! Kernels that work along one row: RMSNorm and LayerNorm, activation functions, residual addition and f16
//! conversion. Rows are padded to whole vectors, so these are always safe to run.

use std::f32::consts::{LN_2, LOG2_E};

use minnow_engine::{activation::ActivationCoefficients, spec};

use crate::simd::{Kernel, Simd};

/// Adding this to a small float leaves it, rounded, in the low bits of the sum.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// A polynomial approximation of 2^x, within 3e-7. It holds the constants, so that a loop builds them once.
#[derive(Clone, Copy)]
pub struct Exp2<S: Simd> {
    simd: S,
    floor: S::V,
    rounder: S::V,
    minus_one: S::V,
    series: [S::V; 7],
}

impl<S: Simd> Exp2<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let mut series = [simd.splat(0); 7];
        let mut coefficient = 1.0;
        for power in 0..series.len() {
            series[power] = simd.splat_f32(coefficient);
            coefficient *= LN_2 / (power + 1) as f32;
        }
        // This rounder also adds the exponent's bias.
        let [floor, rounder, minus_one] =
            [simd.splat_f32(-127.0), simd.splat_f32(ROUNDER + 127.0), simd.splat_f32(-1.0)];
        Self { simd, floor, rounder, minus_one, series }
    }

    /// `power` is at most 127. From −127 down the result is exactly zero.
    #[inline(always)]
    pub fn of(&self, power: S::V) -> S::V {
        let simd = self.simd;
        let power = simd.max(power, self.floor);
        let biased = simd.add(power, self.rounder);
        let fraction = simd.add(power, simd.mul_add(biased, self.minus_one, self.rounder));
        let mut sum = self.series[6];
        for term in (0..6).rev() {
            sum = simd.mul_add(sum, fraction, self.series[term]);
        }
        simd.mul(sum, simd.shl(biased, 23))
    }
}

#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32]) -> S::V {
    // SAFETY: the slicing checks that a vector is there.
    unsafe { simd.load(values[..S::LANES].as_ptr()) }
}

#[inline(always)]
pub fn store<S: Simd>(simd: S, values: &mut [f32], vector: S::V) {
    // SAFETY: the slicing checks that a vector is there.
    unsafe { simd.store(values[..S::LANES].as_mut_ptr(), vector) }
}

/// Horizontal reduction: combines a vector's lanes in pairs, in a fixed order.
#[inline(always)]
pub fn reduce<S: Simd>(simd: S, vector: S::V, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = simd.lanes(vector).map(f32::from_bits);
    for level in (0..S::LANES.ilog2()).rev() {
        for lane in 0..1 << level {
            lanes[lane] = combine(lanes[lane], lanes[lane + (1 << level)]);
        }
    }
    lanes[0]
}

/// RMSNorm or LayerNorm of each group of `norm.size` values: a whole row, or one head for QK-norm. `values`
/// has no padding. weight, bias: `[norm.size]`, or as long as `values`.
pub struct Norm<'a> {
    pub values: &'a mut [f32],
    pub norm: spec::Norm,
    pub weight: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

impl Kernel for Norm<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let spec::Norm { size, epsilon, is_layer_norm, .. } = self.norm;
        for (index, group) in self.values.chunks_exact_mut(size).enumerate() {
            let [weight, bias] =
                [self.weight, self.bias].map(|all| all.map(|all| &all[index * size % all.len()..]));
            if is_layer_norm {
                let mean = sum(simd, group) / size as f32;
                group.iter_mut().for_each(|x| *x -= mean);
            }
            let scale = (dot(simd, group, group) / size as f32 + epsilon).sqrt().recip();
            match weight {
                Some(weight) => group.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight),
                None => group.iter_mut().for_each(|x| *x *= scale),
            }
            group.iter_mut().zip(bias.unwrap_or_default()).for_each(|(x, bias)| *x += bias);
        }
    }
}

#[inline(always)]
fn sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(S::LANES);
    let rest: f32 = vectors.remainder().iter().sum();
    let mut sums = simd.splat(0);
    for vector in vectors {
        sums = simd.add(sums, load(simd, vector));
    }
    reduce(simd, sums, |a, b| a + b) + rest
}

#[inline(always)]
pub fn dot<S: Simd>(simd: S, left: &[f32], right: &[f32]) -> f32 {
    let left = left.chunks_exact(S::LANES);
    let right = right.chunks_exact(S::LANES);
    let rest: f32 = left.remainder().iter().zip(right.remainder()).map(|(x, y)| x * y).sum();
    let mut sums = simd.splat(0);
    for (left, right) in left.zip(right) {
        sums = simd.mul_add(load(simd, left), load(simd, right), sums);
    }
    reduce(simd, sums, |a, b| a + b) + rest
}

/// `values = activation(values) × multiplier`. One formula covers every activation function, by
/// its coefficients.
pub struct Activate<'a> {
    pub values: &'a mut [f32],
    pub coefficients: ActivationCoefficients,
    pub multiplier: Option<&'a [f32]>,
}

impl Kernel for Activate<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let exp2 = Exp2::new(simd);
        let coefficients = self.coefficients;
        let one = simd.splat_f32(1.0);
        let lowest = simd.splat_f32(-80.0);
        let to_power = simd.splat_f32(-LOG2_E);
        let square = simd.splat_f32(coefficients.square);
        let slope = simd.splat_f32(coefficients.slope);
        let height = simd.splat_f32(coefficients.height);
        let floor = simd.splat_f32(coefficients.floor);
        let linear = simd.splat_f32(coefficients.linear);
        let cubic = simd.splat_f32(coefficients.cubic);
        for (index, values) in self.values.chunks_exact_mut(S::LANES).enumerate() {
            let x = load(simd, values);
            let inner = simd.mul(x, simd.mul_add(simd.mul(x, cubic), x, linear));
            let divisor = simd.add(one, exp2.of(simd.mul(simd.max(inner, lowest), to_power)));
            let polynomial = simd.mul_add(x, simd.mul_add(x, square, slope), height);
            let mut result = simd.add(simd.div(polynomial, divisor), floor);
            if let Some(multiplier) = self.multiplier {
                result = simd.mul(result, load(simd, &multiplier[index * S::LANES..]));
            }
            store(simd, values, result);
        }
    }
}

/// `sum += factor × input`.
pub struct Add<'a> {
    pub input: &'a [f32],
    pub factor: f32,
    pub sum: &'a mut [f32],
}

impl Kernel for Add<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, simd: S) {
        let factor = simd.splat_f32(self.factor);
        for (sum, input) in self.sum.chunks_exact_mut(S::LANES).zip(self.input.chunks_exact(S::LANES)) {
            store(simd, sum, simd.mul_add(load(simd, input), factor, load(simd, sum)));
        }
    }
}

/// Rounds `values` to the nearest f16, saturating, and gives each in the low half of a word of `out`.
pub struct ToF16<'a> {
    pub values: &'a [f32],
    pub out: &'a mut [u32],
}

impl Kernel for ToF16<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self, _: S) {
        // It has no branches, so the compiler turns it into vectors.
        for (value, out) in self.values.iter().zip(self.out) {
            let magnitude = (value.to_bits() & 0x7fff_ffff).min(65_504f32.to_bits());
            let normal = (magnitude + 0xfff + (magnitude >> 13 & 1)).wrapping_sub(112 << 23) >> 13;
            // Just above 0.5, f32 values are as far apart as f16 subnormals are, so the addition rounds
            // correctly.
            let subnormal = (f32::from_bits(magnitude) + 0.5).to_bits() & 0x7ff;
            *out = value.to_bits() >> 16 & 0x8000 | if magnitude < 113 << 23 { subnormal } else { normal };
        }
    }
}
