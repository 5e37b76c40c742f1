//! Structured Optimal Brain Surgeon (Hassibi and Stork, 1993). It greedily removes the input columns of a matrix
//! that add the least squared output error, and updates the other columns through the inverse Hessian.

use faer::linalg::solvers::DenseSolveCore;
use minnow_engine::Result;

use crate::common::linalg::{Matrix, Workers, argsort_descending, cholesky, dot};

pub struct BrainSurgeon<'a> {
    /// `[outputs, inputs]`.
    pub matrix: &'a Matrix,
    /// `[inputs, inputs]`.
    pub hessian: &'a Matrix,
    pub damping: f32,
    /// The number of adjacent columns that are removed together.
    pub unit: usize,
    pub workers: &'a Workers,
}

/// The columns of some units, of `size` columns each.
pub fn unit_columns(units: &[usize], size: usize) -> Vec<usize> {
    units.iter().flat_map(|unit| unit * size..(unit + 1) * size).collect()
}

impl BrainSurgeon<'_> {
    /// The sum of squares of the unpruned output, over the calibration tokens.
    pub fn output_energy(&self) -> f32 {
        dot(&self.workers.product(self.matrix.view(), self.hessian.view()).values, &self.matrix.values)
    }

    /// The saliency of some inputs (the squared error that removing them adds), and the updates to the weights and
    /// to the inverse Hessian. `weights` is transposed: `[inputs, outputs]`.
    fn removal(&self, inputs: &[usize], weights: &Matrix, inverse: &Matrix) -> Result<(f32, [Matrix; 2])> {
        let own = weights.select_rows(inputs);
        let rows = inverse.select_rows(inputs);
        let factor = cholesky(&rows.select_columns(inputs), &Vec::from_iter(0..inputs.len()), 1e-6)?;
        let updates = [&own, &rows].map(|rows| {
            let mut columns = rows.transposed();
            self.workers.cholesky_solve(&mut columns, &factor);
            columns.transposed()
        });
        Ok((dot(&own.values, &updates[0].values), updates))
    }

    /// The first `count` units to remove, each with the squared error that it adds.
    pub fn removal_order(&self, count: usize) -> Result<Vec<(usize, f32)>> {
        let size = self.hessian.columns;
        let mut weights = self.matrix.transposed();
        let full_inverse = cholesky(self.hessian, &Vec::from_iter(0..size), self.damping)?.inverse();
        let mut inverse = Matrix::zeros(size, size);
        inverse.view_mut().copy_from(full_inverse.transpose());
        drop(full_inverse);
        let mut remaining = Vec::from_iter(0..size / self.unit);
        let mut removed = Vec::new();
        while removed.len() < count {
            let cost = |&unit: &usize| match self.unit {
                1 => Ok(-dot(weights.row(unit), weights.row(unit)) / inverse.row(unit)[unit].max(1e-30)),
                _ => Ok(-self.removal(&unit_columns(&[unit], self.unit), &weights, &inverse)?.0),
            };
            // Only a few at a time, since two redundant units each look cheap while the other remains.
            let at_once = (remaining.len() / 192).clamp(1, count - removed.len());
            let cheapest = argsort_descending(&remaining.iter().map(cost).collect::<Result<Vec<_>>>()?);
            let units: Vec<_> = cheapest[..at_once].iter().map(|&at| remaining[at]).collect();
            let inputs = unit_columns(&units, self.unit);
            let (loss, updates) = self.removal(&inputs, &weights, &inverse)?;
            let rows = inverse.select_rows(&inputs);
            for (matrix, updates) in [&mut weights, &mut inverse].into_iter().zip(updates) {
                self.workers.add_product(matrix.view_mut(), -1.0, rows.view().transpose(), updates.view());
            }
            remaining.retain(|unit| !units.contains(unit));
            removed.extend(units.iter().map(|&unit| (unit, loss / at_once as f32)));
        }
        Ok(removed)
    }

    /// The least-squares matrix over only the columns `kept`: `[outputs, kept.len()]`.
    pub fn reconstruct(&self, kept: &[usize]) -> Result<Matrix> {
        let removed: Vec<_> =
            (0..self.hessian.columns).filter(|column| kept.binary_search(column).is_err()).collect();
        let mut refitted = self.matrix.select_columns(kept);
        if !removed.is_empty() {
            let overlap = self.hessian.select_rows(&removed).select_columns(kept);
            let mut change =
                self.workers.product(self.matrix.select_columns(&removed).view(), overlap.view());
            self.workers.cholesky_solve(&mut change, &cholesky(self.hessian, kept, self.damping)?);
            refitted.add(1.0, &change);
        }
        Ok(refitted)
    }
}
