//! Applies a LoRA adapter (Hu et al., 2021) without merging it: `sum += scale × B·(A·input)`, for the rows of
//! the batch that use that adapter.
//!
//! A: `[rank, in]`; B: `[out, rank]`; input: `[rows, in]`; sum: `[rows, out]`.

use minnow_engine::{Result, batch::Batch, lora::LoraDelta};

use crate::{
    Isa, Pool, kernels::rowwise::Add, matmul::MatMul, memory::Rows, rows::for_rows, weights::Weights,
};

pub struct Lora {
    isa: Isa,
    /// The outputs of A, and of B: a buffer for each width seen so far.
    scratch: [Vec<Rows>; 2],
}

fn buffer_of_width(buffers: &mut Vec<Rows>, width: usize, rows: usize) -> Result<&Rows> {
    if buffers.iter().all(|buffer| buffer.width != width) {
        buffers.push(Rows::new(width)?);
    }
    let index = buffers.iter().position(|buffer| buffer.width == width).unwrap_or(0);
    buffers[index].reserve(rows)?;
    Ok(&buffers[index])
}

impl Lora {
    pub fn new(isa: Isa) -> Self {
        Self { isa, scratch: Default::default() }
    }

    /// Returns how many multiplications it took: none, unless a row uses the adapter.
    pub fn run(
        &mut self,
        pool: &mut Pool,
        matmul: &mut MatMul,
        weights: &Weights,
        batch: &Batch,
        LoraDelta { adapter, lora_a, lora_b, scale, .. }: LoraDelta,
        [mut input, sum]: [&Rows; 2],
    ) -> Result<u64> {
        if batch.rows.iter().all(|row| batch.adapter(row) != adapter) {
            return Ok(0);
        }
        let isa = self.isa;
        let rows = batch.rows.len();
        let mut work = 0;
        for (matrix, scratch) in
            [lora_a, lora_b].map(|id| weights.matrix(id)).into_iter().zip(&mut self.scratch)
        {
            let out = buffer_of_width(scratch, matrix.weight.rows, rows)?;
            // SAFETY: the output is this matrix's own scratch buffer, and no other work is under way.
            unsafe { matmul.run(pool, input, rows, &[(matrix, out)])? };
            input = out;
            work += rows as u64 * matrix.weight.rows as u64 * matrix.weight.columns as u64;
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
