//! The convolution and the recurrence, which walk down each sequence's rows.

use minnow_engine::{Result, plan::BufferId, spec::DeltaRule, weights::WeightId};
use minnow_shaders::{CONVOLVE, RECUR, RUNS, VECTORS};

use super::{Builder, Kernel, rows::THREADS};

/// The values of a head that one workgroup of the recurrence has.
const VALUES_AT_ONCE: usize = 32;

impl Builder<'_> {
    fn with_state(&self, name: &str, reduces: bool, state: usize) -> Kernel {
        let mut kernel = self.kernel(name, reduces, false);
        kernel.bind("runs", &self.tables.runs).bind("states", &self.memory.states[state]);
        kernel.shader.include(RUNS).include(VECTORS);
        kernel
    }

    pub(super) fn convolve(&mut self, state: usize, buffer: BufferId, taps: WeightId) -> Result<()> {
        let (mut kernel, columns) = (self.with_state("convolution", false, state), self.plan.buffers[buffer]);
        kernel
            .bind("rows", &self.memory.buffers[buffer])
            .shader
            .size("columns", columns)
            .size("stride", self.stride(buffer))
            .size("taps", self.memory.vector_start(taps))
            .size("tap_count", self.plan.weights[taps].columns / columns)
            .include(CONVOLVE);
        self.add(kernel, move |extent| [columns.div_ceil(THREADS), extent.sequences, 1])
    }

    pub(super) fn recur(
        &mut self,
        state: usize,
        inputs: [BufferId; 3],
        rule: DeltaRule,
        out: BufferId,
    ) -> Result<()> {
        let (mut kernel, slices) = (self.with_state("recurrence", true, state), rule.size / DeltaRule::GRAIN);
        for (name, buffer) in ["mixed", "decay", "strength"].into_iter().zip(inputs) {
            kernel.bind(name, &self.memory.buffers[buffer]);
        }
        kernel
            .bind("output", &self.memory.buffers[out])
            .shader
            .constant("LANES", DeltaRule::GRAIN)
            .constant("SLICES", slices)
            .repeat("slice", slices)
            .size("key_heads", rule.key_heads)
            .size("value_heads", rule.value_heads)
            .size("mixed_stride", self.stride(inputs[0]))
            .size("head_stride", self.stride(inputs[1]))
            .size("output_quads", self.stride(out) / 4)
            .size("rates", self.memory.vector_start(rule.rates))
            .float("epsilon", DeltaRule::EPSILON)
            .include(RECUR);
        self.add(kernel, move |extent| {
            [rule.size.div_ceil(VALUES_AT_ONCE), rule.value_heads, extent.sequences]
        })
    }
}
