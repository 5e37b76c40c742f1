use std::ops::Range;

use minnow_cpu::{Cpu, Isa};
use minnow_engine::{
    Result,
    backend::{Backend, Batch},
    plan::{BufferId, Plan},
    weights::WeightId,
};

use super::Segment;
use crate::{
    math::{Matrix, Workers},
    original::Stored,
};

/// Some operations of a plan on the CPU back end, with only their weights loaded.
pub struct Runner {
    cpu: Cpu,
    first_op: usize,
    widths: Vec<usize>,
}

impl Runner {
    /// Loads nothing. The plan's weights have the types that they will come in.
    pub fn empty(plan: Plan, workers: &Workers) -> Result<Self> {
        let widths = plan.buffers.clone();
        Ok(Self { cpu: Cpu::new(plan, Isa::best(), workers.0.clone())?, first_op: 0, widths })
    }

    /// `weights` may give each in any type.
    pub fn new<'a>(
        plan: &Plan,
        ops: Range<usize>,
        workers: &Workers,
        weights: impl Fn(WeightId) -> Stored<'a>,
    ) -> Result<Self> {
        let mut plan = Plan { ops: plan.ops[ops.clone()].to_vec(), ..plan.clone() }.without_unused_weights();
        let used = (0..plan.weights.len()).filter(|&id| plan.weights[id].rows > 0);
        let stored: Vec<_> = used.map(|id| (id, weights(id))).collect();
        stored.iter().for_each(|(id, stored)| plan.weights[*id].kind = stored.kind);
        let mut runner = Self { first_op: ops.start, ..Self::empty(plan, workers)? };
        stored.iter().try_for_each(|(id, stored)| runner.load(*id, &stored.bytes))?;
        Ok(runner)
    }

    pub fn load(&mut self, id: WeightId, bytes: &[u8]) -> Result<()> {
        self.cpu.load(id, 0, bytes)
    }

    /// Takes a batch, and what some buffers hold for it.
    pub fn start(&mut self, batch: &Batch, buffers: &[BufferId], values: &[Matrix]) -> Result<()> {
        self.cpu.submit(batch.clone())?;
        buffers.iter().zip(values).try_for_each(|(&buffer, values)| self.cpu.write(buffer, &values.values))
    }

    /// For operations that work row by row, and so need no sequence.
    pub fn start_rows(&mut self, buffer: BufferId, values: &Matrix) -> Result<()> {
        let mut batch = super::batch_of([&vec![0; values.height()][..]]);
        batch.sequences[0] = Default::default();
        self.start(&batch, &[buffer], std::slice::from_ref(values))
    }

    pub fn run(&mut self, ops: Range<usize>) -> Result<()> {
        self.cpu.run_ops(ops.start - self.first_op..ops.end - self.first_op)
    }

    /// Replaces each batch's inputs to a segment with its outputs.
    pub fn advance(
        &mut self,
        segment: &Segment,
        batches: &[Batch],
        stream: &mut [Vec<Matrix>],
    ) -> Result<()> {
        for (batch, values) in batches.iter().zip(stream) {
            self.start(batch, &segment.inputs, values)?;
            self.run(segment.ops.clone())?;
            *values = self.read_all(&segment.outputs);
        }
        Ok(())
    }

    pub fn read(&self, buffer: BufferId) -> Matrix {
        Matrix::new(self.widths[buffer], self.cpu.read(buffer))
    }

    pub fn read_all(&self, buffers: &[BufferId]) -> Vec<Matrix> {
        buffers.iter().map(|&buffer| self.read(buffer)).collect()
    }
}
