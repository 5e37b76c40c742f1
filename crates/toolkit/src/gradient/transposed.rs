//! Takes a gradient back through a frozen matrix, by the engine's own kernels and the matrix's transpose.

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    format::{PART, TensorType},
    plan::{BufferId, Op, Plan},
    weights::{Weight, WeightId},
};

use crate::{
    math::{Matrix, Workers},
    original::{Original, Stored, slabs},
    pass::Runner,
};

pub struct Transposed {
    runner: Runner,
    /// For each matrix: its operation, and that operation's two buffers.
    products: BTreeMap<WeightId, (usize, BufferId, BufferId)>,
}

/// A block's scale does not survive transposing, so a quantised matrix takes a type with room to spare.
fn kind_for(weight: Weight) -> TensorType {
    match weight.kind.format() {
        None => weight.kind,
        Some(_) if weight.rows.is_multiple_of(PART) => TensorType::Q8_0,
        Some(_) => TensorType::F16,
    }
}

impl Transposed {
    /// Of every matrix that `forward` multiplies by, in the types that it has them in.
    pub fn new(forward: &Plan, original: &Original, workers: &Workers) -> Result<Self> {
        let (mut plan, mut products, mut buffers) = (Plan::default(), BTreeMap::new(), BTreeMap::new());
        for op in &forward.ops {
            let Op::MatMul { weight: id, .. } = *op else { continue };
            let (weight, at) = (forward.weights[id], plan.ops.len());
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
            // A slab of rows becomes a strip of columns.
            for slab in slabs(weight.columns) {
                let strip =
                    Stored::encode_rows(weight.kind, &original.rows(id, slab.clone()).transposed(), workers)?;
                let pieces = strip.bytes.chunks(weight.kind.bytes(slab.len()));
                for (row, piece) in bytes.chunks_mut(weight.row_bytes()).zip(pieces) {
                    row[weight.kind.bytes(slab.start)..][..piece.len()].copy_from_slice(piece);
                }
            }
            runner.load(at, &bytes)?;
            original.release();
        }
        Ok(Self { runner, products })
    }

    pub fn multiply(&mut self, id: WeightId, gradient: &Matrix) -> Result<Matrix> {
        let (at, input, out) = self.products[&id];
        self.runner.start_rows(input, gradient)?;
        self.runner.run(at..at + 1)?;
        Ok(self.runner.read(out))
    }
}
