//! Trains a narrowed block to give what the teacher's gives, on the teacher's own inputs.
//!
//! A block can match that target far more closely than the model can match the teacher's predictions, so its
//! gradients have little noise, and every weight can learn from one pass over the text.

use std::{collections::BTreeMap, iter};

use minnow_engine::{Result, backend::Batch, weights::WeightId};

use crate::{
    gradient::OpenBlock,
    math::{Matrix, Workers, dot, typical_energy},
};

/// A weight's largest step, as a share of a typical weight.
const PEAK_RATE: f32 = 0.015;
/// The share of the text over which the rate rises. It then falls to nothing.
const WARM_UP: f32 = 0.05;
const SQUARE_DECAY: f32 = 0.98;

/// The residual stream before and after the teacher's block.
pub struct Lesson {
    pub batch: Batch,
    pub input: Matrix,
    pub wanted: Matrix,
}

/// RMSprop's state for a matrix. Momentum gains nothing here.
struct Pace {
    /// For each column. They make a step move the product alike, however the input is scaled.
    rates: Vec<f32>,
    squares: Matrix,
}

impl Pace {
    fn new(matrix: &Matrix, input: &Matrix) -> Self {
        let (mut inputs, mut weights) = (vec![0.0; matrix.columns], vec![0.0; matrix.columns]);
        // Each token counts alike, or the huge first one would decide.
        let shares = input.row_energies().into_iter().map(|energy| (energy + 1e-12).recip());
        input.add_column_energies(shares, &mut inputs);
        matrix.add_column_energies(iter::repeat(1.0), &mut weights);
        let (typical, floor) = (dot(&inputs, &weights) / matrix.values.len() as f32, typical_energy(&inputs));
        let rates =
            inputs.iter().map(|energy| PEAK_RATE * (2.0 * typical / (energy + floor)).sqrt()).collect();
        Self { rates, squares: Matrix::zeros(matrix.height(), matrix.columns) }
    }

    fn step(&mut self, matrix: &mut Matrix, slopes: &Matrix, (step, share): (usize, f32), workers: &Workers) {
        // A plain mean at first, and then a running one.
        let novelty = ((step + 1) as f32).recip().max(1.0 - SQUARE_DECAY);
        let rates = &self.rates;
        workers.map_each(
            matrix.rows_mut().zip(self.squares.rows_mut()),
            #[inline(always)]
            |row, (values, squares)| {
                let slopes = slopes.row(row).iter().zip(rates);
                for ((value, square), (slope, rate)) in values.iter_mut().zip(squares).zip(slopes) {
                    *square += novelty * (slope * slope - *square);
                    *value -= share * rate * slope / (*square + 1e-30).sqrt();
                }
            },
        );
    }
}

pub struct Apprentice<'a> {
    pub block: OpenBlock<'a>,
    paces: BTreeMap<WeightId, Pace>,
    steps: usize,
    workers: &'a Workers,
}

impl<'a> Apprentice<'a> {
    pub fn new(block: OpenBlock<'a>, workers: &'a Workers) -> Self {
        Self { block, paces: BTreeMap::new(), steps: 0, workers }
    }

    /// Takes a step, when a share of the text is `past`.
    ///
    /// A token's loss is the length of its error over that of its residual stream. Squares would let the few
    /// tokens that no narrow block can match drown the rest.
    pub fn learn(&mut self, lesson: &Lesson, past: f32) -> Result<()> {
        if self.steps == 0 {
            for (id, input) in self.block.inputs(&lesson.batch, &lesson.input)? {
                self.paces.insert(id, Pace::new(&self.block.matrices()[&id], &input));
            }
        }
        let (workers, share) = (self.workers, (past / WARM_UP).min((1.0 - past) / (1.0 - WARM_UP)));
        let slopes = self.block.backward(&lesson.batch, &lesson.input, |output| {
            workers.map_rows(
                output,
                #[inline(always)]
                |row, error| {
                    let wanted = lesson.wanted.row(row);
                    error.iter_mut().zip(wanted).for_each(|(error, wanted)| *error -= wanted);
                    let scale = (dot(error, error).sqrt() * dot(wanted, wanted).sqrt() + 1e-12).recip();
                    error.iter_mut().for_each(|error| *error *= scale);
                },
            );
        })?;
        for (&id, pace) in &mut self.paces {
            self.block.change(id, |matrix| pace.step(matrix, &slopes[&id], (self.steps, share), workers))?;
        }
        self.steps += 1;
        Ok(())
    }
}
