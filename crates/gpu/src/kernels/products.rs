//! The matvec and the tiled matmul. Each stage gets both, and a batch uses one.

use minnow_engine::{
    Result,
    activation::Activation,
    format::{PART, TensorType},
    plan::Plan,
    spec::Norm,
    weights::WeightId,
};
use minnow_shaders::{MATMUL, MATVEC, PRODUCT, TILE_FLOAT, TILE_INT8, WEIGHTS};
use wgpu::Buffer;

use super::{Builder, Kernel, Rows, SKIP};
use crate::{
    fuse::{Finish, MAX_MATRICES, Output, Products, Stage},
    layout::Layout,
    memory::{MatrixSlice, TILE_ROWS},
};

/// WebGPU's limit on each side of a grid.
const MAX_SIDE: usize = 65_535;
const MATVEC_ROWS: usize = 16;
const TILE_INPUTS: usize = 32;

pub(super) struct Operand<'a> {
    pub weight: WeightId,
    pub slice: &'a MatrixSlice,
    pub bias: Option<WeightId>,
    pub out: Rows,
}

/// What the products of one dispatch share.
pub(super) struct Ends {
    pub input: Rows,
    pub norm: Option<Norm>,
    pub finish: Finish,
}

pub(super) enum Method<'a> {
    MatVec,
    MatMul,
    /// A matvec for each of `used` routes of each row, whatever the batch's size.
    Routed {
        routes: &'a Buffer,
        used: usize,
        routes_per_input: usize,
    },
}

impl Kernel {
    fn output(&mut self, slot: usize, out: &Rows, bias: usize, first_panel: usize) {
        self.bind(format_args!("output{slot}"), &out.buffer)
            .shader
            .size(format_args!("output_size{slot}"), out.quads())
            .size(format_args!("bias{slot}"), bias)
            .size(format_args!("first_panel{slot}"), first_panel);
    }
}

/// The types of which some stage multiplies as many matrices as a shader can.
pub fn tripled(plan: &Plan, stages: &[Stage]) -> Vec<TensorType> {
    let of_stage = |stage: &Stage| {
        let Stage::Products(Products { outputs, .. }) = stage else { return None };
        let kind = plan.weights[outputs[0].weight].kind;
        (outputs.iter().filter(|output| plan.weights[output.weight].kind == kind).count() == MAX_MATRICES)
            .then_some(kind)
    };
    stages.iter().filter_map(of_stage).collect()
}

impl Builder<'_> {
    pub(super) fn products(&mut self, products: &Products) -> Result<()> {
        let memory = self.memory;
        let mut operands = Vec::new();
        for &Output { weight, bias, out } in &products.outputs {
            operands.extend(memory.weights[weight].iter().map(|slice| Operand {
                weight,
                slice,
                bias,
                out: self.rows(out),
            }));
        }
        let ends = Ends { input: self.rows(products.input), norm: products.norm, finish: products.finish };
        // Only a lone matrix can have several slices, and each then has a dispatch of its own.
        for operands in operands.chunks(products.outputs.len()) {
            self.product(&ends, operands, Method::MatVec)?;
            self.product(&ends, operands, Method::MatMul)?;
        }
        Ok(())
    }

    /// Adds a slice of a matrix to a kernel, as its matrix number `slot`.
    pub(super) fn matrix(&self, kernel: &mut Kernel, slot: usize, id: WeightId, slice: &MatrixSlice) {
        kernel.shader.size(format_args!("first_row{slot}"), slice.rows.start);
        kernel.shader.size(format_args!("rows{slot}"), slice.rows.len());
        Layout::of(&self.plan.weights[id]).include(&mut kernel.shader, slot);
        kernel.bind(format_args!("matrix{slot}"), &slice.buffer);
    }

    pub(super) fn product(&mut self, ends: &Ends, operands: &[Operand], method: Method) -> Result<()> {
        let (features, is_gated) = (self.allocator.device.features, matches!(ends.finish, Finish::Gate(_)));
        let is_matvec = !matches!(method, Method::MatMul);
        let layouts = || operands.iter().map(|operand| Layout::of(&self.plan.weights[operand.weight]));
        let is_packed = features.packed_dot && layouts().all(|layout| layout.is_quantised);
        let uses_f16 = !is_matvec && !is_packed && features.f16 && layouts().all(|layout| layout.fits_f16);
        let columns = ends.input.width;

        let mut kernel = self.kernel(self.product_name(ends, operands, is_matvec), is_matvec, uses_f16);
        kernel.bind("input", &ends.input.buffer);
        let mut panels = 0;
        for (slot, &Operand { weight: id, slice, bias, ref out }) in operands.iter().enumerate() {
            // The two products of a gate are made by the same workgroups.
            let first = if is_gated { 0 } else { panels };
            panels = first + slice.rows.len().div_ceil(if is_matvec { MATVEC_ROWS } else { TILE_ROWS });
            self.matrix(&mut kernel, slot, id, slice);
            kernel.bytes += slice.buffer.size();
            kernel.output(slot, out, self.memory.vector_start(bias), first);
        }
        // One shader for three matrices of a type also serves for fewer, and each takes a while to compile.
        let Operand { weight: id, slice, .. } = operands[0];
        let kind = self.plan.weights[id].kind;
        let is_alike = operands.iter().all(|operand| self.plan.weights[operand.weight].kind == kind);
        // The routes take a binding, which leaves no room for a spare matrix.
        let is_padded = is_alike && self.tripled.contains(&kind) && !matches!(method, Method::Routed { .. });
        let slots = if is_padded { MAX_MATRICES } else { operands.len() };
        for slot in operands.len()..slots {
            self.matrix(&mut kernel, slot, id, slice);
            let spare = Rows { buffer: self.spares[slot - 1].clone(), width: 0 };
            kernel.output(slot, &spare, self.memory.vector_start(None), u32::MAX as usize);
        }
        let mut routes_per_row = None;
        if let Method::Routed { routes, used, routes_per_input } = method {
            let expert_rows = operands[0].out.width;
            (panels, routes_per_row) = (expert_rows / MATVEC_ROWS, Some(used));
            kernel
                .bind("routes", routes)
                .shader
                .repeat("routes", 1)
                .size("expert_rows", expert_rows)
                .size("routes_per_input", routes_per_input);
        }
        let depth = panels.div_ceil(MAX_SIDE);
        let height = panels.div_ceil(depth);
        let (activation, added) = match ends.finish {
            Finish::Store => (Activation::IDENTITY, None),
            Finish::Add(factor) => (Activation::IDENTITY, Some(factor)),
            Finish::Gate(activation) => (activation, None),
        };
        let shader = kernel
            .activation(activation)
            .size("columns", columns)
            .size("parts", columns.div_ceil(PART))
            .size("grid_height", height)
            .float("epsilon", ends.norm.map_or(0.0, |norm| norm.epsilon))
            .size("is_gated", usize::from(is_gated))
            .size("is_added", added.is_some().into())
            .float("factor", added.unwrap_or(0.0))
            .size("gains", self.memory.vector_start(ends.norm.and_then(|norm| norm.gains)))
            .repeat("matrix", slots)
            .size("has_norm", ends.norm.is_some().into())
            .include(WEIGHTS)
            .include(PRODUCT);
        if is_matvec {
            shader.include(MATVEC);
        } else {
            shader.line(if uses_f16 { "alias Stored = f16;" } else { "alias Stored = f32;" });
            shader.flag("HAS_ANY_MIN", layouts().any(|layout| layout.has_min));
            shader.include(if is_packed { TILE_INT8 } else { TILE_FLOAT }).include(MATMUL);
        }
        // Rows of the batch come first in the grid, so that those which read the same weights run together.
        self.add(kernel, move |extent| match (routes_per_row, is_matvec, extent.is_decode()) {
            (Some(used), ..) => [extent.rows * used, height, depth],
            (None, true, true) => [extent.rows, height, depth],
            (None, false, false) => [extent.rows.div_ceil(TILE_INPUTS), height, depth],
            _ => SKIP,
        })
    }

    fn product_name(&self, ends: &Ends, operands: &[Operand], is_matvec: bool) -> String {
        let shape = |&Operand { weight: id, slice, .. }: &Operand| {
            let weight = self.plan.weights[id];
            format!("{} {}×{}", weight.kind.name(), slice.rows.len(), weight.columns)
        };
        let start = if ends.norm.is_some() { "norm, " } else { "" };
        let end = match ends.finish {
            Finish::Store => "",
            Finish::Add(_) => ", add",
            Finish::Gate(_) => ", gate",
        };
        let shapes = operands.iter().map(shape).collect::<Vec<_>>().join(" + ");
        format!("{start}{} {shapes}{end}", if is_matvec { "matvec" } else { "matmul" })
    }
}
