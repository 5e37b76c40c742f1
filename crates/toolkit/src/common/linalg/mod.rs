//! Dense f32 linear algebra: `faer` on the CPU back end's thread pool. Work is cut into the same tiles whatever the
//! number of threads, so results do not depend on it.

mod matrix;
mod workers;

pub use matrix::Matrix;
pub use workers::Workers;

use faer::{Side, linalg::solvers::Llt};
use minnow_engine::{Result, bail};

use super::float::{ROUNDING_BIAS, clamp};

/// Compiles `work` for each SIMD width, and runs the widest that the CPU has. Only code that is inlined into it is
/// affected.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// `eˣ`, with a relative error of about 3e-7. `f32::exp` is a function call, which stops a loop from vectorizing.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = clamp(x, -80.0, 80.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDING_BIAS;
    let power = shifted - ROUNDING_BIAS;
    // ln 2 in two parts, of which the first multiplies exactly.
    let rest = x - power * 0.693_359_4 + power * 2.121_944_4e-4;
    let series = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let small = series.iter().fold(1.0 / 720.0, |sum, term| sum * rest + term);
    small * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// Folds pairs of values into 16 independent accumulators, so that the loop vectorizes, and returns them.
#[inline(always)]
fn fold_lanes(left: &[f32], right: &[f32], start: f32, step: impl Fn(f32, f32, f32) -> f32) -> [f32; 16] {
    let (left, left_rest) = left.as_chunks::<16>();
    let (right, right_rest) = right.as_chunks::<16>();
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

/// Softmax in place. Returns the log-sum-exp of the scores.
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

/// The indices of `values`, highest value first.
pub fn argsort_descending(values: &[f32]) -> Vec<usize> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}

/// The Cholesky factorization of the rows and columns `order` of a Gram matrix (a Hessian), after adding `damping`
/// times the median of its diagonal to the diagonal. GPTQ damps by the mean, but outlier channels can be a million
/// times the rest. A singular matrix gets more damping until it factors.
pub fn cholesky(gram: &Matrix, order: &[usize], mut damping: f32) -> Result<Llt<f32>> {
    let typical = positive_median(&gram.diagonal());
    for _ in 0..6 {
        let mut damped = gram.select_rows(order).select_columns(order);
        for at in 0..order.len() {
            // The term in the entry's own size covers f32 rounding error in an outlier channel.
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

/// The median of the values above zero, or 1 if there are none.
pub fn positive_median(values: &[f32]) -> f32 {
    let positive: Vec<_> = values.iter().copied().filter(|&value| value > 0.0).collect();
    if positive.is_empty() { 1.0 } else { median(&positive) }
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
