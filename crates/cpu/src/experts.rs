//! Runs a mixture of experts. Each expert takes all of its rows at once, so its weights are read once.

use minnow_engine::{Result, spec::Experts};

use crate::{
    Isa, Pool,
    kernels::rowwise::Add,
    matmul::MatMul,
    matrix::Matrix,
    memory::Rows,
    rows::{activate, for_rows},
};

pub struct Consultation {
    isa: Isa,
    matmul: MatMul,
    /// An expert's rows of the input, and then its outputs for them.
    gathered: Rows,
    gate: Rows,
    up: Rows,
}

impl Consultation {
    pub fn new(isa: Isa, width: usize, hidden: usize) -> Result<Self> {
        Ok(Self {
            isa,
            matmul: MatMul::new(isa)?,
            gathered: Rows::new(width)?,
            gate: Rows::new(hidden)?,
            up: Rows::new(hidden)?,
        })
    }

    /// `matrices` are the gates, the ups and the downs. Returns how many multiplications it took.
    pub fn run(
        &mut self,
        pool: &mut Pool,
        experts: Experts,
        matrices: [&Matrix; 3],
        rows: usize,
        buffers: [&Rows; 3],
    ) -> Result<u64> {
        let (Self { isa, matmul, gathered, gate, up }, [input, scores, out]) = (self, buffers);
        assert!(!std::ptr::eq(input, out) && !std::ptr::eq(scores, out), "the buffers must differ");
        let mut clients = vec![Vec::new(); experts.count];
        for row in 0..rows {
            // SAFETY: no other work is under way.
            let scores = unsafe { scores.row(row) };
            experts.route(scores).into_iter().for_each(|(expert, share)| clients[expert].push((row, share)));
        }
        for_rows(pool, rows, out, &|_, out| out.fill(0.0));
        // In order of number, so that a row's sum does not depend on the other rows.
        for (expert, clients) in clients.iter().enumerate().filter(|(_, clients)| !clients.is_empty()) {
            let [gates, ups, downs] = matrices.map(|matrix| {
                let each = matrix.weight.rows / experts.count;
                matrix.slice(expert * each..(expert + 1) * each)
            });
            let count = clients.len();
            [&mut *gathered, gate, up].into_iter().try_for_each(|buffer| buffer.reserve(count))?;
            // SAFETY: the buffers all differ, and each step ends before the next starts.
            unsafe {
                for_rows(pool, count, gathered, &|index, values| {
                    values.copy_from_slice(input.row(clients[index].0))
                });
                matmul.run(pool, gathered, count, &[(&gates, gate), (&ups, up)])?;
                activate(*isa, pool, count, gate, experts.activation, Some((up, 0)));
                matmul.run(pool, gate, count, &[(&downs, gathered)])?;
                for (index, &(row, factor)) in clients.iter().enumerate() {
                    isa.run(Add { input: gathered.row(index), factor, sum: out.row_mut(row) });
                }
            }
        }
        Ok(3 * (rows * experts.used) as u64 * gathered.width as u64 * gate.width as u64)
    }
}
