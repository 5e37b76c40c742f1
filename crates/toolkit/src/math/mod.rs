//! Dense linear algebra on the engine's threads. Work is cut into the same pieces whatever their number,
//! so results do not depend on it.

mod matrix;
mod workers;

pub use matrix::Matrix;
pub use workers::Workers;

use faer::{Side, linalg::solvers::Llt};
use minnow_engine::{Result, bail};

/// Adding and subtracting this rounds a small number to a whole one, in a way that vectorises.
pub const ROUNDER: f32 = 12_582_912.0;

/// Compiles `work` for each width of vector, and runs the widest that the processor has. Only what is
/// inlined into it gains.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

#[inline(always)]
pub fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// Within three parts in ten million. The standard one is a call, which stops a loop from vectorising.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = clamp(x, -80.0, 80.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    // ln 2 in two parts, of which the first multiplies exactly.
    let rest = x - power * 0.693_359_4 + power * 2.121_944_4e-4;
    let series = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let small = series.iter().fold(1.0 / 720.0, |sum, term| sum * rest + term);
    small * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// Folds pairs of values in sixteen lanes, which vectorises, and gives the lanes.
#[inline(always)]
fn fold_lanes(left: &[f32], right: &[f32], start: f32, step: impl Fn(f32, f32, f32) -> f32) -> [f32; 16] {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<16>(), right.as_chunks::<16>());
    let mut lanes = [start; 16];
    for (left, right) in left.iter().zip(right) {
        lanes = std::array::from_fn(|lane| step(lanes[lane], left[lane], right[lane]));
    }
    lanes[0] = left_rest.iter().zip(right_rest).fold(lanes[0], |lane, (&x, &y)| step(lane, x, y));
    lanes
}

#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    fold_lanes(left, right, 0.0, |sum, x, y| sum + x * y).iter().sum()
}

/// Replaces scores with their softmax, and gives the logarithm of what it divided by.
#[inline(always)]
pub fn softmax(scores: &mut [f32]) -> f32 {
    let highest = fold_lanes(scores, scores, f32::MIN, |high, x, _| if x > high { x } else { high });
    let highest = highest.into_iter().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = exp(*score - highest));
    let total: f32 = fold_lanes(scores, scores, 0.0, |sum, x, _| sum + x).iter().sum();
    scores.iter_mut().for_each(|score| *score *= total.recip());
    highest + total.ln()
}

pub fn median(values: &[f32]) -> f32 {
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
}

/// The numbers of `values`, highest value first.
pub fn ranked(values: &[f32]) -> Vec<usize> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}

/// Factors some rows and columns of a Gram matrix, after adding `damping` times its median to the diagonal.
/// The mean would be no guide, since a few columns can be a million times the rest. A singular matrix gets
/// more damping until it factors.
pub fn cholesky(gram: &Matrix, order: &[usize], mut damping: f32) -> Result<Llt<f32>> {
    let typical = typical_energy(&gram.diagonal());
    for _ in 0..6 {
        let mut damped = gram.select_rows(order).select_columns(order);
        for at in 0..order.len() {
            // The share of its own size covers what f32 loses in a very large column.
            let value = &mut damped.row_mut(at)[at];
            *value += damping * (typical + *value * 1e-3);
        }
        if let Ok(factor) = damped.view().transpose().llt(Side::Lower) {
            return Ok(factor);
        }
        damping *= 10.0;
    }
    bail!(CorruptModel, "its inputs on the calibration text are not finite, so the weights are damaged")
}

/// The median of the energies that are not zero.
pub fn typical_energy(energies: &[f32]) -> f32 {
    let live: Vec<_> = energies.iter().copied().filter(|&energy| energy > 0.0).collect();
    if live.is_empty() { 1.0 } else { median(&live) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_matches_the_standard_one() {
        for x in (-7000..7000).map(|step| step as f32 / 100.0) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 5e-7, "{x}");
        }
    }

    #[test]
    fn a_singular_matrix_factors_and_one_that_is_not_finite_is_refused() {
        for value in [0.0, 1.0, 1e12] {
            assert!(cholesky(&Matrix::new(3, vec![value; 9]), &[0, 1, 2], 1e-6).is_ok(), "{value}");
        }
        assert!(cholesky(&Matrix::new(3, vec![f32::NAN; 9]), &[0, 1, 2], 0.01).is_err());
    }
}
