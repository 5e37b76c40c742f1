//! Shares a ratio out among layers, head groups and channels.

use minnow_engine::{Result, backend::Batch, error, format::PART};

use super::{
    Kind, Pruning,
    eliminate::Elimination,
    parts::{Cut, Units, all_units, layer_parameters},
    skip::skipping_errors,
};
use crate::{
    Progress,
    math::{Matrix, Workers, median, ranked},
    original::Original,
    pass::{
        Pass,
        walk::{Edits, Walk, token_weights},
    },
};

/// Squared errors, as shares of the residual stream's own square.
#[derive(Clone, Default)]
struct LayerCosts {
    whole: f32,
    /// Of each channel, and of each head group, in the order that they would go.
    units: [Vec<f32>; 2],
}

pub struct Chooser<'a> {
    pub pruning: &'a Pruning,
    pub original: &'a Original,
    pub workers: &'a Workers,
}

impl Chooser<'_> {
    /// How many units of a kind a layer may lose, from none upwards, and the parameters in each.
    fn choices(&self, kind: Kind) -> (Vec<usize>, u64) {
        let (spec, all) = (&self.original.spec, all_units(&self.original.spec, kind));
        let Some(first) = all.first().filter(|_| self.pruning.kinds.contains(&kind)) else {
            return (vec![0], 0);
        };
        let block = all.iter().map(|units| spec.weights[units.taker].kind.block().0).fold(PART, usize::max);
        let fits = |lost: &usize| {
            let width = (first.count - lost) * first.size_in(first.taker, spec);
            *lost == 0 || [block, self.pruning.multiple].iter().all(|&grain| width.is_multiple_of(grain))
        };
        ((0..first.count).filter(fits).collect(), first.parameters_each(spec))
    }

    /// The cuts that reach the ratio with no channel to spare, as counts of layers, head groups and channels.
    fn candidates(&self) -> Result<Vec<[usize; 3]>> {
        let (total, layers) = (layer_parameters(&self.original.header), self.original.spec.layers.len());
        let ((channels, per_channel), (groups, per_group)) =
            (self.choices(Kind::Channels), self.choices(Kind::Heads));
        let share = |[dropped, groups, channels]: [usize; 3]| {
            let in_each = groups as u64 * per_group + channels as u64 * per_channel;
            dropped as f64 / layers as f64 + ((layers - dropped) as u64 * in_each) as f64 / total as f64
        };
        let droppable = if self.pruning.kinds.contains(&Kind::Layers) { layers } else { 1 };
        let all = (0..droppable).flat_map(|dropped| groups.iter().map(move |&groups| (dropped, groups)));
        let least = |(dropped, groups)| {
            channels
                .iter()
                .map(|&channels| [dropped, groups, channels])
                .find(|&cut| share(cut) >= self.pruning.ratio)
        };
        Some(all.filter_map(least).collect::<Vec<_>>()).filter(|found| !found.is_empty()).ok_or_else(|| {
            let most = share([droppable - 1, groups[groups.len() - 1], channels[channels.len() - 1]]);
            error!(
                InvalidArgument,
                "these kinds can remove at most {:.2} of the layers' parameters; lower --ratio, or add to --kinds",
                (100.0 * most).floor() / 100.0
            )
        })
    }

    pub fn cut(&self, batches: &[Batch], progress: Progress) -> Result<Cut> {
        let candidates = self.candidates()?;
        if let [[0, head_groups, channels]] = candidates[..] {
            return Ok(Cut { layers: Vec::new(), channels, head_groups });
        }
        let most = [2, 1].map(|at| candidates.iter().map(|cut| cut[at]).max().unwrap_or(0));
        let mut costs = self.survey(batches, most, progress)?;
        if self.pruning.kinds.contains(&Kind::Layers) {
            let errors = skipping_errors(self.original, batches, self.workers, progress)?;
            let changes = Vec::from_iter(costs.iter().map(|layer| layer.whole));
            // The typical layer keeps its cost, so that layers can be weighed against the other kinds.
            let rate = (median(&changes) + 1e-30) / (median(&errors) + 1e-30);
            costs.iter_mut().zip(errors).for_each(|(layer, error)| layer.whole = rate * error);
        }
        let priced = candidates.into_iter().map(|[dropped, head_groups, channels]| {
            let trimmed = |layer: &LayerCosts| {
                layer.units[0][..channels].iter().chain(&layer.units[1][..head_groups]).sum::<f32>()
            };
            let mut layers = ranked(&Vec::from_iter(costs.iter().map(|layer| trimmed(layer) - layer.whole)));
            layers.truncate(dropped);
            layers.sort_unstable();
            let cost = |(number, layer): (_, &LayerCosts)| {
                if layers.contains(&number) { layer.whole } else { trimmed(layer) }
            };
            (costs.iter().enumerate().map(cost).sum::<f32>(), Cut { layers, channels, head_groups })
        });
        Ok(priced.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default().1)
    }

    /// `most` are the channels and the head groups that any candidate takes.
    fn survey(&self, batches: &[Batch], most: [usize; 2], progress: Progress) -> Result<Vec<LayerCosts>> {
        let Self { original, workers, .. } = *self;
        let (spec, pass, none) = (&original.spec, Pass::new(&original.spec), Edits::new());
        let (mut walk, mut before) = (Walk::new(original, &pass, workers, batches), Vec::<Matrix>::new());
        let mut costs = vec![LayerCosts::default(); spec.layers.len()];
        for (done, segment) in (0..).zip(&pass.segments[..pass.segments.len() - 1]) {
            progress("Ranking", done, pass.segments.len() as u64);
            let mut shares = None;
            if let Some(units) = segment.block.and_then(|block| Units::of(&block, spec))
                && let (count @ 1.., Some(stage)) = (most[units.kind as usize], pass.stages(segment).last())
            {
                let (moments, matrix) = (walk.measure(segment, stage, &none)?, original.matrix(units.taker));
                let (unit, damping) = (units.size_in(units.taker, spec), moments.damping());
                let elimination =
                    Elimination { matrix: &matrix, gram: &moments.gram, damping, unit, workers };
                let energy = elimination.energy() + 1e-30;
                shares = Some((
                    units.kind,
                    Vec::from_iter(elimination.order(count)?.iter().map(|unit| unit.1 / energy)),
                ));
            }
            let mut after = Vec::new();
            walk.watch(segment, &[], &none, &mut |_, residual| after.push(residual))?;
            if let Some(layer) = segment.layer {
                let change = |(before, after): (&mut Matrix, &Matrix)| {
                    before.add(-1.0, after);
                    before.scale_rows(&token_weights(after));
                    before.row_energies().iter().sum::<f32>()
                };
                let change = before.iter_mut().zip(&after).map(change).sum::<f32>() / walk.tokens() as f32;
                costs[layer].whole += change;
                if let Some((kind, shares)) = shares {
                    costs[layer].units[kind as usize] = shares.iter().map(|share| share * change).collect();
                }
            }
            before = after;
        }
        Ok(costs)
    }
}
