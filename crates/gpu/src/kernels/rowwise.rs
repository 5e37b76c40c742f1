//! Kernels that treat each row on its own: the embedding lookup, RMSNorm and LayerNorm, elementwise
//! operations, and gathering the rows that need logits. Most norms and elementwise operations are fused into
//! a matmul instead.

use minnow_engine::{
    activation::Activation,
    plan::{BufferId, EmbedIndex},
    spec::Norm,
    weights::WeightId,
};
use minnow_shaders::{ELEMENTWISE, EMBED, GATHER_ROWS, MERGE_EMBEDDINGS, NORM, VECTORS};

use super::{Activations, Builder, SKIP};
use crate::{fusion::ElementwiseOp, layout::Layout};

/// The workgroup size of the simple kernels, which their WGSL repeats.
pub(super) const THREADS: usize = 64;

/// In the order of the constants in `elementwise.wgsl`.
pub(super) enum Opcode {
    Activate,
    ActivateMul,
    AddScaled,
    MulScalar,
    Clamp,
    ClampInput,
}

/// The arguments of `elementwise.wgsl`.
pub(super) struct Elementwise {
    pub opcode: Opcode,
    pub input: Activations,
    pub first_column: usize,
    pub activation: Activation,
    pub factor: f32,
    pub bias: Option<WeightId>,
    pub bounds: Option<[WeightId; 2]>,
}

impl Builder<'_> {
    pub(super) fn embed(&mut self, table: WeightId, index: EmbedIndex, out: BufferId) {
        let quads = self.stride(out) / 4;
        let first_position =
            if let EmbedIndex::Position { first } = index { Some(first as usize) } else { None };
        for slice in &self.memory.weights[table] {
            let mut kernel = self.with_rows(self.kernel("embed"));
            Layout::of(&self.plan.weights[table]).include(&mut kernel.shader, false);
            kernel
                .bind("matrix", slice.buffer)
                .bind("sampled_tokens", self.sampled_tokens)
                .bind("output", self.memory.buffers[out]);
            kernel
                .shader
                .param_u32("by_token", (index == EmbedIndex::Token).into())
                .param_u32("by_position", first_position.is_some().into())
                .param_u32("first_position", first_position.unwrap_or(0))
                .param_u32("by_segment", matches!(index, EmbedIndex::Segment { .. }).into())
                .param_u32("first_row", slice.rows.start)
                .param_u32("rows", slice.rows.len())
                .include(EMBED);
            self.add(kernel, move |batch_size| [quads.div_ceil(THREADS), batch_size.rows, 1]);
        }
    }

    pub(super) fn merge_embeddings(&mut self, part: usize, parts: usize, buffer: BufferId) {
        let columns = self.plan.buffers[buffer];
        let mut kernel = self.with_rows(self.kernel("merge embeddings"));
        kernel
            .bind("embeddings", self.inputs.embeddings)
            .bind("output", self.memory.buffers[buffer])
            .shader
            .param_u32("part", part)
            .param_u32("parts", parts)
            .param_u32("columns", columns)
            .param_u32("stride", self.stride(buffer))
            .include(MERGE_EMBEDDINGS);
        self.add(kernel, move |batch_size| {
            if batch_size.has_embeddings { [columns.div_ceil(THREADS), batch_size.rows, 1] } else { SKIP }
        });
    }

    /// With a `residual_scale`, the result is scaled and added to `out` instead of replacing it.
    pub(super) fn norm(&mut self, input: BufferId, norm: Norm, out: BufferId, residual_scale: Option<f32>) {
        let mut kernel = self.reducing_kernel(if residual_scale.is_some() { "norm, add" } else { "norm" });
        let norms_per_row = self.plan.buffers[out] / norm.size;
        let is_grouped = norm.weight.is_some_and(|weight| self.plan.weights[weight].columns > norm.size);
        kernel
            .bind("input", self.memory.buffers[input])
            .bind("output", self.memory.buffers[out])
            .shader
            .enable_if("has_input", input != out)
            .param_u32("norm_size", norm.size)
            .param_u32("stride", self.stride(out))
            .param_u32("is_layer_norm", norm.is_layer_norm.into())
            .param_u32("norm_weight", self.memory.vector_offset(norm.weight))
            .param_u32("weight_stride", if is_grouped { norm.size } else { 0 })
            .param_u32("bias", self.memory.vector_offset(norm.bias))
            .param_u32("adds_residual", residual_scale.is_some().into())
            .param_f32("factor", residual_scale.unwrap_or(0.0))
            .param_f32("epsilon", norm.epsilon)
            .include(VECTORS)
            .include(NORM);
        self.add(kernel, move |batch_size| [norms_per_row, batch_size.rows, 1]);
    }

    pub(super) fn elementwise(&mut self, out: BufferId, op: ElementwiseOp) {
        let input = Activations { buffer: self.memory.vectors, width: 0 };
        let identity = Elementwise {
            opcode: Opcode::Activate,
            input,
            first_column: 0,
            activation: Activation::IDENTITY,
            factor: 0.0,
            bias: None,
            bounds: None,
        };
        let work = match op {
            ElementwiseOp::Activate(activation, None) => Elementwise { activation, ..identity },
            ElementwiseOp::Activate(activation, Some((input, first_column))) => Elementwise {
                opcode: Opcode::ActivateMul,
                input: self.activations(input),
                first_column,
                activation,
                ..identity
            },
            ElementwiseOp::Add(input, factor) => {
                Elementwise { opcode: Opcode::AddScaled, input: self.activations(input), factor, ..identity }
            }
            ElementwiseOp::Clamp(input, bounds) if input == out => {
                Elementwise { opcode: Opcode::Clamp, bounds: Some(bounds), ..identity }
            }
            ElementwiseOp::Clamp(input, bounds) => Elementwise {
                opcode: Opcode::ClampInput,
                input: self.activations(input),
                bounds: Some(bounds),
                ..identity
            },
            ElementwiseOp::Scale(by, bias) => Elementwise {
                bias,
                opcode: Opcode::MulScalar,
                first_column: self.memory.vector_offset(by),
                ..identity
            },
        };
        self.add_elementwise(self.activations(out), work, 1);
    }

    /// `out` has `rows_per_token` rows for each row of the batch: one, or for MoE one per selected expert.
    pub(super) fn add_elementwise(&mut self, out: Activations, work: Elementwise, rows_per_token: usize) {
        let name = if matches!(work.opcode, Opcode::AddScaled) { "add" } else { "activation" };
        let mut kernel = self.kernel(name);
        let row_vec4s = out.row_vec4s();
        kernel
            .bind("input", work.input.buffer)
            .bind("output", out.buffer)
            .activation(work.activation)
            .param_u32("op", work.opcode as usize)
            .param_u32("columns", out.width)
            .param_u32("row_vec4s", row_vec4s)
            .param_u32("input_vec4s", work.input.row_vec4s())
            .param_u32("first_vec4", work.first_column / 4)
            .param_u32("bias", self.memory.vector_offset(work.bias))
            .param_f32("factor", work.factor)
            .param_u32("low", self.memory.vector_offset(work.bounds.map(|[low, _]| low)))
            .param_u32("high", self.memory.vector_offset(work.bounds.map(|[_, high]| high)))
            .include(VECTORS)
            .include(ELEMENTWISE);
        self.add(kernel, move |batch_size| {
            [row_vec4s.div_ceil(THREADS), rows_per_token * batch_size.rows, 1]
        });
    }

    pub(super) fn gather_rows(&mut self) {
        self.drops_rows = true;
        for &buffer in &self.plan.kept_buffers {
            let row_vec4s = self.stride(buffer) / 4;
            let mut kernel = self.with_rows(self.kernel("gather rows"));
            kernel
                .bind("rows", self.memory.buffers[buffer])
                .shader
                .param_u32("row_vec4s", row_vec4s)
                .include(GATHER_ROWS);
            self.add(kernel, move |batch_size| {
                if batch_size.needs_gather { [row_vec4s.div_ceil(THREADS), 1, 1] } else { SKIP }
            });
        }
    }
}
