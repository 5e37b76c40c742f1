//! Rounds a model's matrices in the order that its plan uses them.

use std::{collections::BTreeMap, mem};

use minnow_engine::{
    Result,
    backend::Batch,
    ensure,
    format::{PART, TensorType},
    weights::WeightId,
};

use super::{
    Method, balance,
    grid::Grid,
    importance::Importance,
    mix::TYPES,
    round::{Metric, Rounder},
};
use crate::{
    Progress,
    math::{Matrix, Workers},
    original::{Original, Rewrite, Stored, slabs},
    pass::{
        Pass, Segment, Stage,
        walk::{Correction, Edits, Walk},
    },
};

/// Enough rows to compare ways of rounding a matrix.
const SAMPLE_ROWS: usize = 64;
/// The share of the measured correlations that `best` believes when it refits, and when it rounds. No amount of
/// text makes it whole, since other kinds of text have other correlations.
const TRUST: (f32, f32) = (0.4, 0.7);

/// Rows from all over a matrix.
pub fn sample(original: &Original, id: WeightId) -> Matrix {
    let (weight, stored) = (original.spec.weights[id], original.stored(id));
    let count = SAMPLE_ROWS.min(weight.rows);
    let rows: Vec<_> = (0..count).map(|at| at * weight.rows / count).collect();
    let values = rows.iter().flat_map(|&row| stored.decode(weight.columns, row..row + 1).values);
    Matrix::new(weight.columns, values.collect())
}

/// The grids of all the types that can be written.
pub struct Grids(BTreeMap<TensorType, Grid>);

impl Grids {
    pub fn new() -> Self {
        Self(TYPES.into_iter().filter_map(|kind| Some((kind, Grid::of(kind)?))).collect())
    }

    pub fn grid(&self, kind: TensorType) -> Option<&Grid> {
        self.0.get(&kind)
    }

    /// Rounds with no calibration.
    pub fn encode(&self, kind: TensorType, rows: &Matrix, workers: &Workers) -> Result<Vec<u8>> {
        ensure!(rows.values.iter().all(|value| value.is_finite()), CorruptModel, "a weight is not a number");
        let Some(grid) = self.grid(kind) else {
            return Ok(Stored::encode_rows(kind, rows, workers)?.bytes.into());
        };
        let (metric, gains) = (Metric::plain(rows.columns), vec![1.0; rows.columns]);
        Ok(Rounder { grid, metric: &metric, gains: &gains }.round(rows, workers).bytes)
    }
}

pub struct Layers<'a> {
    pub original: &'a Original,
    pub rewrite: &'a mut Rewrite,
    pub workers: &'a Workers,
    pub method: Method,
    pub importance: Importance,
    /// For a table that is both the input and the head.
    pub table_metric: Option<Metric>,
    pub grids: Grids,
}

impl Layers<'_> {
    pub fn run(mut self, batches: &[Batch], progress: Progress) -> Result<()> {
        let (original, pass) = (self.original, Pass::new(&self.original.spec));
        let mut walk = match self.method {
            Method::Gptq => Some(Walk::new(original, &pass, self.workers, batches)),
            Method::Best => Some(Walk::new(original, &pass, self.workers, batches).with_exact()),
            _ => None,
        };
        let mut is_left: Vec<_> = original.spec.weights.iter().map(|weight| weight.is_matrix).collect();
        for (done, segment) in (0..).zip(&pass.segments) {
            progress("Quantising", done, pass.segments.len() as u64);
            let (mut edits, mut stages) = (Edits::new(), pass.stages(segment));
            // A tied head has been rounded as the table of inputs.
            stages.retain(|stage| stage.matrices.iter().all(|&id| is_left[id]));
            let weights = pass.plan.ops[segment.ops.clone()].iter().flat_map(|op| op.weights());
            for id in weights.filter(|&id| mem::take(&mut is_left[id])) {
                if stages.iter().all(|stage| !stage.matrices.contains(&id)) {
                    let metric = self.table_metric.take_if(|_| id == original.spec.input.tokens);
                    let metric = metric.unwrap_or_else(|| self.diagonal(id));
                    edits.insert(
                        id,
                        self.round(id, &metric, &vec![1.0; original.spec.weights[id].columns], None)?,
                    );
                }
            }
            for stage in &stages {
                self.stage(segment, stage, walk.as_mut(), &mut edits)?;
            }
            walk.as_mut().map_or(Ok(()), |walk| walk.advance(segment, &edits))?;
            edits.iter().try_for_each(|(&id, stored)| self.rewrite.put(id, stored))?;
            original.release();
        }
        Ok(())
    }

    fn diagonal(&self, id: WeightId) -> Metric {
        let energies = self.importance.of(self.original, id).filter(|_| self.method != Method::Rtn);
        energies.map_or_else(|| Metric::plain(self.original.spec.weights[id].columns), Metric::diagonal)
    }

    fn grid(&self, id: WeightId) -> Option<&Grid> {
        self.grids.grid(self.rewrite.spec.weights[id].kind)
    }

    fn stage(
        &self,
        segment: &Segment,
        stage: &Stage,
        walk: Option<&mut Walk>,
        edits: &mut Edits,
    ) -> Result<()> {
        let (weights, first) = (&self.rewrite.spec.weights, stage.matrices[0]);
        let (metric, correction) = match walk.filter(|_| weights[first].columns.is_multiple_of(PART)) {
            Some(walk) => {
                let mut moments = walk.measure(segment, stage, edits)?;
                let (refitting, rounding) = if self.method == Method::Best { TRUST } else { (1.0, 1.0) };
                moments.scale_energies(1.0 / refitting);
                let correction = moments.correction(self.workers)?;
                moments.scale_energies(refitting / rounding);
                (Metric::full(&moments.gram, moments.damping())?, correction)
            }
            None => (self.diagonal(first), None),
        };
        let mut gains = vec![1.0; weights[first].columns];
        // A vector in a short type would lose more than the gains save.
        let can_take = |&id: &WeightId| weights[id].is_matrix || weights[id].kind == TensorType::F32;
        if let (Some(fold), Method::Awq | Method::Best) = (&stage.fold, self.method)
            && fold.weights.iter().all(can_take)
        {
            let sampled = |&id: &WeightId| Some((self.grid(id)?, sample(self.original, id)));
            gains = balance::gains(
                fold,
                &metric,
                &Vec::from_iter(stage.matrices.iter().filter_map(sampled)),
                self.workers,
            );
            for &id in &fold.weights {
                let stored = edits.remove(&id).unwrap_or_else(|| self.original.stored(id));
                edits.insert(id, balance::divide(fold, &gains, weights[id], &stored)?);
            }
        }
        for &id in &stage.matrices {
            edits.insert(id, self.round(id, &metric, &gains, correction.as_ref())?);
        }
        Ok(())
    }

    fn round(
        &self,
        id: WeightId,
        metric: &Metric,
        gains: &[f32],
        correction: Option<&Correction>,
    ) -> Result<Stored<'static>> {
        let (weight, mut bytes) = (self.rewrite.spec.weights[id], Vec::new());
        for slab in slabs(weight.rows) {
            let mut rows = self.original.rows(id, slab.clone());
            correction.inspect(|correction| correction.apply(&mut rows, slab.start, self.workers));
            if let Some(grid) = self.grid(id) {
                bytes.extend(Rounder { grid, metric, gains }.round(&rows, self.workers).bytes);
            } else {
                rows.rows_mut().for_each(|row| row.iter_mut().zip(gains).for_each(|(x, gain)| *x *= gain));
                weight
                    .kind
                    .encode(&rows.values, &mut bytes)
                    .map_err(|error| error.within(self.original.name(id)))?;
            }
        }
        Ok(Stored { kind: weight.kind, bytes: bytes.into() })
    }
}
