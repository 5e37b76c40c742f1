//! A row-major f32 matrix, with views for `faer`.

use std::{
    ops::Range,
    slice::{ChunksExact, ChunksExactMut},
};

use faer::{MatMut, MatRef};

/// `[rows, columns]`, row-major. Activations and gradients have a row for each token, and weights are `[outputs,
/// inputs]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    pub columns: usize,
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn new(columns: usize, values: Vec<f32>) -> Self {
        Self { columns, values }
    }

    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self::new(columns, vec![0.0; rows * columns])
    }

    pub fn row_count(&self) -> usize {
        self.values.len() / self.columns
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.columns..][..self.columns]
    }

    pub fn rows(&self) -> ChunksExact<'_, f32> {
        self.values.chunks_exact(self.columns)
    }

    pub fn rows_mut(&mut self) -> ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.columns)
    }

    pub fn view(&self) -> MatRef<'_, f32> {
        MatRef::from_row_major_slice(&self.values, self.row_count(), self.columns)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, f32> {
        let row_count = self.row_count();
        MatMut::from_row_major_slice_mut(&mut self.values, row_count, self.columns)
    }

    pub fn submatrix(&self, rows: Range<usize>, columns: Range<usize>) -> MatRef<'_, f32> {
        self.view().submatrix(rows.start, columns.start, rows.len(), columns.len())
    }

    pub fn submatrix_mut(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatMut<'_, f32> {
        self.view_mut().submatrix_mut(rows.start, columns.start, rows.len(), columns.len())
    }

    pub fn diagonal(&self) -> Vec<f32> {
        self.rows().enumerate().map(|(at, row)| row[at]).collect()
    }

    pub fn select_rows(&self, rows: &[usize]) -> Self {
        Self::new(self.columns, rows.iter().map(|&row| self.row(row)).collect::<Vec<_>>().concat())
    }

    pub fn select_columns(&self, columns: &[usize]) -> Self {
        let mut values = Vec::with_capacity(self.row_count() * columns.len());
        self.rows().for_each(|row| values.extend(columns.iter().map(|&column| row[column])));
        Self::new(columns.len(), values)
    }

    pub fn transposed(&self) -> Self {
        let mut result = Self::zeros(self.columns, self.row_count());
        // In strips, so that both sides stay in the cache.
        for first in (0..self.row_count()).step_by(32) {
            let rows = first..self.row_count().min(first + 32);
            for (column, out) in result.rows_mut().enumerate() {
                rows.clone().for_each(|row| out[row] = self.values[row * self.columns + column]);
            }
        }
        result
    }

    /// Adds `factor × other`.
    pub fn add(&mut self, factor: f32, other: &Self) {
        self.values.iter_mut().zip(&other.values).for_each(|(sum, value)| *sum += factor * value);
    }

    pub fn scale(&mut self, factor: f32) {
        self.values.iter_mut().for_each(|value| *value *= factor);
    }

    pub fn scale_rows(&mut self, factors: &[f32]) {
        self.rows_mut().zip(factors).for_each(|(row, factor)| row.iter_mut().for_each(|x| *x *= factor));
    }

    /// The sum of squares of each row.
    pub fn row_squared_norms(&self) -> Vec<f32> {
        self.rows().map(|row| super::dot(row, row)).collect()
    }

    /// Adds each column's squares to `sums`, with a weight for each row.
    pub fn add_column_squares(&self, weights: impl IntoIterator<Item = f32>, sums: &mut [f32]) {
        for (row, weight) in self.rows().zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += weight * x * x);
        }
    }

    /// Copies the lower triangle of a square matrix to the upper.
    pub fn mirror_lower_triangle(&mut self) {
        let upper = self.transposed();
        for (at, row) in self.rows_mut().enumerate() {
            row[at..].copy_from_slice(&upper.row(at)[at..]);
        }
    }
}
