//! An adapter's change to a product.

use minnow_engine::{Result, adapter::Adaptation, backend::Batch};

use crate::{
    Isa, Pool, kernels::rowwise::Add, matmul::MatMul, memory::Rows, rows::for_rows, weights::Weights,
};

pub struct Adapter {
    isa: Isa,
    matmul: MatMul,
    /// Results of the first half, and of the second, for each width that has come up.
    scratch: [Vec<Rows>; 2],
}

fn of_width(known: &mut Vec<Rows>, width: usize, rows: usize) -> Result<&Rows> {
    if known.iter().all(|buffer| buffer.width != width) {
        known.push(Rows::new(width)?);
    }
    let index = known.iter().position(|buffer| buffer.width == width).unwrap_or(0);
    known[index].reserve(rows)?;
    Ok(&known[index])
}

impl Adapter {
    pub fn new(isa: Isa) -> Result<Self> {
        Ok(Self { isa, matmul: MatMul::new(isa)?, scratch: Default::default() })
    }

    /// Returns how many multiplications it took: none, unless a row has the adapter.
    pub fn run(
        &mut self,
        pool: &mut Pool,
        weights: &Weights,
        batch: &Batch,
        Adaptation { adapter, down, up, scale, .. }: Adaptation,
        [mut input, sum]: [&Rows; 2],
    ) -> Result<u64> {
        if batch.rows.iter().all(|row| batch.adapter(row) != adapter) {
            return Ok(0);
        }
        let (isa, rows, mut work) = (self.isa, batch.rows.len(), 0);
        for (matrix, scratch) in [down, up].map(|id| weights.matrix(id)).into_iter().zip(&mut self.scratch) {
            let out = of_width(scratch, matrix.weight.rows, rows)?;
            // SAFETY: the output is this half's own, and no other work is under way.
            unsafe { self.matmul.run(pool, input, rows, &[(matrix, out)])? };
            (input, work) =
                (out, work + rows as u64 * matrix.weight.rows as u64 * matrix.weight.columns as u64);
        }
        for_rows(pool, rows, sum, &|row, sum| {
            if batch.adapter(&batch.rows[row]) == adapter {
                // SAFETY: nothing writes the scratch meanwhile, and this kernel works on slices.
                unsafe { isa.run(Add { input: input.row(row), factor: scale, sum }) };
            }
        });
        Ok(work)
    }
}
