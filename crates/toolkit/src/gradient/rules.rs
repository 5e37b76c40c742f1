//! The derivatives of the operations that work row by row. Each turns the gradient at an output into that at
//! an input, in place.

use minnow_engine::{
    activation::{Activation, Curve},
    backend::Batch,
    rope::Rope,
    spec::Norm,
};

use crate::math::{Matrix, Workers, dot, exp};

pub fn norm(gradient: &mut Matrix, input: &Matrix, norm: Norm, gains: Option<&[f32]>, workers: &Workers) {
    let (share, is_centred) = ((norm.size as f32).recip(), norm.is_centred);
    let centre = move |values: &mut [f32]| {
        let mean = if is_centred { values.iter().sum::<f32>() * share } else { 0.0 };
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
                centre(input);
                gradient.iter_mut().zip(gains.unwrap_or_default()).for_each(|(g, gain)| *g *= gain);
                let energy = dot(input, input) * share + norm.epsilon;
                let (along, scale) = (dot(gradient, input) * share / energy, energy.sqrt().recip());
                gradient.iter_mut().zip(input).for_each(|(g, x)| *g = (*g - *x * along) * scale);
                centre(gradient);
            }
        },
    );
}

/// An activation's value and slope.
#[inline(always)]
pub fn curve_at(Curve { slope, height, linear, cubic, floor }: Curve, x: f32) -> (f32, f32) {
    let (line, gate) = (slope * x + height, (1.0 + exp(-x * (linear + cubic * x * x))).recip());
    (line * gate + floor, gate * (slope + line * (1.0 - gate) * (linear + 3.0 * cubic * x * x)))
}

/// Gives the gradient at all the columns of `times`.
pub fn activate(
    gradient: &mut Matrix,
    input: &Matrix,
    activation: Activation,
    times: Option<(&Matrix, usize)>,
    workers: &Workers,
) -> Option<Matrix> {
    let curve = activation.curve();
    let Some((times, first)) = times else {
        workers.map_rows(
            gradient,
            #[inline(always)]
            |row, gradient| {
                gradient.iter_mut().zip(input.row(row)).for_each(|(g, &x)| *g *= curve_at(curve, x).1);
            },
        );
        return None;
    };
    let mut at_times = Matrix::zeros(times.height(), times.columns);
    workers.map_each(
        gradient.rows_mut().zip(at_times.rows_mut()),
        #[inline(always)]
        |row, (gradient, at_times)| {
            let factors = at_times[first..].iter_mut().zip(&times.row(row)[first..]);
            for ((g, &x), (at_factor, factor)) in gradient.iter_mut().zip(input.row(row)).zip(factors) {
                let (value, slope) = curve_at(curve, x);
                (*at_factor, *g) = (*g * value, *g * factor * slope);
            }
        },
    );
    Some(at_times)
}

/// The rotations that undo a rope, for each position so far. All the layers that have it share them.
pub struct Unrotation {
    pub rope: Rope,
    frequencies: Vec<f64>,
    table: Vec<Vec<[f32; 2]>>,
}

impl Unrotation {
    pub fn new(rope: Rope, divisors: Option<&[f32]>) -> Self {
        Self { rope, frequencies: rope.frequencies(divisors), table: Vec::new() }
    }

    pub fn apply(&mut self, gradient: &mut Matrix, head_size: usize, batch: &Batch, workers: &Workers) {
        for position in self.table.len()..batch.sequences.iter().map(|places| places.end).max().unwrap_or(0) {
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
