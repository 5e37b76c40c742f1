//! Quantizes a model layer by layer, in the order that its plan uses the matrices. For each group of linear layers
//! it measures the Hessian, refits the weights, applies AWQ's scales and runs GPTQ, as far as the method asks.

use std::{collections::BTreeMap, mem};

use minnow_engine::{
    Result,
    batch::Batch,
    ensure,
    format::{SUB_BLOCK, TensorType},
    weights::WeightId,
};
use minnow_native::Progress;

use super::{
    Method, awq,
    gptq::{ErrorMetric, Quantizer},
};
use crate::{
    calibrate::{
        calibrator::{Calibrator, Refit, WeightOverrides},
        imatrix::ImportanceMatrix,
        linear_groups::LinearGroup,
    },
    common::{
        linalg::{Matrix, Workers},
        model_file::{EncodedWeight, ModelWriter, SourceModel, row_chunks},
        quant_types::{grid::Grid, mix::WRITABLE_TYPES},
        segments::{Segment, SegmentedPlan},
    },
};

/// Enough rows to compare ways of quantizing a matrix.
const SAMPLE_ROWS: usize = 64;
/// Shrinkage of the Hessian in `best`: the fraction of the measured correlations that it keeps when it refits, and
/// when it quantizes. It does not approach 1 with more text, since other kinds of text have other correlations.
const CORRELATION_KEPT: (f32, f32) = (0.4, 0.7);

/// Evenly spaced rows of a matrix.
pub fn sample_rows(original: &SourceModel, id: WeightId) -> Matrix {
    let weight = original.spec.weights[id];
    let stored = original.stored(id);
    let count = SAMPLE_ROWS.min(weight.rows);
    let rows: Vec<_> = (0..count).map(|at| at * weight.rows / count).collect();
    let values = rows.iter().flat_map(|&row| stored.decode(weight.columns, row..row + 1).values);
    Matrix::new(weight.columns, values.collect())
}

/// The grids of all the types that can be written.
pub struct Grids(BTreeMap<TensorType, Grid>);

impl Grids {
    pub fn new() -> Self {
        Self(WRITABLE_TYPES.into_iter().filter_map(|kind| Some((kind, Grid::of(kind)?))).collect())
    }

    pub fn grid(&self, kind: TensorType) -> Option<&Grid> {
        self.0.get(&kind)
    }

    /// Round-to-nearest, with no calibration.
    pub fn encode(&self, kind: TensorType, rows: &Matrix, workers: &Workers) -> Result<Vec<u8>> {
        ensure!(rows.values.iter().all(|value| value.is_finite()), CorruptModel, "a weight is not a number");
        let Some(grid) = self.grid(kind) else {
            return Ok(EncodedWeight::encode_rows(kind, rows, workers)?.bytes.into());
        };
        let metric = ErrorMetric::identity(rows.columns);
        let channel_scales = vec![1.0; rows.columns];
        Ok(Quantizer { grid, metric: &metric, channel_scales: &channel_scales }.quantize(rows, workers).bytes)
    }
}

pub struct LayerQuantizer<'a> {
    pub original: &'a SourceModel,
    pub writer: &'a mut ModelWriter,
    pub workers: &'a Workers,
    pub method: Method,
    pub importance: ImportanceMatrix,
    /// For an embedding table that is tied to the LM head.
    pub tied_metric: Option<ErrorMetric>,
    pub grids: Grids,
}

impl LayerQuantizer<'_> {
    pub fn run(mut self, batches: &[Batch], progress: Progress) -> Result<()> {
        let original = self.original;
        let segmented = SegmentedPlan::new(&self.original.spec);
        let mut calibrator = match self.method {
            Method::Gptq => Some(Calibrator::new(original, &segmented, self.workers, batches)),
            Method::Best => {
                Some(Calibrator::new(original, &segmented, self.workers, batches).with_reference())
            }
            _ => None,
        };
        let mut is_pending: Vec<_> = original.spec.weights.iter().map(|weight| weight.is_matrix).collect();
        for (done, segment) in (0..).zip(&segmented.segments) {
            progress("Quantising", done, segmented.segments.len() as u64);
            let mut overrides = WeightOverrides::new();
            let mut groups = segmented.linear_groups(segment);
            // A tied LM head has already been quantized as the embedding table.
            groups.retain(|group| group.matrices.iter().all(|&id| is_pending[id]));
            let weights = segmented.plan.ops[segment.ops.clone()].iter().flat_map(|op| op.weights());
            for id in weights.filter(|&id| mem::take(&mut is_pending[id])) {
                if groups.iter().all(|group| !group.matrices.contains(&id)) {
                    let metric = self.tied_metric.take_if(|_| id == original.spec.input.tokens);
                    let metric = metric.unwrap_or_else(|| self.diagonal_metric(id));
                    overrides.insert(
                        id,
                        self.quantize_matrix(
                            id,
                            &metric,
                            &vec![1.0; original.spec.weights[id].columns],
                            None,
                        )?,
                    );
                }
            }
            for group in &groups {
                self.quantize_group(segment, group, calibrator.as_mut(), &mut overrides)?;
            }
            calibrator.as_mut().map_or(Ok(()), |calibrator| calibrator.advance(segment, &overrides))?;
            overrides.iter().try_for_each(|(&id, stored)| self.writer.write_weight(id, stored))?;
            original.release();
        }
        Ok(())
    }

    fn diagonal_metric(&self, id: WeightId) -> ErrorMetric {
        let mean_squares = self.importance.of(self.original, id).filter(|_| self.method != Method::Rtn);
        mean_squares.map_or_else(
            || ErrorMetric::identity(self.original.spec.weights[id].columns),
            ErrorMetric::diagonal,
        )
    }

    fn grid(&self, id: WeightId) -> Option<&Grid> {
        self.grids.grid(self.writer.spec.weights[id].kind)
    }

    fn quantize_group(
        &self,
        segment: &Segment,
        group: &LinearGroup,
        calibrator: Option<&mut Calibrator>,
        overrides: &mut WeightOverrides,
    ) -> Result<()> {
        let weights = &self.writer.spec.weights;
        let first = group.matrices[0];
        let (metric, refit) = match calibrator.filter(|_| weights[first].columns.is_multiple_of(SUB_BLOCK)) {
            Some(calibrator) => {
                let mut statistics = calibrator.measure(segment, group, overrides)?;
                let (refitting, rounding) =
                    if self.method == Method::Best { CORRELATION_KEPT } else { (1.0, 1.0) };
                statistics.scale_diagonal(1.0 / refitting);
                let refit = statistics.refit(self.workers)?;
                statistics.scale_diagonal(refitting / rounding);
                (ErrorMetric::from_hessian(&statistics.hessian, statistics.damping())?, refit)
            }
            None => (self.diagonal_metric(first), None),
        };
        let mut channel_scales = vec![1.0; weights[first].columns];
        // Folding into a vector of a narrow type would lose more than AWQ saves.
        let can_absorb = |&id: &WeightId| weights[id].is_matrix || weights[id].kind == TensorType::F32;
        if let (Some(fold), Method::Awq | Method::Best) = (&group.fold, self.method)
            && fold.weights.iter().all(can_absorb)
        {
            let sampled = |&id: &WeightId| Some((self.grid(id)?, sample_rows(self.original, id)));
            channel_scales = awq::search_scales(
                fold,
                &metric,
                &Vec::from_iter(group.matrices.iter().filter_map(sampled)),
                self.workers,
            );
            for &id in &fold.weights {
                let stored = overrides.remove(&id).unwrap_or_else(|| self.original.stored(id));
                overrides.insert(id, awq::fold_inverse_scales(fold, &channel_scales, weights[id], &stored)?);
            }
        }
        for &id in &group.matrices {
            overrides.insert(id, self.quantize_matrix(id, &metric, &channel_scales, refit.as_ref())?);
        }
        Ok(())
    }

    fn quantize_matrix(
        &self,
        id: WeightId,
        metric: &ErrorMetric,
        channel_scales: &[f32],
        refit: Option<&Refit>,
    ) -> Result<EncodedWeight<'static>> {
        let weight = self.writer.spec.weights[id];
        let mut bytes = Vec::new();
        for chunk in row_chunks(weight.rows) {
            let mut rows = self.original.rows(id, chunk.clone());
            refit.inspect(|refit| refit.apply(&mut rows, chunk.start, self.workers));
            if let Some(grid) = self.grid(id) {
                bytes.extend(Quantizer { grid, metric, channel_scales }.quantize(&rows, self.workers).bytes);
            } else {
                rows.rows_mut().for_each(|row| {
                    row.iter_mut().zip(channel_scales).for_each(|(x, channel_scale)| *x *= channel_scale)
                });
                weight
                    .kind
                    .encode(&rows.values, &mut bytes)
                    .map_err(|error| error.within(self.original.name(id)))?;
            }
        }
        Ok(EncodedWeight { kind: weight.kind, bytes: bytes.into() })
    }
}
