//! Mixed-precision search: chooses each tensor's type, to minimize the KL divergence within a file size.
//!
//! An error `E` in a matrix with inputs `x` adds about `½ Σ (g · E x)²` to the KL divergence. Here `g` is the
//! gradient of the matrix's output when the labels are sampled from the model itself, which makes this a Fisher
//! approximation. A greedy knapsack then spends the bytes.

use std::{collections::BTreeMap, iter};

use minnow_engine::{
    Result,
    batch::Batch,
    ensure,
    format::TensorType,
    gguf::{ALIGNMENT, Header},
    plan::Op,
    random::Random,
    weights::WeightId,
};
use minnow_native::Progress;

use super::{
    Method, awq,
    gptq::{ErrorMetric, Quantizer},
    layers::{Grids, sample_rows},
    retyped,
};
use crate::{
    calibrate::{
        calibrator::{Calibrator, InputStatistics, WeightOverrides},
        linear_groups::LinearGroup,
    },
    common::{
        backward::{Network, Precision, loss},
        linalg::{Matrix, Workers, dot},
        model_file::{SourceModel, file_bytes, row_chunks},
        quant_types::mix::{WRITABLE_TYPES, dominant_file_type, is_quantizable},
        segments::{
            SegmentedPlan,
            batches::{RANKING_TOKENS, subsample},
        },
    },
};

pub struct Budget<'a> {
    pub original: &'a SourceModel,
    pub workers: &'a Workers,
    pub method: Method,
    pub batches: &'a [Batch],
}

/// Mean squares of gradients: the diagonal of the Fisher information.
#[derive(Default)]
struct Sensitivity {
    /// For each output channel of each matrix.
    rows: BTreeMap<WeightId, Vec<f32>>,
    /// For an element of the embedding table.
    input: f32,
}

/// For each tensor, by its name, the KL divergence that each type would add.
type Losses = BTreeMap<String, BTreeMap<TensorType, f32>>;

/// The types whose block size divides the row length, smallest first.
fn candidate_types(columns: u64) -> Vec<TensorType> {
    let fitting = WRITABLE_TYPES.into_iter().filter(|kind| columns.is_multiple_of(kind.block().0 as u64));
    fitting.chain([TensorType::F16]).collect()
}

impl Budget<'_> {
    /// Sets the types in `header`. Returns the metric of an embedding table that is tied to the LM head.
    pub fn assign_types(
        &self,
        header: &mut Header,
        max_bytes: u64,
        progress: Progress,
    ) -> Result<Option<ErrorMetric>> {
        let spec = &self.original.spec;
        let quantizable: Vec<_> =
            (0..header.tensors.len()).filter(|&at| is_quantizable(&header.tensors[at], spec)).collect();
        for &at in &quantizable {
            header.tensors[at] =
                retyped(&header.tensors[at], candidate_types(header.tensors[at].shape[0])[0])?;
        }
        header.metadata.set("general.file_type", 1);
        let least = file_bytes(header);
        ensure!(
            least <= max_bytes,
            InvalidArgument,
            "the model cannot be made as small as {max_bytes} bytes: the least is {least}; prune it first"
        );
        let batches = subsample(self.batches, RANKING_TOKENS);
        let subset = Budget { batches: &batches, ..*self };
        let (losses, tied_metric) = subset.losses(subset.sensitivity(progress)?.as_ref(), progress)?;

        // Greedily takes the upgrade that saves the most divergence for each byte and still fits.
        let mut spare_bytes = max_bytes - least;
        loop {
            let mut best: Option<(f32, usize, TensorType, u64)> = None;
            for &at in &quantizable {
                let tensor = &header.tensors[at];
                let padded = |bytes: u64| bytes.next_multiple_of(ALIGNMENT);
                let losses = &losses[&tensor.name];
                for (&kind, loss) in losses {
                    let Some(extra_bytes) =
                        padded(retyped(tensor, kind)?.bytes).checked_sub(padded(tensor.bytes))
                    else {
                        continue;
                    };
                    let benefit = (losses[&tensor.kind] - loss) / (extra_bytes + 1) as f32;
                    if extra_bytes <= spare_bytes && benefit > best.map_or(0.0, |(benefit, ..)| benefit) {
                        best = Some((benefit, at, kind, extra_bytes));
                    }
                }
            }
            let Some((_, at, kind, extra_bytes)) = best else { break };
            header.tensors[at] = retyped(&header.tensors[at], kind)?;
            spare_bytes -= extra_bytes;
        }
        header.metadata.set("general.file_type", dominant_file_type(&header.tensors));
        Ok(tied_metric)
    }

    /// None for a model that has no backward pass.
    fn sensitivity(&self, progress: Progress) -> Result<Option<Sensitivity>> {
        let Self { original, workers, batches, .. } = *self;
        if Network::ensure_trainable(&original.spec).is_err() {
            return Ok(None);
        }
        let mut network = Network::new(original, original.spec.clone(), Precision::Q8_0, workers)?;
        let mut sums = Sensitivity::default();
        let mut random = Random::new(0);
        let per_token = (batches.iter().map(|batch| batch.rows.len()).sum::<usize>() as f32).recip();
        for (done, batch) in (0..).zip(batches) {
            progress("Measuring sensitivity", done, batches.len() as u64);
            let draws: Vec<_> = batch.rows.iter().map(|_| random.uniform() as f32).collect();
            let input_grad = network.backward(
                batch,
                &Vec::from_iter(0..batch.rows.len()),
                &mut |rows, logits| {
                    workers.map_rows(
                        logits,
                        #[inline(always)]
                        |at, logits| loss::sampled_cross_entropy(logits, draws[rows[at]]),
                    );
                    Ok(())
                },
                &mut |id, gradient| {
                    let sums = sums.rows.entry(id).or_insert_with(|| vec![0.0; gradient.columns]);
                    gradient.add_column_squares(iter::repeat(per_token), sums);
                },
            )?;
            let scale = per_token * original.spec.input.scale.powi(2) / input_grad.columns as f32;
            sums.input += scale * input_grad.row_squared_norms().iter().sum::<f32>();
        }
        Ok(Some(sums))
    }

    fn metric(&self, statistics: &InputStatistics) -> Result<ErrorMetric> {
        match self.method.is_second_order() && statistics.supports_gptq() {
            true => ErrorMetric::from_hessian(&statistics.hessian, statistics.damping()),
            false => Ok(ErrorMetric::diagonal(&statistics.hessian.diagonal())),
        }
    }

    fn losses(
        &self,
        sensitivity: Option<&Sensitivity>,
        progress: Progress,
    ) -> Result<(Losses, Option<ErrorMetric>)> {
        let Self { original, workers, batches, .. } = *self;
        let spec = &original.spec;
        let segmented = SegmentedPlan::new(&original.spec);
        let grids = Grids::new();
        let mut calibrator = Calibrator::new(original, &segmented, workers, batches);
        let mut losses = Losses::new();
        let mut tied_metric = None;
        let mut is_pending = Vec::from_iter(spec.weights.iter().map(|it| it.is_matrix));
        // `weight` turns a sampled row's mean loss under the metric into a divergence.
        let mut add = |id: WeightId, metric: &ErrorMetric, channel_scales: &[f32], weight: f32| {
            let rows = sample_rows(original, id);
            let sums = losses.entry(original.name(id).into()).or_default();
            for kind in candidate_types(rows.columns as u64) {
                let loss_on = |grid| {
                    Quantizer { grid, metric, channel_scales }
                        .quantize(&rows, workers)
                        .losses
                        .iter()
                        .sum::<f32>()
                };
                let loss = grids.grid(kind).map_or(0.0, loss_on) * metric.unit / rows.row_count() as f32;
                *sums.entry(kind).or_default() += weight * loss;
            }
        };
        for (done, segment) in (0..).zip(&segmented.segments) {
            progress("Trying types", done, segmented.segments.len() as u64);
            for group in segmented.linear_groups(segment) {
                let mut statistics = calibrator.measure(segment, &group, &WeightOverrides::new())?;
                statistics.hessian.scale((statistics.tokens as f32).recip());
                let is_tied = group.matrices == [spec.input.tokens];
                if let (true, Some(Sensitivity { rows, input })) = (is_tied, sensitivity) {
                    // As the embedding table, its errors cost the same in every direction.
                    let isotropic = input / (rows[&spec.input.tokens].iter().sum::<f32>() + 1e-30);
                    statistics.hessian.rows_mut().enumerate().for_each(|(at, row)| row[at] += isotropic);
                }
                let metric = self.metric(&statistics)?;
                let channel_scales = self.channel_scales(&group, &metric, &grids, is_tied);
                for &id in &group.matrices {
                    // The backward pass does not reach a matrix that comes before the first layer.
                    let weight = match sensitivity.and_then(|sensitivity| sensitivity.rows.get(&id)) {
                        Some(gradients) => self.weight_of_rows(id, gradients),
                        None => self.relative_weight(id, &statistics.hessian.diagonal()),
                    };
                    add(id, &metric, &channel_scales, weight);
                    is_pending[id] = false;
                }
                if is_tied && sensitivity.is_some() && self.method.is_second_order() {
                    tied_metric = Some(metric);
                }
            }
            calibrator.advance(segment, &WeightOverrides::new())?;
        }
        // Embedding tables, and matrices that are in no group.
        let is_table =
            |id| segmented.plan.ops.iter().any(|op| matches!(op, Op::Embed { table, .. } if *table == id));
        for id in (0..is_pending.len()).filter(|&id| is_pending[id]) {
            let ones = vec![1.0; spec.weights[id].columns];
            let weight = match sensitivity.filter(|_| is_table(id)) {
                Some(sensitivity) => sensitivity.input,
                None => self.relative_weight(id, &ones),
            };
            add(id, &ErrorMetric::identity(ones.len()), &ones, weight);
        }
        Ok((losses, tied_metric))
    }

    /// The AWQ scales that Q4_0 would get, which stand for those of every type.
    fn channel_scales(
        &self,
        group: &LinearGroup,
        metric: &ErrorMetric,
        grids: &Grids,
        is_tied: bool,
    ) -> Vec<f32> {
        let columns = self.original.spec.weights[group.matrices[0]].columns;
        let grid =
            candidate_types(columns as u64).contains(&TensorType::Q4_0).then(|| grids.grid(TensorType::Q4_0));
        match (&group.fold, grid.flatten(), self.method) {
            (Some(fold), Some(grid), Method::Awq | Method::Best) if !is_tied => {
                let samples: Vec<_> =
                    group.matrices.iter().map(|&id| (grid, sample_rows(self.original, id))).collect();
                awq::search_scales(fold, metric, &samples, self.workers)
            }
            _ => vec![1.0; columns],
        }
    }

    /// A matrix's sensitivity. Each row's gradient is weighted by the row's squared norm, since its quantization
    /// error grows with that.
    fn weight_of_rows(&self, id: WeightId, gradients: &[f32]) -> f32 {
        let squares =
            row_chunks(gradients.len()).flat_map(|chunk| self.original.rows(id, chunk).row_squared_norms());
        let total: f32 = squares.zip(gradients).map(|(squared_norm, gradient)| squared_norm * gradient).sum();
        total
            / mean_output(&sample_rows(self.original, id), &vec![1.0; self.original.spec.weights[id].columns])
    }

    /// With no gradients, an error counts relative to its matrix's output.
    fn relative_weight(&self, id: WeightId, inputs: &[f32]) -> f32 {
        mean_output(&sample_rows(self.original, id), inputs).recip()
    }
}

/// The mean square of a matrix's output, if the inputs were independent with these mean squares.
fn mean_output(rows: &Matrix, inputs: &[f32]) -> f32 {
    let mut squares = vec![0.0; inputs.len()];
    rows.add_column_squares(iter::repeat((rows.row_count() as f32).recip()), &mut squares);
    dot(&squares, inputs) + 1e-20
}
