//! Removes feed-forward channels, head groups and layers, and refits what is left.

mod choose;
mod eliminate;
mod parts;
mod skip;

use std::path::Path;

use minnow_engine::{Result, backend::Batch, ensure, format::TensorType, weights::WeightId};
use serde_json::{Value, json};

use self::{
    choose::Chooser,
    eliminate::{Elimination, spread},
    parts::{Cut, Units, ensure_prunable, layer_parameters},
};
use crate::{
    Progress,
    corpus::Calibration,
    files::Output,
    math::{Matrix, Workers},
    original::{Original, Rewrite, Stored},
    pass::{
        Pass, SURVEY_TOKENS, Segment, batches_of, thinned,
        walk::{Edits, Walk},
    },
    quantize::Grids,
    system::keep_freed_memory,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Channels,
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
    /// The least share of the layers' parameters to remove.
    pub ratio: f64,
    pub kinds: Vec<Kind>,
    /// Widths stay multiples of this, as well as of their types' blocks.
    pub multiple: usize,
    pub calibration: Calibration,
}

impl Pruning {
    pub fn run(
        &self,
        original: &Original,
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
            Output::create_from(target, original.files.paths.iter().chain([&self.calibration.path]))?;
        let (mut header, mut notes) = (original.derived_header("prune"), Vec::new());
        let batches = batches_of(&self.calibration.sample("prune", &mut header.metadata, &mut notes)?);
        original.check(workers)?;
        keep_freed_memory();
        let cut =
            Chooser { pruning: self, original, workers }.cut(&thinned(&batches, SURVEY_TOKENS), progress)?;
        cut.apply(&mut header, &original.spec)?;
        let [before, after] = [&original.header, &header].map(layer_parameters);
        let ratio = (before - after) as f64 / before as f64;
        header.metadata.set("minnow.prune.ratio", ratio as f32);

        let mut rewrite = Rewrite::start(output, header)?;
        rewrite.copy_alike(original)?;
        Surgery { original, workers, cut: &cut, grids: Grids::new() }.run(
            &batches,
            &mut rewrite,
            progress,
        )?;
        Ok(json!({
            "ratio": ratio,
            "removed": { "channels": cut.channels, "headGroups": cut.head_groups, "layers": cut.layers },
            "parameters": rewrite.finish()?.parameters(),
            "notes": notes,
        }))
    }
}

/// With this many tokens for each column, half of a matrix's answer to the errors before it is applied. The
/// whole answer fits the calibration text better, and other text worse.
const TOKENS_TO_TRUST: usize = 48;

struct Surgery<'a> {
    original: &'a Original,
    workers: &'a Workers,
    cut: &'a Cut,
    grids: Grids,
}

impl Surgery<'_> {
    fn run(&self, batches: &[Batch], rewrite: &mut Rewrite, progress: Progress) -> Result<()> {
        let (original, pass) = (self.original, Pass::new(&self.original.spec));
        // The new model claims its weights in the same order.
        let kept: Vec<_> =
            (0..original.spec.weights.len()).filter(|&id| self.cut.keeps(original.name(id))).collect();
        ensure!(kept.len() == rewrite.spec.weights.len(), Internal, "the pruned model has other weights");
        let mut walk = Walk::new(original, &pass, self.workers, batches).with_exact();
        for (done, segment) in (0..).zip(&pass.segments[..pass.segments.len() - 1]) {
            progress("Pruning", done, pass.segments.len() as u64);
            if segment.layer.is_some_and(|layer| self.cut.layers.contains(&layer)) {
                walk.advance_exact(segment)?;
                continue;
            }
            let (mut edits, mut results) = (Edits::new(), Edits::new());
            if let Some(units) = segment.block.and_then(|block| Units::of(&block, &original.spec))
                && (self.cut.units(units.kind) > 0 || self.makes_up_for_errors(units.kind))
            {
                results = self.block(&units, segment, &mut walk, &mut edits)?;
            }
            walk.advance(segment, &edits)?;
            for id in pass.plan.ops[segment.ops.clone()].iter().flat_map(|op| op.weights()) {
                let stored = results.get(&id).map_or_else(|| original.stored(id), Stored::borrow);
                rewrite.put(kept.partition_point(|&earlier| earlier < id), &stored)?;
            }
        }
        Ok(())
    }

    /// Whether such a block answers the errors before it. Attention can stand in for a lost layer, but fitting
    /// it to the errors of lost channels or heads raises the divergence.
    fn makes_up_for_errors(&self, kind: Kind) -> bool {
        kind == Kind::Channels || (self.cut.head_groups == 0 && !self.cut.layers.is_empty())
    }

    fn encode(&self, id: WeightId, matrix: &Matrix) -> Result<Stored<'static>> {
        let kind = self.original.spec.weights[id].kind;
        let bytes = self
            .grids
            .encode(kind, matrix, self.workers)
            .map_err(|error| error.within(self.original.name(id)))?;
        Ok(Stored { kind, bytes: bytes.into() })
    }

    /// Gives the block's smaller weights. `edits` get ones that compute the same in the old shapes.
    fn block(&self, units: &Units, segment: &Segment, walk: &mut Walk, edits: &mut Edits) -> Result<Edits> {
        let (spec, workers, stages) = (&self.original.spec, self.workers, walk.pass.stages(segment));
        let Some(last) = stages.last() else { return Ok(Edits::new()) };
        let (mut moments, mut matrix) =
            (walk.measure(segment, last, edits)?, self.original.matrix(units.taker));
        let trust = moments.tokens as f32 / (moments.tokens + TOKENS_TO_TRUST * matrix.columns) as f32;
        if self.makes_up_for_errors(units.kind)
            && let Some(correction) = moments.correction(workers)?
        {
            correction.scaled(trust).apply(&mut matrix, 0, workers);
        }
        let (unit, damping) = (units.size_in(units.taker, spec), moments.damping());
        let elimination = Elimination { matrix: &matrix, gram: &moments.gram, damping, unit, workers };
        let gone = elimination.order(self.cut.units(units.kind))?;
        let kept: Vec<_> = (0..units.count).filter(|unit| gone.iter().all(|gone| gone.0 != *unit)).collect();

        let mut results = Edits::new();
        for &id in &units.makers {
            let stored = self.original.stored(id);
            let pieces: Vec<_> = stored.bytes.chunks(stored.bytes.len() / units.count).collect();
            let bytes = kept.iter().map(|&unit| pieces[unit]).collect::<Vec<_>>().concat();
            results.insert(id, Stored { kind: stored.kind, bytes: bytes.into() });
        }
        let columns = spread(&kept, unit);
        let taker = self.encode(units.taker, &elimination.refit(&columns)?)?;
        let (rounded, mut padded) = (taker.decode(columns.len(), 0..matrix.height()), matrix);
        for (row, values) in padded.rows_mut().zip(rounded.rows()) {
            row.fill(0.0);
            columns.iter().zip(values).for_each(|(&column, &value)| row[column] = value);
        }
        edits.insert(units.taker, Stored::encode(TensorType::F32, &padded.values)?);
        results.insert(units.taker, taker);
        Ok(results)
    }
}
