//! LoRA (Hu et al., 2021): adds `scale × B(Ax)` to the output of a matmul, in the rows that use the adapter.
//! A batch in which no row uses it skips these dispatches.

use minnow_engine::{
    Result,
    lora::{LoraDelta, NO_ADAPTER},
    plan::BufferId,
    weights::WeightId,
};
use minnow_shaders::LORA_ADD;

use super::{
    Activations, Builder,
    matmul::{Operand, Product},
    rowwise::THREADS,
};
use crate::memory::stride;

impl Builder<'_> {
    /// Multiplies by the A or the B matrix, into a scratch buffer that all results of that shape share.
    fn lora_matmul(&mut self, input: Activations, weight: WeightId, is_lora_b: bool) -> Result<Activations> {
        let rows = self.max_rows();
        let key @ (width, ..) = (self.plan.weights[weight].rows, rows, is_lora_b);
        if !self.lora_scratch.contains_key(&key) {
            self.lora_scratch
                .insert(key, self.allocator.storage("an adapter's activations", rows, 4 * stride(width))?);
        }
        let out = Activations { buffer: self.lora_scratch[&key], width };
        self.add_product(&Product::plain(input, Operand { weight, bias: None, out }))?;
        Ok(out)
    }

    pub(super) fn lora(&mut self, input: BufferId, delta: LoraDelta, sum: BufferId) -> Result<()> {
        self.adapter = delta.adapter;
        let low_rank = self.lora_matmul(self.activations(input), delta.lora_a, false)?;
        let update = self.lora_matmul(low_rank, delta.lora_b, true)?;
        let mut kernel = self.with_rows(self.kernel("lora add"));
        let row_vec4s = update.row_vec4s();
        kernel
            .bind("adapter_ids", self.inputs.adapters)
            .bind("input", update.buffer)
            .bind("output", self.memory.buffers[sum])
            .shader
            .param_u32("row_vec4s", row_vec4s)
            .param_u32("adapter", delta.adapter as usize)
            .param_f32("factor", delta.scale)
            .include(LORA_ADD);
        self.add(kernel, move |batch_size| [row_vec4s.div_ceil(THREADS), batch_size.rows, 1]);
        self.adapter = NO_ADAPTER;
        Ok(())
    }
}
