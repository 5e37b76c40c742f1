//! The derivative of attention. Scores are worked out again, a few queries at a time, and never kept.

use std::ops::Range;

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul};
use minnow_engine::{
    activation::Activation,
    backend::Batch,
    spec::{CacheShape, Scores},
};

use super::rules::curve_at;
use crate::math::{Matrix, Workers, dot, softmax, vectorised};

const QUERIES_AT_ONCE: usize = 64;

pub struct Attention<'a> {
    /// Whole sequences.
    pub batch: &'a Batch,
    pub shape: CacheShape,
    pub scores: Scores,
    /// The queries, keys and values.
    pub inputs: [&'a Matrix; 3],
}

fn add_product(sum: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>) {
    matmul(sum, Accum::Add, left, right, 1.0, Par::Seq);
}

impl Attention<'_> {
    /// The gradients at its inputs.
    pub fn backward(&self, gradient: &Matrix, workers: &Workers) -> [Matrix; 3] {
        let heads = 0..self.shape.heads.query;
        let tasks = self
            .batch
            .runs()
            .into_iter()
            .flat_map(|(_, rows)| heads.clone().map(move |head| (rows.clone(), head)));
        let mut sums = self.inputs.map(|input| Matrix::zeros(input.height(), input.columns));
        for (parts, rows, head) in
            workers.map(tasks, |(rows, head)| (self.of_head(gradient, &rows, head), rows, head))
        {
            for ((sum, part), columns) in sums.iter_mut().zip(parts).zip(self.columns(head)) {
                for (row, values) in rows.clone().zip(part.rows()) {
                    sum.row_mut(row)[columns.clone()].iter_mut().zip(values).for_each(|(sum, x)| *sum += x);
                }
            }
        }
        sums
    }

    fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let (size, shared) = (self.shape.heads.size, head / self.shape.heads.group());
        [head, shared, shared].map(|head| head * size..(head + 1) * size)
    }

    fn of_head(&self, gradient: &Matrix, rows: &Range<usize>, head: usize) -> [Matrix; 3] {
        let (columns, size) = (self.columns(head), self.shape.heads.size);
        let [queries, keys, values] =
            [0, 1, 2].map(|at| self.inputs[at].part(rows.clone(), columns[at].clone()));
        let gradient = gradient.part(rows.clone(), columns[0].clone());
        let [mut at_queries, mut at_keys, mut at_values] = [(); 3].map(|()| Matrix::zeros(rows.len(), size));
        let visible =
            |position: usize| self.batch.visible(&self.batch.rows[rows.start + position], self.shape.reach);
        for first in (0..rows.len()).step_by(QUERIES_AT_ONCE) {
            let count = QUERIES_AT_ONCE.min(rows.len() - first);
            let seen = visible(first).start..visible(first + count - 1).end;
            let [queries, gradient] = [queries, gradient].map(|all| all.subrows(first, count));
            let [keys, values] = [keys, values].map(|all| all.subrows(seen.start, seen.len()));
            let [mut shares, mut at_scores] = [(); 2].map(|()| Matrix::zeros(count, seen.len()));
            add_product(shares.view_mut(), queries, keys.transpose());
            add_product(at_scores.view_mut(), gradient, values.transpose());
            for (position, (shares, at_scores)) in (first..).zip(shares.rows_mut().zip(at_scores.rows_mut()))
            {
                let own = visible(position).start - seen.start..visible(position).end - seen.start;
                for hidden in [0..own.start, own.end..seen.len()] {
                    shares[hidden.clone()].fill(0.0);
                    at_scores[hidden].fill(0.0);
                }
                vectorised(
                    #[inline(always)]
                    || self.through_softmax(&mut shares[own.clone()], &mut at_scores[own]),
                );
            }
            add_product(at_queries.part_mut(first..first + count, 0..size), at_scores.view(), keys);
            add_product(at_keys.part_mut(seen.clone(), 0..size), at_scores.view().transpose(), queries);
            add_product(at_values.part_mut(seen, 0..size), shares.view().transpose(), gradient);
        }
        [at_queries, at_keys, at_values]
    }

    /// Turns raw scores into shares, and the gradient at the shares into that at the raw scores.
    #[inline(always)]
    fn through_softmax(&self, scores: &mut [f32], gradient: &mut [f32]) {
        let Scores { scale, cap } = self.scores;
        scores.iter_mut().for_each(|score| *score *= scale);
        let mut slopes = Vec::new();
        if let Some(curve) = cap.map(|limit| Activation::Cap(limit).curve()) {
            slopes.resize(scores.len(), 0.0);
            scores
                .iter_mut()
                .zip(&mut slopes)
                .for_each(|(score, slope)| (*score, *slope) = curve_at(curve, *score));
        }
        softmax(scores);
        // Shares far below f32's precision would only make denormals, which are slow.
        scores.iter_mut().for_each(|share| *share = if *share < 1e-12 { 0.0 } else { *share });
        let mean = dot(scores, gradient);
        gradient.iter_mut().zip(scores).for_each(|(g, share)| *g = (*g - mean) * *share * scale);
        gradient.iter_mut().zip(slopes).for_each(|(g, slope)| *g *= slope);
    }
}
