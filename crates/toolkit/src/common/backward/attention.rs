//! The backward pass of attention, with GQA, the causal mask, the sliding window and logit soft-capping. As in
//! flash attention, scores are recomputed for a tile of queries at a time, and never saved.

use std::ops::Range;

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul};
use minnow_engine::{
    activation::Activation,
    batch::Batch,
    spec::{KvCacheShape, ScoreParams},
};

use super::elementwise::value_and_derivative;
use crate::common::linalg::{Matrix, Workers, dot, softmax, vectorized};

const QUERY_TILE: usize = 64;

pub struct Attention<'a> {
    /// It holds whole sequences, from position 0.
    pub batch: &'a Batch,
    pub shape: KvCacheShape,
    pub scores: ScoreParams,
    /// Queries: `[tokens, query_heads × head_size]`; keys and values: `[tokens, kv_heads × head_size]`.
    pub inputs: [&'a Matrix; 3],
}

fn add_product(sum: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>) {
    matmul(sum, Accum::Add, left, right, 1.0, Par::Seq);
}

impl Attention<'_> {
    /// The gradients of the queries, keys and values. `gradient` is the output's, in the shape of the queries.
    pub fn backward(&self, gradient: &Matrix, workers: &Workers) -> [Matrix; 3] {
        let heads = 0..self.shape.heads.query;
        let tasks = self
            .batch
            .sequence_rows()
            .into_iter()
            .flat_map(|(_, rows)| heads.clone().map(move |head| (rows.clone(), head)));
        let mut sums = self.inputs.map(|input| Matrix::zeros(input.row_count(), input.columns));
        for (parts, rows, head) in
            workers.map(tasks, |(rows, head)| (self.backward_head(gradient, &rows, head), rows, head))
        {
            for ((sum, part), columns) in sums.iter_mut().zip(parts).zip(self.columns(head)) {
                for (row, values) in rows.clone().zip(part.rows()) {
                    sum.row_mut(row)[columns.clone()].iter_mut().zip(values).for_each(|(sum, x)| *sum += x);
                }
            }
        }
        sums
    }

    /// The columns of a query head, and of the KV head that it shares.
    fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let size = self.shape.heads.size;
        let kv_head = head / self.shape.heads.group_size();
        [head, kv_head, kv_head].map(|head| head * size..(head + 1) * size)
    }

    fn backward_head(&self, gradient: &Matrix, rows: &Range<usize>, head: usize) -> [Matrix; 3] {
        let columns = self.columns(head);
        let size = self.shape.heads.size;
        let [queries, keys, values] =
            [0, 1, 2].map(|at| self.inputs[at].submatrix(rows.clone(), columns[at].clone()));
        let gradient = gradient.submatrix(rows.clone(), columns[0].clone());
        let [mut query_grads, mut key_grads, mut value_grads] =
            [(); 3].map(|()| Matrix::zeros(rows.len(), size));
        let visible = |position: usize| {
            self.batch.attended_positions(&self.batch.rows[rows.start + position], self.shape.mask)
        };
        for first in (0..rows.len()).step_by(QUERY_TILE) {
            let count = QUERY_TILE.min(rows.len() - first);
            let seen = visible(first).start..visible(first + count - 1).end;
            let [queries, gradient] = [queries, gradient].map(|all| all.subrows(first, count));
            let [keys, values] = [keys, values].map(|all| all.subrows(seen.start, seen.len()));
            let [mut probabilities, mut score_grads] = [(); 2].map(|()| Matrix::zeros(count, seen.len()));
            add_product(probabilities.view_mut(), queries, keys.transpose());
            add_product(score_grads.view_mut(), gradient, values.transpose());
            for (position, (probabilities, score_grads)) in
                (first..).zip(probabilities.rows_mut().zip(score_grads.rows_mut()))
            {
                let own = visible(position).start - seen.start..visible(position).end - seen.start;
                for masked in [0..own.start, own.end..seen.len()] {
                    probabilities[masked.clone()].fill(0.0);
                    score_grads[masked].fill(0.0);
                }
                vectorized(
                    #[inline(always)]
                    || self.backward_softmax(&mut probabilities[own.clone()], &mut score_grads[own]),
                );
            }
            add_product(query_grads.submatrix_mut(first..first + count, 0..size), score_grads.view(), keys);
            add_product(
                key_grads.submatrix_mut(seen.clone(), 0..size),
                score_grads.view().transpose(),
                queries,
            );
            add_product(value_grads.submatrix_mut(seen, 0..size), probabilities.view().transpose(), gradient);
        }
        [query_grads, key_grads, value_grads]
    }

    /// Turns one query's raw scores into probabilities, and the probabilities' gradient into the raw scores'
    /// gradient.
    #[inline(always)]
    fn backward_softmax(&self, scores: &mut [f32], gradient: &mut [f32]) {
        let ScoreParams { scale, softcap } = self.scores;
        scores.iter_mut().for_each(|score| *score *= scale);
        let mut slopes = Vec::new();
        if let Some(curve) = softcap.map(|limit| Activation::Softcap(limit).coefficients()) {
            slopes.resize(scores.len(), 0.0);
            scores
                .iter_mut()
                .zip(&mut slopes)
                .for_each(|(score, slope)| (*score, *slope) = value_and_derivative(curve, *score));
        }
        softmax(scores);
        // Probabilities far below f32's precision would only make denormals, which are slow.
        scores
            .iter_mut()
            .for_each(|probability| *probability = if *probability < 1e-12 { 0.0 } else { *probability });
        let mean = dot(scores, gradient);
        gradient.iter_mut().zip(scores).for_each(|(g, probability)| *g = (*g - mean) * *probability * scale);
        gradient.iter_mut().zip(slopes).for_each(|(g, slope)| *g *= slope);
    }
}
