//! The matvec and the tiled matmul. Each stage gets both, and a batch uses one.

use minnow_engine::{
    Result,
    format::{PART, TensorType},
    plan::{BufferId, Plan},
    weights::WeightId,
};
use minnow_shaders::{MATMUL, MATVEC, PRODUCT, TILE_FLOAT, TILE_INT8, WEIGHTS};
use wgpu::Buffer;

use super::{Builder, Kernel, SKIP};
use crate::{
    fuse::{Finish, MAX_MATRICES, Products, Stage},
    layout::Layout,
    memory::{MatrixSlice, TILE_ROWS},
};

/// WebGPU's limit on each side of a grid.
const MAX_SIDE: usize = 65_535;
const MATVEC_ROWS: usize = 16;
const TILE_INPUTS: usize = 32;

/// A matrix, the slice of it to multiply, and the buffer for the result.
type Operand<'a> = (WeightId, &'a MatrixSlice, BufferId);

impl Kernel {
    fn output(&mut self, slot: usize, buffer: &Buffer, stride: usize, first_panel: usize) {
        self.bind(format_args!("output{slot}"), buffer);
        self.shader.size(format_args!("output_size{slot}"), stride / 4);
        self.shader.size(format_args!("first_panel{slot}"), first_panel);
    }
}

/// The types of which some stage multiplies as many matrices as a shader can.
pub fn tripled(plan: &Plan, stages: &[Stage]) -> Vec<TensorType> {
    let of_stage = |stage: &Stage| {
        let Stage::Products(Products { outputs, .. }) = stage else { return None };
        let kind = plan.weights[outputs[0].0].kind;
        (outputs.iter().filter(|output| plan.weights[output.0].kind == kind).count() == MAX_MATRICES)
            .then_some(kind)
    };
    stages.iter().filter_map(of_stage).collect()
}

impl Builder<'_> {
    pub(super) fn products(&mut self, products: &Products) -> Result<()> {
        let memory = self.memory;
        let slices =
            |&(id, out): &(WeightId, BufferId)| memory.weights[id].iter().map(move |slice| (id, slice, out));
        let operands: Vec<Operand> = products.outputs.iter().flat_map(slices).collect();
        // Only a lone matrix can have several slices, and each then has a dispatch of its own.
        for operands in operands.chunks(products.outputs.len()) {
            self.product(products, operands, true)?;
            self.product(products, operands, false)?;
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

    fn product(&mut self, products: &Products, operands: &[Operand], is_matvec: bool) -> Result<()> {
        let (features, is_gated) = (self.allocator.device.features, products.finish == Finish::Gate);
        let layouts = || operands.iter().map(|operand| Layout::of(&self.plan.weights[operand.0]));
        let is_packed = features.packed_dot && layouts().all(|layout| layout.is_quantised);
        let uses_f16 = !is_matvec && !is_packed && features.f16 && layouts().all(|layout| layout.fits_f16);
        let columns = self.plan.buffers[products.input];

        let mut kernel = self.kernel(self.product_name(products, operands, is_matvec), is_matvec, uses_f16);
        let input = &self.memory.buffers[products.input];
        // With no norm the gains are never read, so any buffer will do.
        let gains = products.norm.map_or(input, |norm| &self.memory.weights[norm.weight][0].buffer);
        kernel.bind("input", input).bind("gains", gains);
        let mut panels = 0;
        for (slot, &(id, slice, out)) in operands.iter().enumerate() {
            // The two products of a gate are made by the same workgroups.
            let first = if is_gated { 0 } else { panels };
            panels = first + slice.rows.len().div_ceil(if is_matvec { MATVEC_ROWS } else { TILE_ROWS });
            self.matrix(&mut kernel, slot, id, slice);
            kernel.bytes += slice.buffer.size();
            kernel.output(slot, &self.memory.buffers[out], self.stride(out), first);
        }
        // One shader for three matrices of a type also serves for fewer, and each takes a while to compile.
        let (id, slice, _) = operands[0];
        let kind = self.plan.weights[id].kind;
        let is_alike = operands.iter().all(|operand| self.plan.weights[operand.0].kind == kind);
        let slots = if is_alike && self.tripled.contains(&kind) { MAX_MATRICES } else { operands.len() };
        for slot in operands.len()..slots {
            self.matrix(&mut kernel, slot, id, slice);
            kernel.output(slot, &self.spares[slot - 1], 0, u32::MAX as usize);
        }
        let depth = panels.div_ceil(MAX_SIDE);
        let height = panels.div_ceil(depth);
        let shader = kernel
            .shader
            .size("columns", columns)
            .size("parts", columns.div_ceil(PART))
            .size("grid_height", height)
            .float("epsilon", products.norm.map_or(0.0, |norm| norm.epsilon))
            .size("is_gated", usize::from(is_gated))
            .size("is_added", usize::from(products.finish == Finish::Add))
            .repeat("matrix", slots)
            .size("has_norm", products.norm.is_some().into())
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
        self.add(kernel, move |extent| match (is_matvec, extent.is_decode()) {
            (true, true) => [extent.rows, height, depth],
            (false, false) => [extent.rows.div_ceil(TILE_INPUTS), height, depth],
            _ => SKIP,
        })
    }

    fn product_name(&self, products: &Products, operands: &[Operand], is_matvec: bool) -> String {
        let shape = |&(id, slice, _): &Operand| {
            let weight = self.plan.weights[id];
            format!("{} {}×{}", weight.kind.name(), slice.rows.len(), weight.columns)
        };
        let start = if products.norm.is_some() { "norm, " } else { "" };
        let end = match products.finish {
            Finish::Store => "",
            Finish::Add => ", add",
            Finish::Gate => ", gate",
        };
        let shapes = operands.iter().map(shape).collect::<Vec<_>>().join(" + ");
        format!("{start}{} {shapes}{end}", if is_matvec { "matvec" } else { "matmul" })
    }
}
