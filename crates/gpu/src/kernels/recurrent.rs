//! Kernels with a recurrent state: convolutions, Gated DeltaNet, the selective scan and RWKV-7. Each goes
//! through a sequence's rows in order.

use minnow_engine::{
    plan::BufferId,
    spec::{Conv1d, ConvKind, DeltaRule, SelectiveScan, Wkv7},
};
use minnow_shaders::{CONV1D, GATED_DELTA_NET, SELECTIVE_SCAN, SEQUENCES, VECTORS, WKV7};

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

    pub(super) fn conv1d(&mut self, state: usize, input: BufferId, conv: Conv1d, out: BufferId) {
        let mut kernel = self.with_state("convolution", false, state);
        let columns = self.plan.buffers[out];
        kernel
            .bind("input", self.memory.buffers[input])
            .bind("output", self.memory.buffers[out])
            .shader
            .enable_if("has_input", input != out)
            .param_u32("columns", columns)
            .param_u32("stride", self.stride(out))
            .param_u32("conv_weight", self.memory.vector_offset(conv.weight))
            .param_u32("bias", self.memory.vector_offset(conv.bias))
            .param_u32("kernel_size", conv.kernel_size)
            .param_u32("is_token_shift", (conv.kind == ConvKind::TokenShift).into())
            .param_u32("delay", (conv.kind == ConvKind::Centred).into())
            .include(CONV1D);
        self.add(kernel, move |batch_size| [columns.div_ceil(THREADS), batch_size.sequences, 1]);
    }

    pub(super) fn selective_scan(
        &mut self,
        state: usize,
        [x, dt]: [BufferId; 2],
        b_and_c: [(BufferId, usize); 2],
        scan: SelectiveScan,
        out: BufferId,
    ) {
        let mut kernel = self.with_state("selective scan", true, state);
        let slices = scan.state_size / SelectiveScan::SIZE_MULTIPLE;
        for (name, (buffer, first)) in ["b", "c"].into_iter().zip(b_and_c) {
            kernel
                .bind(name, self.memory.buffers[buffer])
                .shader
                .param_u32(format_args!("{name}_stride"), self.stride(buffer))
                .param_u32(format_args!("{name}_first"), first);
        }
        kernel
            .bind("x", self.memory.buffers[x])
            .bind("dt", self.memory.buffers[dt])
            .bind("output", self.memory.buffers[out])
            .shader
            .constant("LANES", SelectiveScan::SIZE_MULTIPLE)
            .constant("SLICES", slices)
            .repeat("slice", slices)
            .enable_if("has_rate_per_state", scan.has_rate_per_state())
            .param_u32("channels", scan.channels())
            .param_u32("head_size", scan.head_size)
            .param_u32("group_channels", scan.channels() / scan.groups)
            .param_u32("x_vec4s", self.stride(x) / 4)
            .param_u32("dt_stride", self.stride(dt))
            .param_u32("output_vec4s", self.stride(out) / 4)
            .param_u32("a", self.memory.vector_offset(scan.a))
            .param_u32("d", self.memory.vector_offset(scan.d))
            .include(SELECTIVE_SCAN);
        self.add(kernel, move |batch_size| {
            [scan.channels() / SelectiveScan::SIZE_MULTIPLE, batch_size.sequences, 1]
        });
    }

    pub(super) fn wkv7(&mut self, state: usize, receptance: BufferId, inputs: [BufferId; 4], wkv: Wkv7) {
        let mut kernel = self.with_state("wkv7", true, state);
        let heads = self.plan.buffers[receptance] / Wkv7::HEAD_SIZE;
        for (name, buffer) in ["key", "value", "decay", "learning_rate"].into_iter().zip(inputs) {
            kernel.bind(name, self.memory.buffers[buffer]);
        }
        let names = ["removal_key", "replacement_key", "bonus", "norm_weight", "norm_bias"];
        for (name, weight) in names.into_iter().zip(wkv.weights()) {
            kernel.shader.param_u32(name, self.memory.vector_offset(weight));
        }
        kernel
            .bind("receptance", self.memory.buffers[receptance])
            .shader
            .constant("HEAD_SIZE", Wkv7::HEAD_SIZE)
            .repeat("quad", Wkv7::HEAD_SIZE / 4)
            .param_u32("stride", self.stride(receptance))
            .param_f32("decay_scale", Wkv7::DECAY_SCALE)
            .param_f32("min_squared_length", Wkv7::MIN_SQUARED_LENGTH)
            .param_f32("epsilon", Wkv7::NORM_EPSILON)
            .include(WKV7);
        self.add(kernel, move |batch_size| [heads, batch_size.sequences, 1]);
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
