//! The backward passes of the operations that work on one token at a time: norms, activations and RoPE. Each turns
//! the gradient of an output, `[tokens, width]`, into that of the input, in place.

use minnow_engine::{
    activation::{Activation, ActivationCoefficients},
    batch::Batch,
    rope::Rope,
    spec::Norm,
};

use crate::common::linalg::{Matrix, Workers, dot, exp};

/// RMSNorm or LayerNorm, over each run of `norm.size` columns. `weight`: `[norm.size]`.
pub fn norm(gradient: &mut Matrix, input: &Matrix, norm: Norm, weight: Option<&[f32]>, workers: &Workers) {
    let inverse_size = (norm.size as f32).recip();
    let subtracts_mean = norm.is_layer_norm;
    let center = move |values: &mut [f32]| {
        let mean = if subtracts_mean { values.iter().sum::<f32>() * inverse_size } else { 0.0 };
        values.iter_mut().for_each(|value| *value -= mean);
    };
    workers.map_rows(
        gradient,
        #[inline(always)]
        |row, gradient| {
            let mut input = input.row(row).to_vec();
            for (gradient, input) in
                gradient.chunks_exact_mut(norm.size).zip(input.chunks_exact_mut(norm.size))
            {
                center(input);
                gradient.iter_mut().zip(weight.unwrap_or_default()).for_each(|(g, w)| *g *= w);
                let mean_square = dot(input, input) * inverse_size + norm.epsilon;
                let projection = dot(gradient, input) * inverse_size / mean_square;
                let scale = mean_square.sqrt().recip();
                gradient.iter_mut().zip(input).for_each(|(g, x)| *g = (*g - *x * projection) * scale);
                center(gradient);
            }
        },
    );
}

/// An activation function's value and derivative at `x`.
#[inline(always)]
pub fn value_and_derivative(
    ActivationCoefficients { square, slope, height, linear, cubic, floor }: ActivationCoefficients,
    x: f32,
) -> (f32, f32) {
    let polynomial = (square * x + slope) * x + height;
    let gate = (1.0 + exp(-x * (linear + cubic * x * x))).recip();
    let gate_slope = (1.0 - gate) * (linear + 3.0 * cubic * x * x);
    (polynomial * gate + floor, gate * (2.0 * square * x + slope + polynomial * gate_slope))
}

/// An activation, or with `multiplier` a gated one such as SwiGLU: `activation(input) × multiplier[first..]`. Returns the
/// gradient of all the columns of `multiplier`.
pub fn activate(
    gradient: &mut Matrix,
    input: &Matrix,
    activation: Activation,
    multiplier: Option<(&Matrix, usize)>,
    workers: &Workers,
) -> Option<Matrix> {
    let curve = activation.coefficients();
    let Some((multiplier, first)) = multiplier else {
        workers.map_rows(
            gradient,
            #[inline(always)]
            |row, gradient| {
                gradient
                    .iter_mut()
                    .zip(input.row(row))
                    .for_each(|(g, &x)| *g *= value_and_derivative(curve, x).1);
            },
        );
        return None;
    };
    let mut multiplier_grads = Matrix::zeros(multiplier.row_count(), multiplier.columns);
    workers.map_each(
        gradient.rows_mut().zip(multiplier_grads.rows_mut()),
        #[inline(always)]
        |row, (gradient, multiplier_grads)| {
            let factors = multiplier_grads[first..].iter_mut().zip(&multiplier.row(row)[first..]);
            for ((g, &x), (multiplier_grad, factor)) in gradient.iter_mut().zip(input.row(row)).zip(factors) {
                let (value, slope) = value_and_derivative(curve, x);
                *multiplier_grad = *g * value;
                *g = *g * factor * slope;
            }
        },
    );
    Some(multiplier_grads)
}

/// The backward pass of RoPE, which is the inverse rotation. It caches `[position][pair]` rotations, for all the
/// layers with these settings.
pub struct InverseRope {
    pub rope: Rope,
    frequencies: Vec<f64>,
    table: Vec<Vec<[f32; 2]>>,
}

impl InverseRope {
    pub fn new(rope: Rope, divisors: Option<&[f32]>) -> Self {
        Self { rope, frequencies: rope.frequencies(divisors), table: Vec::new() }
    }

    pub fn apply(&mut self, gradient: &mut Matrix, head_size: usize, batch: &Batch, workers: &Workers) {
        for position in
            self.table.len()..batch.sequences.iter().map(|sequence| sequence.end).max().unwrap_or(0)
        {
            let back = |&frequency: &f64| self.rope.rotation(-frequency, position as u32);
            self.table.push(self.frequencies.iter().map(back).collect());
        }
        workers.map_rows(
            gradient,
            #[inline(always)]
            |row, heads| {
                let rotations = &self.table[batch.rows[row].position as usize];
                heads.chunks_exact_mut(head_size).for_each(|head| self.rope.rotate(head, rotations));
            },
        );
    }
}
