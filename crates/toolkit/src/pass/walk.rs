//! Takes calibration text through a model one segment at a time, while a tool changes its weights.
//!
//! There are two streams. The changed one sees every edit so far. The exact one sees none, and is what the
//! next matrices are fitted to, so that they make up for the errors before them.

use std::{collections::BTreeMap, iter};

use minnow_engine::{Result, backend::Batch, ensure, format::PART, weights::WeightId};

use super::{Pass, RESIDUAL, Runner, Segment, Stage, tokens_in};
use crate::{
    math::{Matrix, Workers, cholesky},
    original::{Original, Stored},
};

/// Weights that replace the original's.
pub type Edits = BTreeMap<WeightId, Stored<'static>>;

/// For each batch, the values of the next segment's inputs.
type Stream = Vec<Vec<Matrix>>;

pub struct Walk<'a> {
    pub original: &'a Original,
    pub pass: &'a Pass,
    pub workers: &'a Workers,
    batches: &'a [Batch],
    changed: Stream,
    exact: Option<Stream>,
    /// The operation that the exact stream has reached.
    exact_at: usize,
}

/// What the changed stream lacks, times a stage's input.
pub enum Drift {
    /// In that input.
    Input(Matrix),
    /// In the product, for the residual stream to come out as the exact one.
    Output(Matrix),
}

/// Sums over the calibration tokens, for one stage.
pub struct Moments {
    /// `inputᵀ · input`.
    pub gram: Matrix,
    pub drift: Option<Drift>,
    pub tokens: usize,
}

/// A refit has more freedom to learn noise than rounding has, so it is damped this much more.
const REFIT_DAMPING: f32 = 4.0;

impl Moments {
    /// The fewer the tokens for each column, the less their correlations can be trusted.
    pub fn damping(&self) -> f32 {
        0.01 + self.gram.columns as f32 / self.tokens as f32
    }

    /// Scales each column's own energy, which makes its correlations with the others count for less or more.
    pub fn scale_energies(&mut self, factor: f32) {
        self.gram.rows_mut().enumerate().for_each(|(at, row)| row[at] *= factor);
    }

    /// Whether the columns fill whole groups, as rounding with feedback needs.
    pub fn can_feed_back(&self) -> bool {
        self.gram.columns.is_multiple_of(PART)
    }

    /// The least-squares answer to the drift.
    pub fn correction(&mut self, workers: &Workers) -> Result<Option<Correction>> {
        let Some(mut drift) = self.drift.take() else { return Ok(None) };
        let (Drift::Input(matrix) | Drift::Output(matrix)) = &mut drift;
        let factor =
            cholesky(&self.gram, &Vec::from_iter(0..self.gram.columns), REFIT_DAMPING * self.damping())?;
        workers.divide(matrix, &factor);
        Ok(Some(Correction(drift)))
    }
}

pub struct Correction(Drift);

impl Correction {
    pub fn scaled(mut self, share: f32) -> Self {
        let (Drift::Input(matrix) | Drift::Output(matrix)) = &mut self.0;
        matrix.scale(share);
        self
    }

    /// Refits some rows of a matrix, from `first_row` on.
    pub fn apply(&self, rows: &mut Matrix, first_row: usize, workers: &Workers) {
        match &self.0 {
            Drift::Input(mix) => rows.add(1.0, &workers.product(rows.view(), mix.view())),
            Drift::Output(change) => {
                rows.add(1.0, &change.select_rows(&Vec::from_iter(first_row..first_row + rows.height())))
            }
        }
    }
}

impl<'a> Walk<'a> {
    pub fn new(original: &'a Original, pass: &'a Pass, workers: &'a Workers, batches: &'a [Batch]) -> Self {
        Self {
            original,
            pass,
            workers,
            batches,
            changed: vec![Vec::new(); batches.len()],
            exact: None,
            exact_at: 0,
        }
    }

    /// Keeps the exact stream too.
    pub fn with_exact(self) -> Self {
        Self { exact: Some(self.changed.clone()), ..self }
    }

    pub fn tokens(&self) -> usize {
        tokens_in(self.batches)
    }

    fn runner(&self, segment: &Segment, end: usize, edits: &Edits) -> Result<Runner> {
        let weights = |id| edits.get(&id).map_or_else(|| self.original.stored(id), Stored::borrow);
        Runner::new(&self.pass.plan, segment.ops.start..end, self.workers, weights)
    }

    /// Stages are measured in order, once each.
    pub fn measure(&mut self, segment: &Segment, stage: &Stage, edits: &Edits) -> Result<Moments> {
        let factor = stage.residual_factor.filter(|_| self.exact.is_some());
        let end = if factor.is_some() { segment.ops.end } else { stage.at };
        let (mut runner, mut exact_runner) =
            (self.runner(segment, end, edits)?, self.runner(segment, end, &Edits::new())?);
        let width = self.pass.plan.buffers[stage.input];
        let mut gram = Matrix::zeros(width, width);
        let drift_rows = factor.map_or(width, |_| self.original.spec.width);
        let mut drift = Matrix::zeros(if self.exact.is_some() { drift_rows } else { 0 }, width);
        for (index, batch) in self.batches.iter().enumerate() {
            runner.start(batch, &segment.inputs, &self.changed[index])?;
            runner.run(segment.ops.start..end)?;
            let (mut input, mut weights) = (runner.read(stage.input), vec![1.0; batch.rows.len()]);
            if let Some(exact) = &mut self.exact {
                exact_runner.start(batch, &segment.inputs, &exact[index])?;
                exact_runner.run(segment.ops.start..end)?;
                let compared = factor.map_or(stage.input, |_| RESIDUAL);
                let mut lack = exact_runner.read(compared);
                if factor.is_some() {
                    exact[index] = exact_runner.read_all(&segment.outputs);
                    weights = token_weights(&lack);
                }
                lack.add(-1.0, &runner.read(compared));
                lack.scale_rows(&weights);
                input.scale_rows(&weights);
                let scale = factor.map_or(1.0, f32::recip);
                self.workers.add_product(drift.view_mut(), scale, lack.view().transpose(), input.view());
            }
            self.workers.add_gram(&mut gram, &input);
        }
        if factor.is_some() {
            self.exact_at = end;
        }
        gram.mirror();
        ensure_finite(gram.diagonal().iter().chain(&drift.values), self.original.name(stage.matrices[0]))?;
        let drift = self
            .exact
            .as_ref()
            .map(|_| if factor.is_some() { Drift::Output(drift) } else { Drift::Input(drift) });
        Ok(Moments { gram, drift, tokens: self.tokens() })
    }

    /// Moves past a segment. `watch` hears each batch's input to each stage, and then its residual stream
    /// with no stage.
    pub fn watch(
        &mut self,
        segment: &Segment,
        stages: &[Stage],
        edits: &Edits,
        watch: &mut dyn FnMut(Option<usize>, Matrix),
    ) -> Result<()> {
        // Nothing comes after the head, and its product is the largest.
        let is_head = segment.ops.start == self.pass.head().ops.start && segment.layer.is_none();
        let end =
            if is_head { stages.last().map_or(segment.ops.start, |stage| stage.at) } else { segment.ops.end };
        let mut runner = self.runner(segment, end, edits)?;
        for (batch, values) in self.batches.iter().zip(&mut self.changed) {
            runner.start(batch, &segment.inputs, values)?;
            let mut reached = segment.ops.start;
            for (index, stage) in stages.iter().enumerate() {
                runner.run(reached..stage.at)?;
                watch(Some(index), runner.read(stage.input));
                reached = stage.at;
            }
            if !is_head {
                runner.run(reached..end)?;
                *values = runner.read_all(&segment.outputs);
                watch(None, runner.read(RESIDUAL));
            }
        }
        if !is_head {
            self.advance_exact(segment)?;
        }
        self.original.release();
        Ok(())
    }

    pub fn advance(&mut self, segment: &Segment, edits: &Edits) -> Result<()> {
        self.watch(segment, &[], edits, &mut |_, _| {})
    }

    /// Alone, this drops the segment from the changed model.
    pub fn advance_exact(&mut self, segment: &Segment) -> Result<()> {
        let Some(mut exact) = self.exact.take_if(|_| self.exact_at < segment.ops.end) else { return Ok(()) };
        self.runner(segment, segment.ops.end, &Edits::new())?.advance(segment, self.batches, &mut exact)?;
        (self.exact, self.exact_at) = (Some(exact), segment.ops.end);
        Ok(())
    }

    /// Moves past a segment, and gives the mean square of each column of each stage's input.
    pub fn energies(&mut self, segment: &Segment, stages: &[Stage]) -> Result<Vec<Vec<f32>>> {
        let mut sums: Vec<_> =
            stages.iter().map(|stage| vec![0.0; self.pass.plan.buffers[stage.input]]).collect();
        let share = (self.tokens() as f32).recip();
        self.watch(segment, stages, &Edits::new(), &mut |stage, input| {
            stage.inspect(|&stage| input.add_column_energies(iter::repeat(share), &mut sums[stage]));
        })?;
        for (stage, sums) in stages.iter().zip(&sums) {
            ensure_finite(sums, self.original.name(stage.matrices[0]))?;
        }
        Ok(sums)
    }
}

/// Later layers see the residual stream normalised, so an error counts in proportion to its token's size.
/// Without this, the huge first token of each sequence would decide everything.
pub fn token_weights(residual: &Matrix) -> Vec<f32> {
    residual.row_energies().iter().map(|energy| (energy + 1e-12).sqrt().recip()).collect()
}

fn ensure_finite<'a>(values: impl IntoIterator<Item = &'a f32>, tensor: &str) -> Result<()> {
    ensure!(
        values.into_iter().all(|value| value.is_finite()),
        CorruptModel,
        "the input of {tensor} is not finite on the calibration text, so the weights before it are damaged"
    );
    Ok(())
}
