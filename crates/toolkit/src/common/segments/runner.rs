//! Runs a range of a plan's operations on the CPU back end, and reads and writes its buffers as matrices.

use std::ops::Range;

use minnow_cpu::{Cpu, Isa};
use minnow_engine::{
    Result,
    backend::Backend,
    batch::Batch,
    plan::{BufferId, Plan},
    weights::WeightId,
};

use super::Segment;
use crate::common::{
    linalg::{Matrix, Workers},
    model_file::EncodedWeight,
};

/// Some operations of a plan on the CPU back end, with only their weights loaded.
pub struct Runner {
    cpu: Cpu,
    first_op: usize,
    widths: Vec<usize>,
}

impl Runner {
    /// Loads no weights. They must later come in the types that the plan states.
    pub fn empty(plan: Plan, workers: &Workers) -> Result<Self> {
        let widths = plan.buffers.clone();
        Ok(Self { cpu: Cpu::new(plan, Isa::best(), workers.0.clone())?, first_op: 0, widths })
    }

    /// Loads the weights that `ops` use. `weights` may return each in any type.
    pub fn new<'a>(
        plan: &Plan,
        ops: Range<usize>,
        workers: &Workers,
        weights: impl Fn(WeightId) -> EncodedWeight<'a>,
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

    /// Submits a batch, and fills `buffers` with `values`, each `[rows, buffer width]`.
    pub fn start(&mut self, batch: &Batch, buffers: &[BufferId], values: &[Matrix]) -> Result<()> {
        self.cpu.submit(batch.clone())?;
        buffers.iter().zip(values).try_for_each(|(&buffer, values)| self.cpu.write(buffer, &values.values))
    }

    /// For operations that work row by row, and so need no sequence.
    pub fn start_rows(&mut self, buffer: BufferId, values: &Matrix) -> Result<()> {
        let mut batch = super::batches::batch_of([&vec![0; values.row_count()][..]]);
        batch.sequences[0] = Default::default();
        self.start(&batch, &[buffer], std::slice::from_ref(values))
    }

    pub fn run(&mut self, ops: Range<usize>) -> Result<()> {
        self.cpu.run_ops(ops.start - self.first_op..ops.end - self.first_op)
    }

    /// Runs a segment on every batch. `activations[batch]` holds the segment's inputs, and is replaced with its
    /// outputs.
    pub fn advance(
        &mut self,
        segment: &Segment,
        batches: &[Batch],
        activations: &mut [Vec<Matrix>],
    ) -> Result<()> {
        for (batch, values) in batches.iter().zip(activations) {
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
