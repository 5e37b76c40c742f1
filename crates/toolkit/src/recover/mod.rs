//! Distils a pruned model from its original, block by block.
//!
//! Each narrowed block first learns to do what the original's did. Every matrix is then refitted to make up for
//! the errors that the blocks before it have left.

mod apprentice;
mod course;

use std::path::Path;

use minnow_engine::{Result, backend::Batch, ensure, format::TensorType, spec::Body};
use serde_json::{Value, json};

use self::{apprentice::Apprentice, course::Course};
use crate::{
    Progress,
    corpus::Calibration,
    files::Output,
    gradient::{HEAD_ROWS, Network, OpenBlock, Precision, loss},
    math::Workers,
    open::ModelFiles,
    original::{Original, Rewrite, Stored},
    pass::{
        Pass, Segment, batches_of, thinned,
        walk::{Edits, Walk},
    },
    quantize::Grids,
    system::{keep_freed_memory, return_freed_memory},
};

/// Least squares needs less text than training does.
const REFIT_TOKENS: usize = 65_536;
const MOST_HELD_OUT_BATCHES: usize = 4;

pub struct Recovery {
    pub teacher: Original,
    pub calibration: Calibration,
}

impl Recovery {
    pub fn run(
        &self,
        pruned: &Original,
        target: &Path,
        workers: &Workers,
        progress: Progress,
    ) -> Result<Value> {
        let teacher = &self.teacher;
        let pair = Pair {
            pruned,
            teacher,
            pass: Pass::new(&pruned.spec),
            teacher_pass: Pass::new(&teacher.spec),
            workers,
        };
        pair.check().map_err(|error| {
            error.within(&format!("cannot recover {} from {}", pruned.files.name(), teacher.files.name()))
        })?;
        let inputs = [pruned, teacher].into_iter().flat_map(|model| &model.files.paths);
        let output = Output::create_from(target, inputs.chain([&self.calibration.path]))?;
        let (mut header, mut notes) = (pruned.derived_header("recover"), Vec::new());
        header.metadata.set("minnow.recover.teacher_sha256", &teacher.sha256()[..]);
        let mut batches =
            batches_of(&self.calibration.sample("recover", &mut header.metadata, &mut notes)?);
        let held_out = if pruned.spec.pooling().is_none() { hold_out(&mut batches) } else { Vec::new() };
        [pruned, teacher].iter().try_for_each(|model| model.check(workers))?;

        keep_freed_memory();
        let mut rewrite = Rewrite::start(output, header)?;
        rewrite.copy_alike(pruned)?;
        pair.distil(&batches, &mut rewrite, progress)?;
        rewrite.finish()?;
        return_freed_memory();

        let mut divergence = Value::Null;
        if !held_out.is_empty() {
            let recovered = Original::open(ModelFiles::single(target))?;
            let (first, last) =
                (pair.divergence(pruned, &held_out)?, pair.divergence(&recovered, &held_out)?);
            if last > first {
                notes.push("The divergence rose. Keep the pruned model, or give more text.".into());
            }
            divergence = json!({ "first": first, "last": last });
        }
        let tokens: usize = batches.iter().map(|batch| batch.rows.len()).sum();
        Ok(json!({ "tokens": tokens, "divergence": divergence, "notes": notes }))
    }
}

/// Takes the last batches, if the text can spare them. Pruning's smaller sample stops short of those, and the
/// pruned model would seem far better than it is on ones that it was fitted to.
fn hold_out(batches: &mut Vec<Batch>) -> Vec<Batch> {
    batches.split_off(batches.len() - (batches.len() / 8).min(MOST_HELD_OUT_BATCHES))
}

struct Pair<'a> {
    pruned: &'a Original,
    teacher: &'a Original,
    pass: Pass,
    teacher_pass: Pass,
    workers: &'a Workers,
}

impl Pair<'_> {
    fn is_narrowed(&self, segment: &Segment) -> bool {
        self.pass.weights(segment).any(|id| {
            let [own, taught] = [self.pruned, self.teacher].map(|model| model.spec.weights[id]);
            (own.rows, own.columns) != (taught.rows, taught.columns)
        })
    }

    fn check(&self) -> Result<()> {
        let (own, taught) = (&self.pass, &self.teacher_pass);
        let layers = [self.pruned, self.teacher].map(|model| model.spec.layers.len());
        ensure!(
            layers[0] == layers[1],
            InvalidArgument,
            "they have {} and {} layers; use `minnow finetune --teacher`",
            layers[0],
            layers[1]
        );
        // Pruning narrows the insides of two kinds of block, and leaves the embeddings as they are.
        let fits = |segment: &Segment| {
            let body = segment.block.map(|block| block.body);
            matches!(body, Some(Body::Dense { .. } | Body::Attention(_))) || !self.is_narrowed(segment)
        };
        let is_kept = |id| self.pruned.stored(id).bytes == self.teacher.stored(id).bytes;
        ensure!(
            own.is_like(taught)
                && own.segments.iter().all(fits)
                && own.weights(&own.segments[0]).all(is_kept),
            InvalidArgument,
            "it was not pruned from that file, or has been quantised since; use `minnow finetune --teacher`"
        );
        ensure!(
            self.pruned.header.parameters() < self.teacher.header.parameters(),
            InvalidArgument,
            "it is no smaller than its teacher; give the pruned model first, and the original as --teacher"
        );
        Ok(())
    }

    fn distil(&self, batches: &[Batch], rewrite: &mut Rewrite, progress: Progress) -> Result<()> {
        let Self { pruned, teacher, pass, teacher_pass, workers } = self;
        let (refit_batches, grids) = (thinned(batches, REFIT_TOKENS), Grids::new());
        let mut course = Course::new(teacher, teacher_pass, workers, batches);
        let mut walk = Walk::new(pruned, pass, workers, &refit_batches).with_teacher(teacher, teacher_pass);
        let segments = &pass.segments[..pass.segments.len() - 1];
        for (done, segment) in (0..).zip(segments) {
            progress("Recovering", done, segments.len() as u64);
            let stages = if segment.layer.is_some() { pass.stages(segment) } else { Vec::new() };
            walk.baseline = if self.is_narrowed(segment) {
                self.train(segment, &mut course)?
            } else {
                // The teacher's matrices are free of what pruning added for errors that are now smaller.
                course.skip(teacher_pass.counterpart(segment))?;
                let matrices = stages.iter().flat_map(|stage| &stage.matrices);
                matrices.map(|&id| (id, teacher.stored(id).into_owned())).collect()
            };
            let mut edits = Edits::new();
            for stage in &stages {
                for (&id, matrix) in stage.matrices.iter().zip(walk.refit(segment, stage, &edits)?.0) {
                    edits.insert(id, grids.encode_like(pruned, id, &matrix, workers)?);
                }
            }
            walk.advance(segment, &edits)?;
            edits.iter().try_for_each(|(&id, stored)| rewrite.put(id, stored))?;
            teacher.release();
        }
        Ok(())
    }

    fn train(&self, segment: &Segment, course: &mut Course) -> Result<Edits> {
        let block = OpenBlock::new(self.pruned, &self.pass, segment, self.workers)?;
        let mut apprentice = Apprentice::new(block, self.workers);
        course.teach(self.teacher_pass.counterpart(segment), &mut |lesson, past| {
            apprentice.learn(lesson, past)
        })?;
        let matrices = apprentice.block.matrices().iter();
        matrices.map(|(&id, matrix)| Ok((id, Stored::encode(TensorType::F32, &matrix.values)?))).collect()
    }

    /// A model's mean KL divergence from the teacher.
    fn divergence(&self, model: &Original, batches: &[Batch]) -> Result<f32> {
        let [own, teacher] = [model, self.teacher]
            .map(|model| Network::new(model, model.spec.clone(), Precision::AsStored, self.workers));
        let (mut own, mut teacher, mut losses) = (own?, teacher?, Vec::new());
        for batch in batches {
            let (hidden, taught) = (own.hidden(batch)?, teacher.hidden(batch)?);
            for rows in Vec::from_iter(0..batch.rows.len()).chunks(HEAD_ROWS) {
                let (mut logits, wanted) =
                    (own.logits(&hidden.select_rows(rows))?, teacher.logits(&taught.select_rows(rows))?);
                losses.extend(
                    self.workers
                        .map_rows(&mut logits, |row, logits| loss::of_teacher(logits, wanted.row(row))),
                );
            }
        }
        Ok(losses.iter().sum::<f32>() / losses.len() as f32)
    }
}
