//! An adapter's change to a product. A batch in which no row has the adapter skips it.

use minnow_engine::{
    Result,
    adapter::{Adaptation, NO_ADAPTER},
    plan::BufferId,
    weights::WeightId,
};
use minnow_shaders::ADAPT;

use super::{
    Builder, Rows,
    products::{Ends, Method, Operand},
    rows::THREADS,
};
use crate::{fuse::Finish, memory::stride};

impl Builder<'_> {
    /// Multiplies by one of an adaptation's two halves, into a buffer that others of that shape share.
    fn half(&mut self, input: Rows, weight: WeightId, is_second: bool) -> Result<Rows> {
        let rows = if self.program.drops_rows { self.capacity.outputs } else { self.capacity.rows };
        let key @ (width, ..) = (self.plan.weights[weight].rows, rows, is_second);
        if !self.halves.contains_key(&key) {
            self.halves
                .insert(key, self.allocator.storage("an adapter's activations", rows, 4 * stride(width))?);
        }
        let out = Rows { buffer: self.halves[&key].clone(), width };
        let ends = Ends { input, norm: None, finish: Finish::Store };
        for slice in &self.memory.weights[weight] {
            let operands = [Operand { weight, slice, bias: None, out: out.clone() }];
            self.product(&ends, &operands, Method::MatVec)?;
            self.product(&ends, &operands, Method::MatMul)?;
        }
        Ok(out)
    }

    pub(super) fn adapt(&mut self, input: BufferId, adaptation: Adaptation, sum: BufferId) -> Result<()> {
        self.adapter = adaptation.adapter;
        let narrow = self.half(self.rows(input), adaptation.down, false)?;
        let change = self.half(narrow, adaptation.up, true)?;
        let (mut kernel, quads) = (self.kernel("adapt", false, false), change.quads());
        kernel
            .bind("adapters", &self.tables.adapters)
            .bind("input", &change.buffer)
            .bind("output", &self.memory.buffers[sum])
            .shader
            .size("quads", quads)
            .size("adapter", adaptation.adapter as usize)
            .float("factor", adaptation.scale)
            .include(ADAPT);
        self.add(kernel, move |extent| [quads.div_ceil(THREADS), extent.rows, 1])?;
        self.adapter = NO_ADAPTER;
        Ok(())
    }
}
