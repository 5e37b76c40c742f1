//! Kernels with a recurrent state: the causal 1D convolution and Gated DeltaNet. Each goes through a
//! sequence's rows in order.

use minnow_engine::{plan::BufferId, spec::DeltaRule, weights::WeightId};
use minnow_shaders::{CAUSAL_CONV1D, GATED_DELTA_NET, SEQUENCES, VECTORS};

use super::{Builder, Kernel, rowwise::THREADS};

/// The value dimensions of a head that one workgroup of Gated DeltaNet computes.
const VALUE_DIMS_PER_WORKGROUP: usize = 32;

impl Builder<'_> {
    fn with_state(&self, name: &str, reduces: bool, state: usize) -> Kernel {
        let mut kernel = if reduces { self.reducing_kernel(name) } else { self.kernel(name) };
        kernel.bind("sequences", self.inputs.sequences).bind("states", self.memory.states[state]);
        kernel.shader.include(SEQUENCES).include(VECTORS);
        kernel
    }

    pub(super) fn causal_conv(&mut self, state: usize, buffer: BufferId, conv_weight: WeightId) {
        let mut kernel = self.with_state("causal conv", false, state);
        let columns = self.plan.buffers[buffer];
        kernel
            .bind("rows", self.memory.buffers[buffer])
            .shader
            .param_u32("columns", columns)
            .param_u32("stride", self.stride(buffer))
            .param_u32("conv_weight", self.memory.vector_offset(conv_weight))
            .param_u32("kernel_size", self.plan.weights[conv_weight].columns / columns)
            .include(CAUSAL_CONV1D);
        self.add(kernel, move |batch_size| [columns.div_ceil(THREADS), batch_size.sequences, 1]);
    }

    /// `inputs` are qkv, decay and beta.
    pub(super) fn gated_delta_net(
        &mut self,
        state: usize,
        inputs: [BufferId; 3],
        rule: DeltaRule,
        out: BufferId,
    ) {
        let mut kernel = self.with_state("gated delta net", true, state);
        let slices = rule.head_size / DeltaRule::HEAD_SIZE_MULTIPLE;
        for (name, buffer) in ["qkv", "decay", "beta"].into_iter().zip(inputs) {
            kernel.bind(name, self.memory.buffers[buffer]);
        }
        kernel
            .bind("output", self.memory.buffers[out])
            .shader
            .constant("LANES", DeltaRule::HEAD_SIZE_MULTIPLE)
            .constant("SLICES", slices)
            .repeat("slice", slices)
            .param_u32("key_heads", rule.key_heads)
            .param_u32("value_heads", rule.value_heads)
            .param_u32("qkv_stride", self.stride(inputs[0]))
            .param_u32("head_stride", self.stride(inputs[1]))
            .param_u32("output_vec4s", self.stride(out) / 4)
            .param_u32("decay_rates", self.memory.vector_offset(rule.decay_rates))
            .param_f32("epsilon", DeltaRule::EPSILON)
            .include(GATED_DELTA_NET);
        self.add(kernel, move |batch_size| {
            [rule.head_size.div_ceil(VALUE_DIMS_PER_WORKGROUP), rule.value_heads, batch_size.sequences]
        });
    }
}
