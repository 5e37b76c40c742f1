//! Divides the pruning ratio among layers, head groups and FFN channels, for the least estimated error.

use minnow_engine::{Result, batch::Batch, error, format::SUB_BLOCK};
use minnow_native::Progress;

use super::{
    Kind, Pruning,
    layer_ablation::ablation_errors,
    obs::BrainSurgeon,
    units::{PruningPlan, Units, all_units, layer_parameters},
};
use crate::{
    calibrate::calibrator::{Calibrator, WeightOverrides, token_weights},
    common::{
        linalg::{Matrix, Workers, argsort_descending, median},
        model_file::SourceModel,
        segments::SegmentedPlan,
    },
};

/// Squared errors, relative to the squared norm of the residual stream.
#[derive(Clone, Default)]
struct LayerCosts {
    /// Of removing the whole layer.
    whole: f32,
    /// Of each channel, and of each head group, in the order that they would be removed.
    units: [Vec<f32>; 2],
}

pub struct Allocator<'a> {
    pub pruning: &'a Pruning,
    pub original: &'a SourceModel,
    pub workers: &'a Workers,
}

impl Allocator<'_> {
    /// How many units of a kind a layer may lose, from none upwards, and the parameters in each.
    fn choices(&self, kind: Kind) -> (Vec<usize>, u64) {
        let spec = &self.original.spec;
        let all = all_units(&self.original.spec, kind);
        let Some(first) = all.first().filter(|_| self.pruning.kinds.contains(&kind)) else {
            return (vec![0], 0);
        };
        let block =
            all.iter().map(|units| spec.weights[units.consumer].kind.block().0).fold(SUB_BLOCK, usize::max);
        let fits = |lost: &usize| {
            let width = (first.count - lost) * first.size_in(first.consumer, spec);
            *lost == 0
                || [block, self.pruning.multiple].iter().all(|&multiple| width.is_multiple_of(multiple))
        };
        ((0..first.count).filter(fits).collect(), first.parameters_per_unit(spec))
    }

    /// The plans that reach the ratio with the fewest channels, as counts of layers, head groups and channels.
    fn candidates(&self) -> Result<Vec<[usize; 3]>> {
        let total = layer_parameters(&self.original.header);
        let layers = self.original.spec.layers.len();
        let (channels, per_channel) = self.choices(Kind::Channels);
        let (groups, per_group) = self.choices(Kind::Heads);
        let fraction = |[dropped, groups, channels]: [usize; 3]| {
            let in_each = groups as u64 * per_group + channels as u64 * per_channel;
            dropped as f64 / layers as f64 + ((layers - dropped) as u64 * in_each) as f64 / total as f64
        };
        let droppable = if self.pruning.kinds.contains(&Kind::Layers) { layers } else { 1 };
        let all = (0..droppable).flat_map(|dropped| groups.iter().map(move |&groups| (dropped, groups)));
        let least = |(dropped, groups)| {
            channels
                .iter()
                .map(|&channels| [dropped, groups, channels])
                .find(|&plan| fraction(plan) >= self.pruning.ratio)
        };
        Some(all.filter_map(least).collect::<Vec<_>>()).filter(|found| !found.is_empty()).ok_or_else(|| {
            let most = fraction([droppable - 1, groups[groups.len() - 1], channels[channels.len() - 1]]);
            error!(
                InvalidArgument,
                "these kinds can remove at most {:.2} of the layers' parameters; lower --ratio, or add to --kinds",
                (100.0 * most).floor() / 100.0
            )
        })
    }

    pub fn allocate(&self, batches: &[Batch], progress: Progress) -> Result<PruningPlan> {
        let candidates = self.candidates()?;
        if let [[0, head_groups, channels]] = candidates[..] {
            return Ok(PruningPlan { layers: Vec::new(), channels, head_groups });
        }
        let max_units = [2, 1].map(|at| candidates.iter().map(|plan| plan[at]).max().unwrap_or(0));
        let mut costs = self.measure_costs(batches, max_units, progress)?;
        if self.pruning.kinds.contains(&Kind::Layers) {
            let errors = ablation_errors(self.original, batches, self.workers, progress)?;
            let changes = Vec::from_iter(costs.iter().map(|layer| layer.whole));
            // Rescales the ablation errors so that the median layer keeps its cost, and layers stay comparable with
            // the other kinds.
            let rate = (median(&changes) + 1e-30) / (median(&errors) + 1e-30);
            costs.iter_mut().zip(errors).for_each(|(layer, error)| layer.whole = rate * error);
        }
        let priced = candidates.into_iter().map(|[dropped, head_groups, channels]| {
            let trimmed = |layer: &LayerCosts| {
                layer.units[0][..channels].iter().chain(&layer.units[1][..head_groups]).sum::<f32>()
            };
            let mut layers =
                argsort_descending(&Vec::from_iter(costs.iter().map(|layer| trimmed(layer) - layer.whole)));
            layers.truncate(dropped);
            layers.sort_unstable();
            let cost = |(number, layer): (_, &LayerCosts)| {
                if layers.contains(&number) { layer.whole } else { trimmed(layer) }
            };
            (costs.iter().enumerate().map(cost).sum::<f32>(), PruningPlan { layers, channels, head_groups })
        });
        Ok(priced.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default().1)
    }

    /// `max_units` holds the most channels and the most head groups that any candidate removes.
    fn measure_costs(
        &self,
        batches: &[Batch],
        max_units: [usize; 2],
        progress: Progress,
    ) -> Result<Vec<LayerCosts>> {
        let Self { original, workers, .. } = *self;
        let spec = &original.spec;
        let segmented = SegmentedPlan::new(&original.spec);
        let no_overrides = WeightOverrides::new();
        let mut calibrator = Calibrator::new(original, &segmented, workers, batches);
        let mut before = Vec::<Matrix>::new();
        let mut costs = vec![LayerCosts::default(); spec.layers.len()];
        for (done, segment) in (0..).zip(&segmented.segments[..segmented.segments.len() - 1]) {
            progress("Ranking", done, segmented.segments.len() as u64);
            let mut fractions = None;
            if let Some(units) = segment.block.and_then(|block| Units::of(&block, spec))
                && let (count @ 1.., Some(group)) =
                    (max_units[units.kind as usize], segmented.linear_groups(segment).last())
            {
                let statistics = calibrator.measure(segment, group, &no_overrides)?;
                let matrix = original.matrix(units.consumer);
                let unit = units.size_in(units.consumer, spec);
                let damping = statistics.damping();
                let surgeon =
                    BrainSurgeon { matrix: &matrix, hessian: &statistics.hessian, damping, unit, workers };
                let output_energy = surgeon.output_energy() + 1e-30;
                fractions = Some((
                    units.kind,
                    Vec::from_iter(surgeon.removal_order(count)?.iter().map(|unit| unit.1 / output_energy)),
                ));
            }
            let mut after = Vec::new();
            calibrator
                .advance_with_hook(segment, &[], &no_overrides, &mut |_, residual| after.push(residual))?;
            if let Some(layer) = segment.layer {
                let change = |(before, after): (&mut Matrix, &Matrix)| {
                    before.add(-1.0, after);
                    before.scale_rows(&token_weights(after));
                    before.row_squared_norms().iter().sum::<f32>()
                };
                let change =
                    before.iter_mut().zip(&after).map(change).sum::<f32>() / calibrator.tokens() as f32;
                costs[layer].whole += change;
                if let Some((kind, fractions)) = fractions {
                    costs[layer].units[kind as usize] =
                        fractions.iter().map(|fraction| fraction * change).collect();
                }
            }
            before = after;
        }
        Ok(costs)
    }
}
