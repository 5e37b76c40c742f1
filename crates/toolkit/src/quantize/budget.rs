//! Chooses each tensor's type, so that a file of a given size diverges least.
//!
//! An error `E` in a matrix with inputs `x` adds about `½ Σ (g · E x)²` to the KL divergence, where `g` is the
//! gradient at its product when the labels are drawn from the model itself.

use std::{collections::BTreeMap, iter};

use minnow_engine::{
    Result,
    backend::Batch,
    ensure,
    format::TensorType,
    generation::Random,
    gguf::{ALIGNMENT, Header},
    plan::Op,
    weights::WeightId,
};

use super::{
    Method, balance,
    layers::{Grids, sample},
    mix::{TYPES, commonest_file_type, is_rounded},
    retyped,
    round::{Metric, Rounder},
};
use crate::{
    Progress,
    gradient::{Network, Precision, loss},
    math::{Matrix, Workers},
    original::{Original, file_bytes, slabs},
    pass::{
        Pass, SURVEY_TOKENS, Stage, thinned,
        walk::{Edits, Moments, Walk},
    },
};

pub struct Budget<'a> {
    pub original: &'a Original,
    pub workers: &'a Workers,
    pub method: Method,
    pub batches: &'a [Batch],
}

/// Mean squares of gradients.
#[derive(Default)]
struct Sensitivity {
    /// At each row of each matrix's product.
    rows: BTreeMap<WeightId, Vec<f32>>,
    /// At a value of the table of inputs.
    input: f32,
}

/// For each tensor, by its name, the divergence that each type would add.
type Losses = BTreeMap<String, BTreeMap<TensorType, f32>>;

/// The types whose blocks fill a row, smallest first.
fn choices(columns: u64) -> Vec<TensorType> {
    let fitting = TYPES.into_iter().filter(|kind| columns.is_multiple_of(kind.block().0 as u64));
    fitting.chain([TensorType::F16]).collect()
}

impl Budget<'_> {
    /// Sets the types in `header`. Gives the metric of a table that is both the input and the head.
    pub fn fill(&self, header: &mut Header, max_bytes: u64, progress: Progress) -> Result<Option<Metric>> {
        let spec = &self.original.spec;
        let open: Vec<_> =
            (0..header.tensors.len()).filter(|&at| is_rounded(&header.tensors[at], spec)).collect();
        for &at in &open {
            header.tensors[at] = retyped(&header.tensors[at], choices(header.tensors[at].shape[0])[0])?;
        }
        header.metadata.set("general.file_type", 1);
        let least = file_bytes(header);
        ensure!(
            least <= max_bytes,
            InvalidArgument,
            "the model cannot be made as small as {max_bytes} bytes: the least is {least}; prune it first"
        );
        let batches = thinned(self.batches, SURVEY_TOKENS);
        let survey = Budget { batches: &batches, ..*self };
        let (losses, table_metric) = survey.losses(survey.sensitivity(progress)?.as_ref(), progress)?;

        // Again and again, the step that saves the most for each byte and still fits.
        let mut room = max_bytes - least;
        loop {
            let mut best: Option<(f32, usize, TensorType, u64)> = None;
            for &at in &open {
                let (tensor, padded) = (&header.tensors[at], |bytes: u64| bytes.next_multiple_of(ALIGNMENT));
                let losses = &losses[&tensor.name];
                for (&kind, loss) in losses {
                    let Some(more) = padded(retyped(tensor, kind)?.bytes).checked_sub(padded(tensor.bytes))
                    else {
                        continue;
                    };
                    let gain = (losses[&tensor.kind] - loss) / (more + 1) as f32;
                    if more <= room && gain > best.map_or(0.0, |(gain, ..)| gain) {
                        best = Some((gain, at, kind, more));
                    }
                }
            }
            let Some((_, at, kind, more)) = best else { break };
            (header.tensors[at], room) = (retyped(&header.tensors[at], kind)?, room - more);
        }
        header.metadata.set("general.file_type", commonest_file_type(&header.tensors));
        Ok(table_metric)
    }

    /// None for a model that has no backward pass.
    fn sensitivity(&self, progress: Progress) -> Result<Option<Sensitivity>> {
        let Self { original, workers, batches, .. } = *self;
        if Network::ensure_trainable(&original.spec).is_err() {
            return Ok(None);
        }
        let mut network = Network::new(original, original.spec.clone(), Precision::Bytes, workers)?;
        let (mut sums, mut random) = (Sensitivity::default(), Random::new(0));
        let share = (batches.iter().map(|batch| batch.rows.len()).sum::<usize>() as f32).recip();
        for (done, batch) in (0..).zip(batches) {
            progress("Measuring sensitivity", done, batches.len() as u64);
            let draws: Vec<_> = batch.rows.iter().map(|_| random.unit() as f32).collect();
            let at_input = network.backward(
                batch,
                &Vec::from_iter(0..batch.rows.len()),
                &mut |rows, logits| {
                    workers.map_rows(
                        logits,
                        #[inline(always)]
                        |at, logits| loss::of_draw(logits, draws[rows[at]]),
                    );
                    Ok(())
                },
                &mut |id, gradient| {
                    let sums = sums.rows.entry(id).or_insert_with(|| vec![0.0; gradient.columns]);
                    gradient.add_column_energies(iter::repeat(share), sums);
                },
            )?;
            let scale = share * original.spec.input.scale.powi(2) / at_input.columns as f32;
            sums.input += scale * at_input.row_energies().iter().sum::<f32>();
        }
        Ok(Some(sums))
    }

    fn metric(&self, moments: &Moments) -> Result<Metric> {
        match self.method.is_second_order() && moments.can_feed_back() {
            true => Metric::full(&moments.gram, moments.damping()),
            false => Ok(Metric::diagonal(&moments.gram.diagonal())),
        }
    }

    fn losses(
        &self,
        sensitivity: Option<&Sensitivity>,
        progress: Progress,
    ) -> Result<(Losses, Option<Metric>)> {
        let Self { original, workers, batches, .. } = *self;
        let (spec, pass, grids) = (&original.spec, Pass::new(&original.spec), Grids::new());
        let (mut walk, mut losses) = (Walk::new(original, &pass, workers, batches), Losses::new());
        let (mut table_metric, mut is_left) =
            (None, Vec::from_iter(spec.weights.iter().map(|it| it.is_matrix)));
        // `weight` turns a sampled row's mean loss under the metric into a divergence.
        let mut add = |id: WeightId, metric: &Metric, gains: &[f32], weight: f32| {
            let (rows, sums) = (sample(original, id), losses.entry(original.name(id).into()).or_default());
            for kind in choices(rows.columns as u64) {
                let round =
                    |grid| Rounder { grid, metric, gains }.round(&rows, workers).losses.iter().sum::<f32>();
                let loss = grids.grid(kind).map_or(0.0, round) * metric.unit / rows.height() as f32;
                *sums.entry(kind).or_default() += weight * loss;
            }
        };
        for (done, segment) in (0..).zip(&pass.segments) {
            progress("Trying types", done, pass.segments.len() as u64);
            for stage in pass.stages(segment) {
                let mut moments = walk.measure(segment, &stage, &Edits::new())?;
                moments.gram.scale((moments.tokens as f32).recip());
                let is_tied = stage.matrices == [spec.input.tokens];
                if let (true, Some(Sensitivity { rows, input })) = (is_tied, sensitivity) {
                    // As the table of inputs, its errors cost the same in every direction.
                    let even = input / (rows[&spec.input.tokens].iter().sum::<f32>() + 1e-30);
                    moments.gram.rows_mut().enumerate().for_each(|(at, row)| row[at] += even);
                }
                let metric = self.metric(&moments)?;
                let gains = self.gains(&stage, &metric, &grids, is_tied);
                for &id in &stage.matrices {
                    // The backward pass does not reach a matrix that comes before the first layer.
                    let weight = match sensitivity.and_then(|sensitivity| sensitivity.rows.get(&id)) {
                        Some(gradients) => self.weight_of_rows(id, gradients),
                        None => self.relative_weight(id, &moments.gram.diagonal()),
                    };
                    add(id, &metric, &gains, weight);
                    is_left[id] = false;
                }
                if is_tied && sensitivity.is_some() && self.method.is_second_order() {
                    table_metric = Some(metric);
                }
            }
            walk.advance(segment, &Edits::new())?;
        }
        // Tables, and matrices whose inputs no stage shows.
        let is_table =
            |id| pass.plan.ops.iter().any(|op| matches!(op, Op::Embed { table, .. } if *table == id));
        for id in (0..is_left.len()).filter(|&id| is_left[id]) {
            let ones = vec![1.0; spec.weights[id].columns];
            let weight = match sensitivity.filter(|_| is_table(id)) {
                Some(sensitivity) => sensitivity.input,
                None => self.relative_weight(id, &ones),
            };
            add(id, &Metric::plain(ones.len()), &ones, weight);
        }
        Ok((losses, table_metric))
    }

    /// Those that a four-bit type would get.
    fn gains(&self, stage: &Stage, metric: &Metric, grids: &Grids, is_tied: bool) -> Vec<f32> {
        let columns = self.original.spec.weights[stage.matrices[0]].columns;
        let grid = choices(columns as u64).contains(&TensorType::Q4_0).then(|| grids.grid(TensorType::Q4_0));
        match (&stage.fold, grid.flatten(), self.method) {
            (Some(fold), Some(grid), Method::Awq | Method::Best) if !is_tied => {
                let samples: Vec<_> =
                    stage.matrices.iter().map(|&id| (grid, sample(self.original, id))).collect();
                balance::gains(fold, metric, &samples, self.workers)
            }
            _ => vec![1.0; columns],
        }
    }

    /// A row's error grows with the row.
    fn weight_of_rows(&self, id: WeightId, gradients: &[f32]) -> f32 {
        let energies = slabs(gradients.len()).flat_map(|slab| self.original.rows(id, slab).row_energies());
        let total: f32 = energies.zip(gradients).map(|(energy, gradient)| energy * gradient).sum();
        total / mean_output(&sample(self.original, id), &vec![1.0; self.original.spec.weights[id].columns])
    }

    /// With no gradients, an error counts as a share of its matrix's output.
    fn relative_weight(&self, id: WeightId, inputs: &[f32]) -> f32 {
        mean_output(&sample(self.original, id), inputs).recip()
    }
}

/// The mean square of the product, were the inputs independent with these mean squares.
fn mean_output(rows: &Matrix, inputs: &[f32]) -> f32 {
    let mut energies = vec![0.0; inputs.len()];
    rows.add_column_energies(iter::repeat((rows.height() as f32).recip()), &mut energies);
    crate::math::dot(&energies, inputs) + 1e-20
}
