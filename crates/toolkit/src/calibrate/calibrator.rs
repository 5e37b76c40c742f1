//! Sequential, layer-wise calibration, as in GPTQ: takes the calibration batches through a model one segment at a
//! time, while a tool replaces its weights. Only one segment's weights are loaded.
//!
//! It carries up to two sets of activations. The compressed model's reflect every replacement so far. The reference
//! ones are the original model's. Each next matrix is refitted to give the reference outputs from the compressed
//! inputs, so that it compensates for the errors before it.

use std::{collections::BTreeMap, iter};

use minnow_engine::{Result, batch::Batch, ensure, format::SUB_BLOCK, weights::WeightId};

use super::linear_groups::LinearGroup;
use crate::common::{
    linalg::{Matrix, Workers, cholesky},
    model_file::{EncodedWeight, SourceModel},
    segments::{RESIDUAL, Runner, Segment, SegmentedPlan, batches::tokens_in},
};

/// Weights that replace the original's.
pub type WeightOverrides = BTreeMap<WeightId, EncodedWeight<'static>>;

/// `[batch][input buffer]`: the next segment's inputs.
type Activations = Vec<Vec<Matrix>>;

pub struct Calibrator<'a> {
    pub original: &'a SourceModel,
    pub segmented: &'a SegmentedPlan,
    pub workers: &'a Workers,
    batches: &'a [Batch],
    compressed: Activations,
    reference: Option<Activations>,
    /// The operation that the reference activations have reached.
    reference_at: usize,
}

/// `(reference − compressed)ᵀ · input`: the right-hand side of the least-squares refit.
pub enum CrossTerm {
    /// The difference is in the group's input: `[inputs, inputs]`.
    Input(Matrix),
    /// The difference is in the residual stream after the group: `[outputs, inputs]`.
    Output(Matrix),
}

/// Sums over the calibration tokens, for one group of linear layers.
pub struct InputStatistics {
    /// `inputᵀ · input`, `[inputs, inputs]`: the Hessian of the layer's squared output error, up to a factor.
    pub hessian: Matrix,
    pub cross_term: Option<CrossTerm>,
    pub tokens: usize,
}

/// A refit can overfit more than rounding can, so it is damped this much more.
const REFIT_DAMPING: f32 = 4.0;

impl InputStatistics {
    /// The Hessian's damping. The fewer the tokens for each input channel, the noisier their correlations.
    pub fn damping(&self) -> f32 {
        0.01 + self.hessian.columns as f32 / self.tokens as f32
    }

    /// Scales the Hessian's diagonal. A factor above 1 shrinks the correlations between channels.
    pub fn scale_diagonal(&mut self, factor: f32) {
        self.hessian.rows_mut().enumerate().for_each(|(at, row)| row[at] *= factor);
    }

    /// Whether the columns fill whole quantization groups, as GPTQ needs.
    pub fn supports_gptq(&self) -> bool {
        self.hessian.columns.is_multiple_of(SUB_BLOCK)
    }

    /// Solves the ridge regression `cross_term · H⁻¹`. None without reference activations.
    pub fn refit(&mut self, workers: &Workers) -> Result<Option<Refit>> {
        let Some(mut cross_term) = self.cross_term.take() else { return Ok(None) };
        let (CrossTerm::Input(matrix) | CrossTerm::Output(matrix)) = &mut cross_term;
        let factor = cholesky(
            &self.hessian,
            &Vec::from_iter(0..self.hessian.columns),
            REFIT_DAMPING * self.damping(),
        )?;
        workers.cholesky_solve(matrix, &factor);
        Ok(Some(Refit(cross_term)))
    }
}

/// A least-squares update to a group's weights, which compensates for the errors of earlier layers.
pub struct Refit(CrossTerm);

impl Refit {
    pub fn scaled(mut self, fraction: f32) -> Self {
        let (CrossTerm::Input(matrix) | CrossTerm::Output(matrix)) = &mut self.0;
        matrix.scale(fraction);
        self
    }

    /// Refits some rows of a matrix, from `first_row` on.
    pub fn apply(&self, rows: &mut Matrix, first_row: usize, workers: &Workers) {
        match &self.0 {
            CrossTerm::Input(transform) => rows.add(1.0, &workers.product(rows.view(), transform.view())),
            CrossTerm::Output(change) => {
                rows.add(1.0, &change.select_rows(&Vec::from_iter(first_row..first_row + rows.row_count())))
            }
        }
    }
}

impl<'a> Calibrator<'a> {
    pub fn new(
        original: &'a SourceModel,
        segmented: &'a SegmentedPlan,
        workers: &'a Workers,
        batches: &'a [Batch],
    ) -> Self {
        Self {
            original,
            segmented,
            workers,
            batches,
            compressed: vec![Vec::new(); batches.len()],
            reference: None,
            reference_at: 0,
        }
    }

    /// Keeps the reference activations too.
    pub fn with_reference(self) -> Self {
        Self { reference: Some(self.compressed.clone()), ..self }
    }

    pub fn tokens(&self) -> usize {
        tokens_in(self.batches)
    }

    fn runner(&self, segment: &Segment, end: usize, overrides: &WeightOverrides) -> Result<Runner> {
        let weights = |id| overrides.get(&id).map_or_else(|| self.original.stored(id), EncodedWeight::borrow);
        Runner::new(&self.segmented.plan, segment.ops.start..end, self.workers, weights)
    }

    /// Accumulates a group's Hessian and cross term. Groups must be measured in order, once each.
    pub fn measure(
        &mut self,
        segment: &Segment,
        group: &LinearGroup,
        overrides: &WeightOverrides,
    ) -> Result<InputStatistics> {
        let factor = group.residual_factor.filter(|_| self.reference.is_some());
        let end = if factor.is_some() { segment.ops.end } else { group.at };
        let mut runner = self.runner(segment, end, overrides)?;
        let mut reference_runner = self.runner(segment, end, &WeightOverrides::new())?;
        let width = self.segmented.plan.buffers[group.input];
        let mut hessian = Matrix::zeros(width, width);
        let cross_rows = factor.map_or(width, |_| self.original.spec.hidden_size);
        let mut cross_term = Matrix::zeros(if self.reference.is_some() { cross_rows } else { 0 }, width);
        for (index, batch) in self.batches.iter().enumerate() {
            runner.start(batch, &segment.inputs, &self.compressed[index])?;
            runner.run(segment.ops.start..end)?;
            let mut input = runner.read(group.input);
            let mut weights = vec![1.0; batch.rows.len()];
            if let Some(reference) = &mut self.reference {
                reference_runner.start(batch, &segment.inputs, &reference[index])?;
                reference_runner.run(segment.ops.start..end)?;
                let compared = factor.map_or(group.input, |_| RESIDUAL);
                let mut difference = reference_runner.read(compared);
                if factor.is_some() {
                    reference[index] = reference_runner.read_all(&segment.outputs);
                    weights = token_weights(&difference);
                }
                difference.add(-1.0, &runner.read(compared));
                difference.scale_rows(&weights);
                input.scale_rows(&weights);
                let scale = factor.map_or(1.0, f32::recip);
                self.workers.add_product(
                    cross_term.view_mut(),
                    scale,
                    difference.view().transpose(),
                    input.view(),
                );
            }
            self.workers.add_gram(&mut hessian, &input);
        }
        if factor.is_some() {
            self.reference_at = end;
        }
        hessian.mirror_lower_triangle();
        ensure_finite(
            hessian.diagonal().iter().chain(&cross_term.values),
            self.original.name(group.matrices[0]),
        )?;
        let cross_term = self.reference.as_ref().map(|_| {
            if factor.is_some() { CrossTerm::Output(cross_term) } else { CrossTerm::Input(cross_term) }
        });
        Ok(InputStatistics { hessian, cross_term, tokens: self.tokens() })
    }

    /// Advances past a segment. For each batch, `hook` gets each group's index and input, and then `None` and the
    /// residual stream.
    pub fn advance_with_hook(
        &mut self,
        segment: &Segment,
        groups: &[LinearGroup],
        overrides: &WeightOverrides,
        hook: &mut dyn FnMut(Option<usize>, Matrix),
    ) -> Result<()> {
        // Nothing needs the logits, and the LM head is the largest matmul, so it is not run.
        let is_head = segment.ops.start == self.segmented.head().ops.start && segment.layer.is_none();
        let end =
            if is_head { groups.last().map_or(segment.ops.start, |group| group.at) } else { segment.ops.end };
        let mut runner = self.runner(segment, end, overrides)?;
        for (batch, values) in self.batches.iter().zip(&mut self.compressed) {
            runner.start(batch, &segment.inputs, values)?;
            let mut reached = segment.ops.start;
            for (index, group) in groups.iter().enumerate() {
                runner.run(reached..group.at)?;
                hook(Some(index), runner.read(group.input));
                reached = group.at;
            }
            if !is_head {
                runner.run(reached..end)?;
                *values = runner.read_all(&segment.outputs);
                hook(None, runner.read(RESIDUAL));
            }
        }
        if !is_head {
            self.advance_reference(segment)?;
        }
        self.original.release();
        Ok(())
    }

    pub fn advance(&mut self, segment: &Segment, overrides: &WeightOverrides) -> Result<()> {
        self.advance_with_hook(segment, &[], overrides, &mut |_, _| {})
    }

    /// Advances only the reference activations. Without `advance`, this drops the segment from the compressed
    /// model.
    pub fn advance_reference(&mut self, segment: &Segment) -> Result<()> {
        let Some(mut reference) = self.reference.take_if(|_| self.reference_at < segment.ops.end) else {
            return Ok(());
        };
        self.runner(segment, segment.ops.end, &WeightOverrides::new())?.advance(
            segment,
            self.batches,
            &mut reference,
        )?;
        self.reference = Some(reference);
        self.reference_at = segment.ops.end;
        Ok(())
    }

    /// Advances past a segment, and returns the mean square of each input channel of each group.
    pub fn mean_squares(&mut self, segment: &Segment, groups: &[LinearGroup]) -> Result<Vec<Vec<f32>>> {
        let mut sums: Vec<_> =
            groups.iter().map(|group| vec![0.0; self.segmented.plan.buffers[group.input]]).collect();
        let fraction = (self.tokens() as f32).recip();
        self.advance_with_hook(segment, groups, &WeightOverrides::new(), &mut |group, input| {
            group.inspect(|&group| input.add_column_squares(iter::repeat(fraction), &mut sums[group]));
        })?;
        for (group, sums) in groups.iter().zip(&sums) {
            ensure_finite(sums, self.original.name(group.matrices[0]))?;
        }
        Ok(sums)
    }
}

/// The inverse L2 norm of each token's residual. Later layers see the residual stream normalized, so an error
/// matters relative to its token's norm. Without this, the massive activations of each sequence's first token would
/// dominate.
pub fn token_weights(residual: &Matrix) -> Vec<f32> {
    residual.row_squared_norms().iter().map(|squared_norm| (squared_norm + 1e-12).sqrt().recip()).collect()
}

fn ensure_finite<'a>(values: impl IntoIterator<Item = &'a f32>, tensor: &str) -> Result<()> {
    ensure!(
        values.into_iter().all(|value| value.is_finite()),
        CorruptModel,
        "the input of {tensor} is not finite on the calibration text, so the weights before it are damaged"
    );
    Ok(())
}
