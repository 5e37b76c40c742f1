//! Removes a matrix's inputs, the cheapest first, while the others make up for them by least squares.

use faer::linalg::solvers::DenseSolveCore;
use minnow_engine::Result;

use crate::math::{Matrix, Workers, cholesky, dot, ranked};

pub struct Elimination<'a> {
    pub matrix: &'a Matrix,
    /// Of the matrix's inputs.
    pub gram: &'a Matrix,
    pub damping: f32,
    /// Adjacent columns that go together.
    pub unit: usize,
    pub workers: &'a Workers,
}

/// The items of some runs of `size`.
pub fn spread(units: &[usize], size: usize) -> Vec<usize> {
    units.iter().flat_map(|unit| unit * size..(unit + 1) * size).collect()
}

impl Elimination<'_> {
    /// The sum of squares of the whole product.
    pub fn energy(&self) -> f32 {
        dot(&self.workers.product(self.matrix.view(), self.gram.view()).values, &self.matrix.values)
    }

    /// What losing some inputs adds to the squared error, and how the other inputs' weights then move.
    /// `weights` has a row for each input.
    fn removal(&self, inputs: &[usize], weights: &Matrix, inverse: &Matrix) -> Result<(f32, [Matrix; 2])> {
        let (own, rows) = (weights.select_rows(inputs), inverse.select_rows(inputs));
        let factor = cholesky(&rows.select_columns(inputs), &Vec::from_iter(0..inputs.len()), 1e-6)?;
        let moves = [&own, &rows].map(|rows| {
            let mut columns = rows.transposed();
            self.workers.divide(&mut columns, &factor);
            columns.transposed()
        });
        Ok((dot(&own.values, &moves[0].values), moves))
    }

    /// The first `count` units to go, each with the squared error that it adds.
    pub fn order(&self, count: usize) -> Result<Vec<(usize, f32)>> {
        let (size, mut weights) = (self.gram.columns, self.matrix.transposed());
        let whole = cholesky(self.gram, &Vec::from_iter(0..size), self.damping)?.inverse();
        let mut inverse = Matrix::zeros(size, size);
        inverse.view_mut().copy_from(whole.transpose());
        drop(whole);
        let (mut left, mut gone) = (Vec::from_iter(0..size / self.unit), Vec::new());
        while gone.len() < count {
            let cost = |&unit: &usize| match self.unit {
                1 => Ok(-dot(weights.row(unit), weights.row(unit)) / inverse.row(unit)[unit].max(1e-30)),
                _ => Ok(-self.removal(&spread(&[unit], self.unit), &weights, &inverse)?.0),
            };
            // A few at a time, since two that stand in for each other both look cheap.
            let at_once = (left.len() / 192).clamp(1, count - gone.len());
            let cheapest = ranked(&left.iter().map(cost).collect::<Result<Vec<_>>>()?);
            let units: Vec<_> = cheapest[..at_once].iter().map(|&at| left[at]).collect();
            let inputs = spread(&units, self.unit);
            let ((loss, moves), rows) =
                (self.removal(&inputs, &weights, &inverse)?, inverse.select_rows(&inputs));
            for (matrix, moves) in [&mut weights, &mut inverse].into_iter().zip(moves) {
                self.workers.add_product(matrix.view_mut(), -1.0, rows.view().transpose(), moves.view());
            }
            left.retain(|unit| !units.contains(unit));
            gone.extend(units.iter().map(|&unit| (unit, loss / at_once as f32)));
        }
        Ok(gone)
    }

    /// The matrix over only the columns `kept` that comes nearest to the whole one's product.
    pub fn refit(&self, kept: &[usize]) -> Result<Matrix> {
        let gone: Vec<_> =
            (0..self.gram.columns).filter(|column| kept.binary_search(column).is_err()).collect();
        let mut refitted = self.matrix.select_columns(kept);
        if !gone.is_empty() {
            let overlap = self.gram.select_rows(&gone).select_columns(kept);
            let mut change = self.workers.product(self.matrix.select_columns(&gone).view(), overlap.view());
            self.workers.divide(&mut change, &cholesky(self.gram, kept, self.damping)?);
            refitted.add(1.0, &change);
        }
        Ok(refitted)
    }
}
