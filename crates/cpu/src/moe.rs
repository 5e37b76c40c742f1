//! MoE dispatch and combine. Each row is routed to its top-k experts. Each expert then gathers its rows, runs
//! its gated FFN on them all at once, so that its weights are read once, and adds the weighted results to the
//! output.
//!
//! input, out: `[rows, width]`; router_logits: `[rows, experts]`; gate, up: `[experts × hidden, width]`;
//! down: `[experts × width, hidden]`.

use minnow_engine::{Result, spec::Moe};

use crate::{
    Isa, Pool,
    kernels::rowwise::Add,
    matmul::MatMul,
    memory::Rows,
    rows::{activate, for_rows},
    weights::Weights,
};

pub struct MoeDispatch {
    isa: Isa,
    /// The rows routed to one expert: first its inputs, and then its outputs.
    gathered: Rows,
    gate: Rows,
    up: Rows,
}

impl MoeDispatch {
    pub fn new(isa: Isa, width: usize, hidden: usize) -> Result<Self> {
        Ok(Self { isa, gathered: Rows::new(width)?, gate: Rows::new(hidden)?, up: Rows::new(hidden)? })
    }

    /// `buffers` are the input, the router logits and the output. Returns how many multiplications it took.
    pub fn run(
        &mut self,
        pool: &mut Pool,
        matmul: &mut MatMul,
        experts: Moe,
        weights: &Weights,
        rows: usize,
        buffers: [&Rows; 3],
    ) -> Result<u64> {
        let Self { isa, gathered, gate, up } = self;
        let [input, router_logits, out] = buffers;
        assert!(!std::ptr::eq(input, out) && !std::ptr::eq(router_logits, out), "the buffers must differ");
        let matrices = [experts.gate, experts.up, experts.down].map(|id| weights.matrix(id));
        let selection_bias = experts.selection_bias().map(|id| weights.vector(id));
        let mut routed = vec![Vec::new(); experts.count];
        for row in 0..rows {
            // SAFETY: no other work is under way.
            let router_logits = unsafe { router_logits.row(row) };
            experts
                .route(router_logits, selection_bias)
                .into_iter()
                .for_each(|(expert, weight)| routed[expert].push((row, weight)));
        }
        for_rows(pool, rows, out, &|_, out| out.fill(0.0));
        // In order of expert index, so that a row's sum does not depend on the other rows.
        for (expert, routed) in routed.iter().enumerate().filter(|(_, routed)| !routed.is_empty()) {
            let [gates, ups, downs] = matrices.map(|matrix| {
                let rows_per_expert = matrix.weight.rows / experts.count;
                matrix.slice(expert * rows_per_expert..(expert + 1) * rows_per_expert)
            });
            let count = routed.len();
            [&mut *gathered, gate, up].into_iter().try_for_each(|buffer| buffer.reserve(count))?;
            // SAFETY: the buffers all differ, and each step ends before the next starts.
            unsafe {
                for_rows(pool, count, gathered, &|index, values| {
                    values.copy_from_slice(input.row(routed[index].0))
                });
                matmul.run(pool, gathered, count, &[(&gates, gate), (&ups, up)])?;
                activate(*isa, pool, count, gate, experts.activation, Some((up, 0)));
                matmul.run(pool, gate, count, &[(&downs, gathered)])?;
                for (index, &(row, factor)) in routed.iter().enumerate() {
                    isa.run(Add { input: gathered.row(index), factor, sum: out.row_mut(row) });
                }
            }
        }
        Ok(3 * (rows * experts.top_k) as u64 * gathered.width as u64 * gate.width as u64)
    }
}
