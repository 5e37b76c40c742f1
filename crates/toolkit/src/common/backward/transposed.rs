//! The backward pass of a frozen matrix, `input_grad = output_grad · W`. It runs the engine's own quantized matmul
//! kernels on a transposed copy of `W`.

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    format::{SUB_BLOCK, TensorType},
    plan::{BufferId, Op, Plan},
    weights::{Weight, WeightId},
};

use crate::common::{
    linalg::{Matrix, Workers},
    model_file::{EncodedWeight, SourceModel, row_chunks},
    segments::Runner,
};

pub struct Transposed {
    runner: Runner,
    /// For each matrix: its operation, and that operation's two buffers.
    products: BTreeMap<WeightId, (usize, BufferId, BufferId)>,
}

/// Blocks run along rows, so a transposed matrix must be quantized again. A wide type keeps that second error
/// small.
fn kind_for(weight: Weight) -> TensorType {
    match weight.kind.format() {
        None => weight.kind,
        Some(_) if weight.rows.is_multiple_of(SUB_BLOCK) => TensorType::Q8_0,
        Some(_) => TensorType::F16,
    }
}

impl Transposed {
    /// Transposes every matrix that `forward` multiplies by.
    pub fn new(forward: &Plan, original: &SourceModel, workers: &Workers) -> Result<Self> {
        let mut plan = Plan::default();
        let mut products = BTreeMap::new();
        let mut buffers = BTreeMap::new();
        for op in &forward.ops {
            let Op::MatMul { weight: id, .. } = *op else { continue };
            let weight = forward.weights[id];
            let at = plan.ops.len();
            let [input, out] = [(weight.rows, true), (weight.columns, false)].map(|key| {
                *buffers.entry(key).or_insert_with(|| {
                    plan.buffers.push(key.0);
                    plan.buffers.len() - 1
                })
            });
            plan.weights.push(Weight {
                kind: kind_for(weight),
                columns: weight.rows,
                rows: weight.columns,
                ..weight
            });
            plan.ops.push(Op::MatMul { input, weight: at, bias: None, out });
            products.insert(id, (at, input, out));
        }
        let mut runner = Runner::empty(plan.clone(), workers)?;
        for (&id, &(at, ..)) in &products {
            let weight = plan.weights[at];
            let mut bytes = vec![0; weight.bytes() as usize];
            // A chunk of rows becomes a strip of columns.
            for chunk in row_chunks(weight.columns) {
                let strip = EncodedWeight::encode_rows(
                    weight.kind,
                    &original.rows(id, chunk.clone()).transposed(),
                    workers,
                )?;
                let pieces = strip.bytes.chunks(weight.kind.bytes(chunk.len()));
                for (row, piece) in bytes.chunks_mut(weight.row_bytes()).zip(pieces) {
                    row[weight.kind.bytes(chunk.start)..][..piece.len()].copy_from_slice(piece);
                }
            }
            runner.load(at, &bytes)?;
            original.release();
        }
        Ok(Self { runner, products })
    }

    /// `[tokens, outputs]` to `[tokens, inputs]`.
    pub fn multiply(&mut self, id: WeightId, gradient: &Matrix) -> Result<Matrix> {
        let (at, input, out) = self.products[&id];
        self.runner.start_rows(input, gradient)?;
        self.runner.run(at..at + 1)?;
        Ok(self.runner.read(out))
    }
}
