//! Parallel maps, matrix products and Cholesky solves on the CPU back end's thread pool.

use std::sync::{Mutex, PoisonError};

use faer::{
    Accum, MatMut, MatRef, Par,
    linalg::{
        matmul::matmul,
        solvers::{Llt, Solve},
    },
};
use minnow_cpu::Pool;

use super::{Matrix, vectorized};

/// The pool that the CPU kernels also use. Idle threads spin, so a second pool would compete with this one.
#[derive(Clone)]
pub struct Workers(pub Pool);

/// Cuts a matrix into bands of rows, each with the index of its first row.
fn bands(mut rest: MatMut<'_, f32>) -> Vec<(usize, MatMut<'_, f32>)> {
    let size = rest.nrows().div_ceil(8).next_multiple_of(48).max(96);
    let mut bands = Vec::new();
    while rest.nrows() > 0 {
        let rows = size.min(rest.nrows());
        let (band, later) = rest.split_at_row_mut(rows);
        bands.push((bands.len() * size, band));
        rest = later;
    }
    bands
}

impl Workers {
    pub fn spawn(threads: usize) -> Self {
        Self(Pool::spawn(threads))
    }

    pub fn map<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        work: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        let slots: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
        self.0.clone().for_each(slots.len(), 1, &|range, _| {
            for slot in &slots[range] {
                let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
                slot.1 = slot.0.take().map(&work);
            }
        });
        slots.into_iter().filter_map(|slot| slot.into_inner().ok()?.1).collect()
    }

    /// `work` gets each item with its index. Mark it `#[inline(always)]`, so that it is vectorized.
    pub fn map_each<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        work: impl Fn(usize, T) -> R + Sync,
    ) -> Vec<R> {
        self.map(items.into_iter().enumerate(), |(index, item)| {
            vectorized(
                #[inline(always)]
                || work(index, item),
            )
        })
    }

    pub fn map_rows<R: Send>(
        &self,
        matrix: &mut Matrix,
        work: impl Fn(usize, &mut [f32]) -> R + Sync,
    ) -> Vec<R> {
        self.map_each(matrix.rows_mut(), work)
    }

    /// Adds `factor × left · right`.
    pub fn add_product(&self, sum: MatMut<f32>, factor: f32, left: MatRef<f32>, right: MatRef<f32>) {
        if sum.nrows() < sum.ncols() {
            return self.add_product(sum.transpose_mut(), factor, right.transpose(), left.transpose());
        }
        self.map(bands(sum), |(first, band)| {
            let left = left.subrows(first, band.nrows());
            matmul(band, Accum::Add, left, right, factor, Par::Seq);
        });
    }

    pub fn product(&self, left: MatRef<f32>, right: MatRef<f32>) -> Matrix {
        let mut product = Matrix::zeros(left.nrows(), right.ncols());
        self.add_product(product.view_mut(), 1.0, left, right);
        product
    }

    /// Adds `rowsᵀ · rows` to the lower triangle of `gram`: `[columns, columns]`. The upper triangle is invalid
    /// until [`Matrix::mirror_lower_triangle`].
    pub fn add_gram(&self, gram: &mut Matrix, rows: &Matrix) {
        self.map(bands(gram.view_mut()), |(first, band)| {
            let end = first + band.nrows();
            let rows = rows.view();
            let left = rows.subcols(first, end - first).transpose();
            matmul(band.subcols_mut(0, end), Accum::Add, left, rows.subcols(0, end), 1.0, Par::Seq);
        });
    }

    /// Replaces `matrix` with `matrix · A⁻¹`, where `factor` is the Cholesky factorization of `A`.
    pub fn cholesky_solve(&self, matrix: &mut Matrix, factor: &Llt<f32>) {
        self.map(bands(matrix.view_mut()), |(_, band)| factor.solve_in_place(band.transpose_mut()));
    }
}
