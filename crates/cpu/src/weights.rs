//! A plan's weights, in the forms that the kernels read.

use minnow_engine::{
    Result,
    plan::{Op, Plan},
    try_filled,
    weights::WeightId,
};

use crate::{Pool, kernels::PANEL, matrix::Matrix, simd::MAX_LANES};

enum Stored {
    Matrix(Matrix),
    /// Padded with zeros to whole SIMD vectors, like a row of activations.
    Vector(Vec<f32>),
}

pub struct Weights(Vec<Stored>);

impl Weights {
    pub fn new(plan: &Plan) -> Result<Self> {
        let shapes: Vec<_> = plan.weights.iter().copied().filter(|weight| weight.is_matrix).collect();
        let mut matrices = Matrix::allocate_all(&shapes)?.into_iter();
        let mut weights = Vec::new();
        for weight in &plan.weights {
            weights.push(match weight.is_matrix.then(|| matrices.next()).flatten() {
                Some(matrix) => Stored::Matrix(matrix),
                None => Stored::Vector(try_filled(0.0, weight.columns.next_multiple_of(MAX_LANES))?),
            });
        }
        Ok(Self(weights))
    }

    pub fn load(
        &mut self,
        plan: &Plan,
        pool: &mut Pool,
        id: WeightId,
        first_row: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let values = match &mut self.0[id] {
            Stored::Matrix(matrix) => return matrix.load(pool, first_row, bytes),
            Stored::Vector(values) => values,
        };
        plan.weights[id].decode_vector(bytes, values)?;
        let length = plan.weights[id].columns;
        // These are transposed, so that adjacent channels load as a vector.
        for op in &plan.ops {
            *values = match *op {
                // To `[kernel_size, width]`.
                Op::Conv1d { input, conv, .. } if conv.weight == id => {
                    let width = plan.buffers[input];
                    (0..conv.kernel_size * width).map(|at| conv.tap(values, at % width, at / width)).collect()
                }
                // To `[channels / PANEL, state_size, PANEL]`.
                Op::SelectiveScan { scan, .. } if scan.a == id && scan.has_rate_per_state() => {
                    let size = scan.state_size;
                    let channel = |at: usize| at / (PANEL * size) * PANEL + at % PANEL;
                    (0..length).map(|at| values[channel(at) * size + at / PANEL % size].abs()).collect()
                }
                _ => continue,
            };
        }
        Ok(())
    }

    pub fn matrix(&self, id: WeightId) -> &Matrix {
        match &self.0[id] {
            Stored::Matrix(matrix) => matrix,
            Stored::Vector(_) => unreachable!("the plan multiplies only by matrices"),
        }
    }

    pub fn vector(&self, id: WeightId) -> &[f32] {
        match &self.0[id] {
            Stored::Vector(values) => values,
            Stored::Matrix(_) => unreachable!("the plan scales only by vectors"),
        }
    }
}
