//! Structured pruning: removes FFN channels, GQA head groups and whole layers, and refits what is left by least
//! squares.
//!
//! `allocate` decides how many of each to remove. Then the model is calibrated block by block, and `obs` picks the
//! units in each.

mod allocate;
mod layer_ablation;
mod obs;
mod units;

use std::path::Path;

use minnow_engine::{Result, batch::Batch, ensure, format::TensorType, weights::WeightId};
use minnow_native::{Progress, files::AtomicFile, system::keep_freed_memory};
use serde_json::{Value, json};

use self::{
    allocate::Allocator,
    obs::{BrainSurgeon, unit_columns},
    units::{PruningPlan, Units, ensure_prunable, layer_parameters},
};
use crate::{
    calibrate::{
        Calibration,
        calibrator::{Calibrator, WeightOverrides},
    },
    common::{
        linalg::{Matrix, Workers},
        model_file::{EncodedWeight, ModelWriter, SourceModel},
        segments::{
            Segment, SegmentedPlan,
            batches::{RANKING_TOKENS, batches_of, subsample},
        },
    },
    quantize::Grids,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Intermediate channels of the FFN.
    Channels,
    /// KV heads, each with the query heads that share it.
    Heads,
    Layers,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Channels, Self::Heads, Self::Layers];

    pub fn name(self) -> &'static str {
        ["channels", "heads", "layers"][self as usize]
    }
}

#[derive(Clone, Debug)]
pub struct Pruning {
    /// The least fraction of the layers' parameters to remove.
    pub ratio: f64,
    pub kinds: Vec<Kind>,
    /// Widths stay multiples of this, as well as of their types' block sizes.
    pub multiple: usize,
    pub calibration: Calibration,
}

impl Pruning {
    pub fn run(
        &self,
        original: &SourceModel,
        target: &Path,
        workers: &Workers,
        progress: Progress,
    ) -> Result<Value> {
        ensure!(
            self.ratio > 0.0 && self.ratio < 1.0,
            InvalidArgument,
            "the ratio must be between 0 and 1, such as 0.2"
        );
        self.kinds.iter().try_for_each(|&kind| ensure_prunable(&original.spec, kind))?;
        let output =
            AtomicFile::create_from(target, original.files.paths.iter().chain([&self.calibration.path]))?;
        let mut header = original.derived_header("prune");
        let mut notes = Vec::new();
        let batches = batches_of(&self.calibration.sample("prune", &mut header.metadata, &mut notes)?);
        original.check(workers)?;
        keep_freed_memory();
        let plan = Allocator { pruning: self, original, workers }
            .allocate(&subsample(&batches, RANKING_TOKENS), progress)?;
        plan.apply(&mut header, &original.spec)?;
        let [before, after] = [&original.header, &header].map(layer_parameters);
        let ratio = (before - after) as f64 / before as f64;
        header.metadata.set("minnow.prune.ratio", ratio as f32);

        let mut writer = ModelWriter::start(output, header)?;
        writer.copy_unchanged(original)?;
        Pruner { original, workers, plan: &plan, grids: Grids::new() }.run(
            &batches,
            &mut writer,
            progress,
        )?;
        Ok(json!({
            "ratio": ratio,
            "removed": { "channels": plan.channels, "headGroups": plan.head_groups, "layers": plan.layers },
            "parameters": writer.finish()?.parameters(),
            "notes": notes,
        }))
    }
}

/// With this many tokens for each input channel, half of the refit is applied. The whole refit would overfit the
/// calibration text.
const HALF_REFIT_TOKENS: usize = 48;

struct Pruner<'a> {
    original: &'a SourceModel,
    workers: &'a Workers,
    plan: &'a PruningPlan,
    grids: Grids,
}

impl Pruner<'_> {
    fn run(&self, batches: &[Batch], writer: &mut ModelWriter, progress: Progress) -> Result<()> {
        let original = self.original;
        let segmented = SegmentedPlan::new(&self.original.spec);
        // The pruned model's spec lists its weights in the same order.
        let kept: Vec<_> =
            (0..original.spec.weights.len()).filter(|&id| self.plan.keeps(original.name(id))).collect();
        ensure!(kept.len() == writer.spec.weights.len(), Internal, "the pruned model has other weights");
        let mut calibrator = Calibrator::new(original, &segmented, self.workers, batches).with_reference();
        for (done, segment) in (0..).zip(&segmented.segments[..segmented.segments.len() - 1]) {
            progress("Pruning", done, segmented.segments.len() as u64);
            if segment.layer.is_some_and(|layer| self.plan.layers.contains(&layer)) {
                calibrator.advance_reference(segment)?;
                continue;
            }
            let mut overrides = WeightOverrides::new();
            let mut results = WeightOverrides::new();
            if let Some(units) = segment.block.and_then(|block| Units::of(&block, &original.spec))
                && (self.plan.units(units.kind) > 0 || self.compensates(units.kind))
            {
                results = self.prune_block(&units, segment, &mut calibrator, &mut overrides)?;
            }
            calibrator.advance(segment, &overrides)?;
            for id in segmented.plan.ops[segment.ops.clone()].iter().flat_map(|op| op.weights()) {
                let stored = results.get(&id).map_or_else(|| original.stored(id), EncodedWeight::borrow);
                writer.write_weight(kept.partition_point(|&earlier| earlier < id), &stored)?;
            }
        }
        Ok(())
    }

    /// Whether such a block is refitted to compensate for the errors before it. Attention can stand in for a
    /// removed layer, but fitting it to the errors of removed channels or heads raises the KL divergence.
    fn compensates(&self, kind: Kind) -> bool {
        kind == Kind::Channels || (self.plan.head_groups == 0 && !self.plan.layers.is_empty())
    }

    fn encode(&self, id: WeightId, matrix: &Matrix) -> Result<EncodedWeight<'static>> {
        let kind = self.original.spec.weights[id].kind;
        let bytes = self
            .grids
            .encode(kind, matrix, self.workers)
            .map_err(|error| error.within(self.original.name(id)))?;
        Ok(EncodedWeight { kind, bytes: bytes.into() })
    }

    /// Returns the block's pruned weights. `overrides` gets zero-padded ones, which compute the same in the old
    /// shapes.
    fn prune_block(
        &self,
        units: &Units,
        segment: &Segment,
        calibrator: &mut Calibrator,
        overrides: &mut WeightOverrides,
    ) -> Result<WeightOverrides> {
        let spec = &self.original.spec;
        let workers = self.workers;
        let groups = calibrator.segmented.linear_groups(segment);
        let Some(last) = groups.last() else { return Ok(WeightOverrides::new()) };
        let mut statistics = calibrator.measure(segment, last, overrides)?;
        let mut matrix = self.original.matrix(units.consumer);
        let refit_fraction =
            statistics.tokens as f32 / (statistics.tokens + HALF_REFIT_TOKENS * matrix.columns) as f32;
        if self.compensates(units.kind)
            && let Some(refit) = statistics.refit(workers)?
        {
            refit.scaled(refit_fraction).apply(&mut matrix, 0, workers);
        }
        let unit = units.size_in(units.consumer, spec);
        let damping = statistics.damping();
        let surgeon = BrainSurgeon { matrix: &matrix, hessian: &statistics.hessian, damping, unit, workers };
        let removed = surgeon.removal_order(self.plan.units(units.kind))?;
        let kept: Vec<_> =
            (0..units.count).filter(|unit| removed.iter().all(|removed| removed.0 != *unit)).collect();

        let mut results = WeightOverrides::new();
        for &id in &units.producers {
            let stored = self.original.stored(id);
            let pieces: Vec<_> = stored.bytes.chunks(stored.bytes.len() / units.count).collect();
            let bytes = kept.iter().map(|&unit| pieces[unit]).collect::<Vec<_>>().concat();
            results.insert(id, EncodedWeight { kind: stored.kind, bytes: bytes.into() });
        }
        let columns = unit_columns(&kept, unit);
        let consumer = self.encode(units.consumer, &surgeon.reconstruct(&columns)?)?;
        let dequantized = consumer.decode(columns.len(), 0..matrix.row_count());
        let mut padded = matrix;
        for (row, values) in padded.rows_mut().zip(dequantized.rows()) {
            row.fill(0.0);
            columns.iter().zip(values).for_each(|(&column, &value)| row[column] = value);
        }
        overrides.insert(units.consumer, EncodedWeight::encode(TensorType::F32, &padded.values)?);
        results.insert(units.consumer, consumer);
        Ok(results)
    }
}
