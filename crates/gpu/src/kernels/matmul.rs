//! Matrix multiplication: a matvec for decode, and a tiled matmul for prefill. Each stage gets both
//! dispatches, and a batch runs one of them.

use minnow_engine::{
    Result,
    activation::Activation,
    format::{SUB_BLOCK, TensorType},
    plan::Plan,
    spec::Norm,
    weights::WeightId,
};
use minnow_shaders::{DEQUANTIZE, FUSED_IO, MATMUL, MATVEC, TILE_FLOAT, TILE_INT8};
use wgpu::Buffer;

use super::{Activations, Builder, Kernel, SKIP};
use crate::{
    fusion::{Epilogue, FusedMatMul, MAX_MATRICES, Output, Stage},
    layout::Layout,
    memory::{MatrixSlice, TILE_ROWS},
};

/// WebGPU's limit on the workgroups in each dimension of a grid.
const MAX_GRID_DIMENSION: usize = 65_535;
/// The matrix rows that a workgroup of the matvec computes.
const MATVEC_ROWS: usize = 16;
/// The rows of the batch that a workgroup of the matmul computes.
const TILE_TOKENS: usize = 32;

/// One matrix of a dispatch, or a slice of one, and where its result goes.
pub(super) struct Operand<'a> {
    pub weight: WeightId,
    pub slice: &'a MatrixSlice,
    pub bias: Option<WeightId>,
    pub out: Activations,
}

/// What the matrices of one dispatch share: the input, and the fused operations before and after.
pub(super) struct Fusion {
    pub input: Activations,
    pub norm: Option<Norm>,
    pub epilogue: Epilogue,
}

pub(super) enum MatMulKind<'a> {
    MatVec,
    MatMul,
    /// A matvec for each of a row's `top_k` experts, whatever the batch's size.
    Moe {
        routes: &'a Buffer,
        top_k: usize,
        routes_per_input: usize,
    },
}

impl Kernel {
    fn output(&mut self, slot: usize, out: &Activations, bias: usize, first_tile: usize) {
        self.bind(format_args!("output{slot}"), &out.buffer)
            .shader
            .param_u32(format_args!("output_vec4s{slot}"), out.row_vec4s())
            .param_u32(format_args!("bias{slot}"), bias)
            .param_u32(format_args!("first_tile{slot}"), first_tile);
    }
}

/// The tensor types of which some stage multiplies [`MAX_MATRICES`] matrices at once, as with Q, K and V.
pub fn find_triple_types(plan: &Plan, stages: &[Stage]) -> Vec<TensorType> {
    let of_stage = |stage: &Stage| {
        let Stage::MatMul(FusedMatMul { outputs, .. }) = stage else { return None };
        let kind = plan.weights[outputs[0].weight].kind;
        (outputs.iter().filter(|output| plan.weights[output.weight].kind == kind).count() == MAX_MATRICES)
            .then_some(kind)
    };
    stages.iter().filter_map(of_stage).collect()
}

impl Builder<'_> {
    pub(super) fn fused_matmul(&mut self, stage: &FusedMatMul) -> Result<()> {
        let memory = self.memory;
        let mut operands = Vec::new();
        for &Output { weight, bias, out } in &stage.outputs {
            operands.extend(memory.weights[weight].iter().map(|slice| Operand {
                weight,
                slice,
                bias,
                out: self.activations(out),
            }));
        }
        let fused =
            Fusion { input: self.activations(stage.input), norm: stage.norm, epilogue: stage.epilogue };
        // Only a stage with one matrix can have several slices, and each slice then gets its own dispatch.
        for operands in operands.chunks(stage.outputs.len()) {
            self.add_matmul(&fused, operands, MatMulKind::MatVec)?;
            self.add_matmul(&fused, operands, MatMulKind::MatMul)?;
        }
        Ok(())
    }

    /// Adds a slice of a matrix to a kernel, as its matrix number `slot`.
    pub(super) fn matrix(&self, kernel: &mut Kernel, slot: usize, id: WeightId, slice: &MatrixSlice) {
        kernel.shader.param_u32(format_args!("first_row{slot}"), slice.rows.start);
        kernel.shader.param_u32(format_args!("rows{slot}"), slice.rows.len());
        Layout::of(&self.plan.weights[id]).include(&mut kernel.shader, slot);
        kernel.bind(format_args!("matrix{slot}"), &slice.buffer);
    }

    /// Adds one dispatch: `out[rows, n] = input[rows, k] × matrix[n, k]ᵀ` for each operand.
    pub(super) fn add_matmul(
        &mut self,
        fused: &Fusion,
        operands: &[Operand],
        matmul_kind: MatMulKind,
    ) -> Result<()> {
        let features = self.allocator.device.features;
        let is_gated = matches!(fused.epilogue, Epilogue::Gate(_));
        let is_matvec = !matches!(matmul_kind, MatMulKind::MatMul);
        let layouts = || operands.iter().map(|operand| Layout::of(&self.plan.weights[operand.weight]));
        let is_packed = features.packed_dot && layouts().all(|layout| layout.is_quantised);
        let uses_f16 = !is_matvec && !is_packed && features.f16 && layouts().all(|layout| layout.fits_f16);
        let columns = fused.input.width;

        let mut kernel = self.kernel(self.matmul_name(fused, operands, is_matvec), is_matvec, uses_f16);
        kernel.bind("input", &fused.input.buffer);
        let mut tiles = 0;
        for (slot, &Operand { weight: id, slice, bias, ref out }) in operands.iter().enumerate() {
            // The same workgroups compute both the gate and the up projection.
            let first = if is_gated { 0 } else { tiles };
            tiles = first + slice.rows.len().div_ceil(if is_matvec { MATVEC_ROWS } else { TILE_ROWS });
            self.matrix(&mut kernel, slot, id, slice);
            kernel.bytes += slice.buffer.size();
            kernel.output(slot, out, self.memory.vector_offset(bias), first);
        }
        // Shaders are slow to compile, so one that exists for three matrices of a type is reused for fewer.
        let Operand { weight: id, slice, .. } = operands[0];
        let kind = self.plan.weights[id].kind;
        let is_one_type = operands.iter().all(|operand| self.plan.weights[operand.weight].kind == kind);
        // MoE's routes take a binding, which leaves no room for unused matrix slots.
        let is_padded = is_one_type
            && self.triple_types.contains(&kind)
            && !matches!(matmul_kind, MatMulKind::Moe { .. });
        let slots = if is_padded { MAX_MATRICES } else { operands.len() };
        for slot in operands.len()..slots {
            self.matrix(&mut kernel, slot, id, slice);
            let dummy = Activations { buffer: self.dummy_outputs[slot - 1].clone(), width: 0 };
            kernel.output(slot, &dummy, self.memory.vector_offset(None), u32::MAX as usize);
        }
        let mut routes_per_row = None;
        if let MatMulKind::Moe { routes, top_k, routes_per_input } = matmul_kind {
            let expert_rows = operands[0].out.width;
            tiles = expert_rows / MATVEC_ROWS;
            routes_per_row = Some(top_k);
            kernel
                .bind("routes", routes)
                .shader
                .enable("is_moe")
                .param_u32("expert_rows", expert_rows)
                .param_u32("routes_per_input", routes_per_input);
        }
        let depth = tiles.div_ceil(MAX_GRID_DIMENSION);
        let height = tiles.div_ceil(depth);
        let (activation, residual_scale) = match fused.epilogue {
            Epilogue::Store => (Activation::IDENTITY, None),
            Epilogue::Add(factor) => (Activation::IDENTITY, Some(factor)),
            Epilogue::Gate(activation) => (activation, None),
        };
        let shader = kernel
            .activation(activation)
            .param_u32("columns", columns)
            .param_u32("sub_blocks", columns.div_ceil(SUB_BLOCK))
            .param_u32("grid_height", height)
            .param_f32("epsilon", fused.norm.map_or(0.0, |norm| norm.epsilon))
            .param_u32("is_gated", usize::from(is_gated))
            .param_u32("adds_residual", residual_scale.is_some().into())
            .param_f32("factor", residual_scale.unwrap_or(0.0))
            .param_u32("norm_weight", self.memory.vector_offset(fused.norm.and_then(|norm| norm.weight)))
            .repeat("matrix", slots)
            .param_u32("has_norm", fused.norm.is_some().into())
            .include(DEQUANTIZE)
            .include(FUSED_IO);
        if is_matvec {
            shader.include(MATVEC);
        } else {
            shader.line(if uses_f16 { "alias TileFloat = f16;" } else { "alias TileFloat = f32;" });
            shader.flag("ANY_HAS_MIN", layouts().any(|layout| layout.has_min));
            shader.include(if is_packed { TILE_INT8 } else { TILE_FLOAT }).include(MATMUL);
        }
        // Rows of the batch are the grid's first dimension, so that workgroups which read the same weights
        // run together.
        self.add(kernel, move |batch_size| match (routes_per_row, is_matvec, batch_size.is_decode()) {
            (Some(top_k), ..) => [batch_size.rows * top_k, height, depth],
            (None, true, true) => [batch_size.rows, height, depth],
            (None, false, false) => [batch_size.rows.div_ceil(TILE_TOKENS), height, depth],
            _ => SKIP,
        })
    }

    fn matmul_name(&self, fused: &Fusion, operands: &[Operand], is_matvec: bool) -> String {
        let shape = |&Operand { weight: id, slice, .. }: &Operand| {
            let weight = self.plan.weights[id];
            format!("{} {}×{}", weight.kind.name(), slice.rows.len(), weight.columns)
        };
        let start = if fused.norm.is_some() { "norm, " } else { "" };
        let end = match fused.epilogue {
            Epilogue::Store => "",
            Epilogue::Add(_) => ", add",
            Epilogue::Gate(_) => ", gate",
        };
        let shapes = operands.iter().map(shape).collect::<Vec<_>>().join(" + ");
        format!("{start}{} {shapes}{end}", if is_matvec { "matvec" } else { "matmul" })
    }
}
