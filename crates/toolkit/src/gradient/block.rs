//! One block of a model, loaded so that its own matrices can learn.

use std::{collections::BTreeMap, rc::Rc};

use minnow_engine::{Result, backend::Batch, format::TensorType, plan::Op, weights::WeightId};

use super::{
    rewind::{Gradients, Rewinder},
    tape::Tape,
};
use crate::{
    math::{Matrix, Workers},
    original::{Original, Stored},
    pass::{Pass, RESIDUAL, Runner, Segment},
};

pub struct OpenBlock<'a> {
    pass: &'a Pass,
    segment: &'a Segment,
    runner: Runner,
    rewinder: Rewinder<'a>,
}

impl<'a> OpenBlock<'a> {
    /// The block must read nothing of earlier segments but the residual stream.
    pub fn new(
        original: &'a Original,
        pass: &'a Pass,
        segment: &'a Segment,
        workers: &'a Workers,
    ) -> Result<Self> {
        let mut rewinder = Rewinder::new(original, workers);
        let matrices = pass.weights(segment).filter(|&id| pass.plan.weights[id].is_matrix);
        rewinder.trained = matrices.map(|id| (id, original.matrix(id))).collect();
        let runner =
            Runner::new(&pass.plan, segment.ops.clone(), workers, |id| match rewinder.trained.get(&id) {
                Some(matrix) => Stored { kind: TensorType::F32, bytes: matrix.bytes().into() },
                None => original.stored(id),
            })?;
        Ok(Self { pass, segment, runner, rewinder })
    }

    pub fn matrices(&self) -> &BTreeMap<WeightId, Matrix> {
        &self.rewinder.trained
    }

    pub fn change(&mut self, id: WeightId, change: impl FnOnce(&mut Matrix)) -> Result<()> {
        let Some(matrix) = self.rewinder.trained.get_mut(&id) else { return Ok(()) };
        change(matrix);
        self.runner.load(id, matrix.bytes())
    }

    /// What each matrix multiplies.
    pub fn inputs(&mut self, batch: &Batch, residual: &Matrix) -> Result<BTreeMap<WeightId, Rc<Matrix>>> {
        let steps = self.record(batch, residual)?.0.into_iter();
        let inputs = steps.filter_map(|(op, mut values)| match op {
            Op::MatMul { weight, .. } => Some((weight, values.pop()?)),
            _ => None,
        });
        Ok(inputs.collect())
    }

    /// The gradient at each matrix. `loss` replaces the residual stream after the block with the gradient at it.
    pub fn backward(
        &mut self,
        batch: &Batch,
        residual: &Matrix,
        loss: impl FnOnce(&mut Matrix),
    ) -> Result<BTreeMap<WeightId, Matrix>> {
        let mut tape = self.record(batch, residual)?;
        // Nothing learns before the first product.
        tape.0.drain(..tape.0.iter().take_while(|(op, _)| !matches!(op, Op::MatMul { .. })).count());
        let (mut output, mut gradients) = (self.runner.read(RESIDUAL), Gradients::default());
        loss(&mut output);
        gradients.add(RESIDUAL, output);
        let mut slopes = BTreeMap::new();
        self.rewinder.rewind(&self.pass.plan, tape, batch, &mut gradients, &mut |id, slope| {
            slopes.insert(id, slope.clone());
        })?;
        Ok(slopes)
    }

    fn record(&mut self, batch: &Batch, residual: &Matrix) -> Result<Tape> {
        self.runner.start(batch, &[RESIDUAL], std::slice::from_ref(residual))?;
        Tape::record(self.pass, self.segment, &mut self.runner, true)
    }
}
