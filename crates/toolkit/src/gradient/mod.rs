//! The backward pass. It walks the engine's plan in reverse, with one rule for each kind of operation, and
//! knows nothing of any model.

mod attention;
mod block;
pub mod loss;
mod rewind;
mod rules;
mod tape;
mod transposed;

use minnow_engine::{
    Result,
    backend::Batch,
    ensure,
    format::{PART, TensorType},
    plan::{Op, Plan},
    spec::ModelSpec,
    weights::{Weight, WeightId},
};

pub use self::{block::OpenBlock, rewind::Listener};
use self::{
    rewind::{Gradients, Rewinder},
    tape::Tape,
};
use crate::{
    math::{Matrix, Workers},
    original::{Original, Stored, slabs},
    pass::{Pass, RESIDUAL, Runner},
};

/// Rows of logits at a time, since each is as wide as the vocabulary.
pub const HEAD_ROWS: usize = 128;

/// Beyond this, the first segments keep only their inputs, and are run again.
const TAPE_BYTES: usize = 600 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    AsStored,
    /// Float matrices become Q8_0, which halves their memory and their time.
    Bytes,
}

impl Precision {
    fn kind_of(self, weight: &Weight) -> TensorType {
        let is_float_matrix = weight.is_matrix && weight.kind.format().is_none();
        let shrinks = self == Self::Bytes && is_float_matrix && weight.columns.is_multiple_of(PART);
        if shrinks { TensorType::Q8_0 } else { weight.kind }
    }
}

/// Replaces the logits of some rows of the batch with the gradient at them.
pub type Loss<'a> = &'a mut dyn FnMut(&[usize], &mut Matrix) -> Result<()>;

/// A whole model, loaded to run in both directions.
pub struct Network<'a> {
    pass: Pass,
    runner: Runner,
    rewinder: Rewinder<'a>,
    pub tape_bytes: usize,
}

impl<'a> Network<'a> {
    pub fn ensure_trainable(spec: &ModelSpec) -> Result<()> {
        let obstacle = Plan::new(spec).ops.iter().find_map(|op| match op {
            Op::Convolve { .. } | Op::Recur { .. } => Some("convolutions or recurrences"),
            Op::Experts { .. } => Some("experts"),
            _ => spec.pooling().map(|_| "no head that predicts tokens"),
        });
        ensure!(
            obstacle.is_none(),
            UnsupportedModel,
            "this needs a language model with dense attention layers, and this {} model has {}",
            spec.architecture,
            obstacle.unwrap_or_default()
        );
        Ok(())
    }

    /// `spec` is the original's, with any adaptations. Each half of those must be [set](Self::set_half).
    pub fn new(
        original: &'a Original,
        spec: ModelSpec,
        precision: Precision,
        workers: &'a Workers,
    ) -> Result<Self> {
        let mut pass = Pass::new(&spec);
        let base = &mut pass.plan.weights[..original.spec.weights.len()];
        base.iter_mut().for_each(|weight| weight.kind = precision.kind_of(weight));
        let mut runner = Runner::empty(pass.plan.clone(), workers)?;
        for (id, (weight, stored)) in pass.plan.weights.iter().zip(&original.spec.weights).enumerate() {
            if weight.kind != stored.kind {
                let encode =
                    |slab| Ok(Stored::encode_rows(weight.kind, &original.rows(id, slab), workers)?.bytes);
                runner.load(id, &slabs(weight.rows).map(encode).collect::<Result<Vec<_>>>()?.concat())?;
            } else if weight.rows > 0 {
                runner
                    .load(id, &original.stored(id).bytes)
                    .map_err(|error| error.within(original.name(id)))?;
            }
            original.release();
        }
        Ok(Self { pass, runner, rewinder: Rewinder::new(original, workers), tape_bytes: TAPE_BYTES })
    }

    pub fn set_half(&mut self, id: WeightId, values: Matrix) -> Result<()> {
        self.runner.load(id, values.bytes())?;
        self.rewinder.trained.insert(id, values);
        Ok(())
    }

    /// The residual stream that the head takes.
    pub fn hidden(&mut self, batch: &Batch) -> Result<Matrix> {
        self.runner.start(batch, &[], &[])?;
        self.runner.run(0..self.pass.head().ops.start)?;
        Ok(self.runner.read(RESIDUAL))
    }

    /// Of at most [`HEAD_ROWS`] rows.
    pub fn logits(&mut self, hidden: &Matrix) -> Result<Matrix> {
        self.runner.start_rows(RESIDUAL, hidden)?;
        self.runner.run(self.pass.head().ops.clone())?;
        Ok(self.runner.read(self.pass.plan.logits))
    }

    /// Runs whole sequences, of which the rows `scored` have a loss. Gives the gradient at the first layer's input.
    pub fn backward(
        &mut self,
        batch: &Batch,
        scored: &[usize],
        loss: Loss,
        listener: Listener,
    ) -> Result<Matrix> {
        let (segments, head) = (self.pass.segments.clone(), self.pass.head().clone());
        let blocks = &segments[1..segments.len() - 1];
        let mut unkept: usize = blocks.iter().map(|block| Tape::row_bytes(&self.pass, block)).sum();
        self.runner.start(batch, &[], &[])?;
        self.runner.run(segments[0].ops.clone())?;
        let mut records = Vec::new();
        for block in blocks {
            if unkept * batch.rows.len() <= self.tape_bytes {
                records.push(Ok(Tape::record(&self.pass, block, &mut self.runner, false)?));
            } else {
                records.push(Err(self.runner.read_all(&block.inputs)));
                self.runner.run(block.ops.clone())?;
                unkept -= Tape::row_bytes(&self.pass, block);
            }
        }

        let (hidden, mut gradients) = (self.runner.read(RESIDUAL), Gradients::default());
        let mut at_hidden = Matrix::zeros(hidden.height(), hidden.columns);
        for rows in scored.chunks(HEAD_ROWS) {
            self.runner.start_rows(RESIDUAL, &hidden.select_rows(rows))?;
            let tape = Tape::record(&self.pass, &head, &mut self.runner, false)?;
            let mut logits = self.runner.read(self.pass.plan.logits);
            loss(rows, &mut logits)?;
            gradients.add(self.pass.plan.logits, logits);
            self.rewinder.rewind(&self.pass.plan, tape, batch, &mut gradients, listener)?;
            let part = gradients.take(RESIDUAL)?;
            rows.iter()
                .zip(part.rows())
                .for_each(|(&row, values)| at_hidden.row_mut(row).copy_from_slice(values));
        }
        gradients.add(RESIDUAL, at_hidden);
        for (block, record) in blocks.iter().zip(records).rev() {
            let tape = record.or_else(|inputs| {
                self.runner.start(batch, &block.inputs, &inputs)?;
                Tape::record(&self.pass, block, &mut self.runner, false)
            })?;
            self.rewinder.rewind(&self.pass.plan, tape, batch, &mut gradients, listener)?;
        }
        gradients.take(RESIDUAL)
    }
}
