//! Matrix multiplication: a matvec for one token, a matvec for a few, and a tiled matmul for many. Each product
//! gets the dispatches of all three, and a batch runs those for its size.

use std::ops::RangeInclusive;

use minnow_engine::{
    Result,
    activation::Activation,
    bail,
    format::SUB_BLOCK,
    limits::MAX_DRAFT_TOKENS,
    spec::{Moe, Norm},
    weights::WeightId,
};
use minnow_shaders::{DOT_FLOAT, DOT_INT8, EPILOGUE, MATMUL, MATVEC, PREPARE_INPUT};

use super::{Activations, Builder, Kernel};
use crate::{
    buffers::Buffer,
    candidates::{Candidate, Form, MatMulShape, Problem, Tile, Tokens},
    fusion::{Epilogue, FusedMatMul, MAX_MATRICES, Output},
    layout::{Layout, PANEL_ROWS},
    memory::{MatrixSlice, stride},
};

/// WebGPU's limit on the workgroups in each dimension of a grid.
const MAX_GRID_DIMENSION: usize = 65_535;
/// The workgroup size of the matvec, and of the pass that prepares an input.
const THREADS: usize = 64;
/// The tokens for which [`Tokens::Few`] unpacks a weight once.
const FEW_TOKENS: usize = 4;
/// A step that verifies draft tokens has too few rows to fill the matmul's tiles.
const MAX_MATVEC_ROWS: usize = 1 + MAX_DRAFT_TOKENS;
/// Grouping MoE's routes pays once an expert has about this many.
const MIN_ROUTES_PER_EXPERT: usize = 4;
const NONE: usize = u32::MAX as usize;

/// One matrix of a product, and where its result goes.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub out: Activations,
}

/// How a MoE product finds the expert of each token. Its tokens are routes.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub routes: Buffer,
    pub experts: Moe,
    /// How many consecutive routes read the same row of the input.
    pub routes_per_input: usize,
}

/// `out[rows, n] = input[rows, k] × matrix[n, k]ᵀ` for some matrices, with the operations that are fused into it.
pub(super) struct Product {
    pub input: Activations,
    pub norm: Option<Norm>,
    /// The matrices of each share a buffer and a dispatch.
    pub stacks: Vec<Vec<Operand>>,
    pub epilogue: Epilogue,
    pub routing: Option<Routing>,
}

impl Product {
    pub fn plain(input: Activations, operand: Operand) -> Self {
        Self { input, norm: None, stacks: vec![vec![operand]], epilogue: Epilogue::Store, routing: None }
    }

    fn tokens_per_row(&self) -> usize {
        self.routing.map_or(1, |routing| routing.experts.top_k)
    }

    fn tokens_per_input(&self) -> usize {
        self.routing.map_or(1, |routing| routing.routes_per_input)
    }

    /// The kernel for each range of batch sizes. Routes have different experts, so they share no unpacking in
    /// a matvec.
    fn kernels(&self, max_rows: usize) -> Vec<(Tokens, RangeInclusive<usize>)> {
        let (last_of_one, last_of_few) = match self.routing {
            None => (1, MAX_MATVEC_ROWS),
            Some(Routing { experts, .. }) => {
                let last = MAX_MATVEC_ROWS.max(MIN_ROUTES_PER_EXPERT * experts.count / experts.top_k);
                (last, last)
            }
        };
        let mut kernels = vec![
            (Tokens::One, 1..=last_of_one.min(max_rows)),
            (Tokens::Few, last_of_one + 1..=last_of_few.min(max_rows)),
            (Tokens::Many, last_of_few + 1..=max_rows),
        ];
        kernels.retain(|(_, rows)| !rows.is_empty());
        kernels
    }
}

/// The input of a dispatch, and the distances in it, in vec4s.
#[derive(Clone, Copy)]
struct Input {
    form: Form,
    buffer: Buffer,
    token_stride: usize,
    sub_block_stride: usize,
    plane_stride: usize,
}

impl Input {
    fn include(&self, kernel: &mut Kernel, variable: &'static str) {
        kernel
            .bind(variable, self.buffer)
            .shader
            .param_u32("token_stride", self.token_stride)
            .param_u32("sub_block_stride", self.sub_block_stride)
            .param_u32("plane_stride", self.plane_stride);
    }
}

/// One stack of a product, at one range of batch sizes.
struct Task<'a> {
    product: &'a Product,
    stack: &'a [Operand],
    problem: Problem,
    tokens: Tokens,
    rows: RangeInclusive<usize>,
    candidate: Candidate,
}

/// Spreads `workgroups` over the second and third dimensions of a grid.
fn height_and_depth(workgroups: usize) -> [usize; 2] {
    let depth = workgroups.div_ceil(MAX_GRID_DIMENSION);
    [workgroups.div_ceil(depth), depth]
}

impl Builder<'_> {
    pub(super) fn fused_matmul(&mut self, stage: &FusedMatMul) -> Result<()> {
        let operand =
            |&Output { weight, bias, out }: &Output| Operand { weight, bias, out: self.activations(out) };
        self.add_product(&Product {
            input: self.activations(stage.input),
            norm: stage.norm,
            stacks: stage.stacks.iter().map(|stack| stack.iter().map(operand).collect()).collect(),
            epilogue: stage.epilogue,
            routing: None,
        })
    }

    pub(super) fn add_product(&mut self, product: &Product) -> Result<()> {
        for (tokens, rows) in product.kernels(self.max_rows()) {
            let mut previous: Option<Input> = None;
            for stack in &product.stacks {
                let shape = MatMulShape {
                    kind: self.plan.weights[stack[0].weight].kind,
                    rows: product.tokens_per_row()
                        * stack.iter().map(|operand| operand.out.width).sum::<usize>(),
                    columns: product.input.width,
                    has_norm: product.norm.is_some(),
                    epilogue: product.epilogue,
                };
                let problem = Problem::MatMul(tokens, shape);
                let (candidate, lanes) = self.choose(problem)?;
                let Some(form) = candidate.form() else {
                    bail!(Internal, "a matmul was given another kernel's candidate");
                };
                let task = Task { product, stack, problem, tokens, rows: rows.clone(), candidate };
                let input = match previous.filter(|input| input.form == form) {
                    Some(input) => input,
                    None => *previous.insert(self.prepare_input(&task, form)?),
                };
                let routes = match (product.routing, candidate) {
                    (Some(routing), Candidate::MatMul { tile, .. }) => {
                        self.group_routes(routing, tile, &rows)?
                    }
                    (Some(routing), _) => routing.routes,
                    // It is never read, so any buffer can fill the binding.
                    (None, _) => self.inputs.block_tables,
                };
                // Only a stack of one matrix can have several slices.
                for slice in &self.memory.weights[stack[0].weight] {
                    let (mut kernel, slots) = self.start_matmul(&task, input, slice);
                    kernel.bind("routes", routes);
                    match candidate {
                        Candidate::MatVec { panels, .. } => {
                            self.add_matvec(kernel, &task, slots, panels, lanes)
                        }
                        Candidate::MatMul { tile, .. } => self.add_tiled(kernel, &task, slots, tile),
                        Candidate::Attention { .. } => {}
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the pass that prepares a product's input, unless the form takes it as it is.
    fn prepare_input(&mut self, task: &Task, form: Form) -> Result<Input> {
        let Product { input, norm, .. } = *task.product;
        let sub_blocks = input.width.div_ceil(SUB_BLOCK);
        if form == Form::Fused {
            let token_stride = input.row_vec4s();
            return Ok(Input {
                form,
                buffer: input.buffer,
                token_stride,
                sub_block_stride: 8,
                plane_stride: 1,
            });
        }
        let planes = if form.is_packed() { 3 } else { 9 };
        let inputs_per_row = task.product.tokens_per_row() / task.product.tokens_per_input();
        let max_inputs = task.rows.end() * inputs_per_row;
        self.allocator.reserve(self.prepared_input, max_inputs, 16 * planes * sub_blocks)?;
        // Neighbouring threads read neighbouring tokens in the matmul, and neighbouring sub-blocks in the matvec.
        let [token_stride, sub_block_stride, plane_stride] = match task.tokens {
            Tokens::Many => [1, planes * max_inputs, max_inputs],
            Tokens::One | Tokens::Few => [planes * sub_blocks, 1, sub_blocks],
        };
        let prepared =
            Input { form, buffer: self.prepared_input, token_stride, sub_block_stride, plane_stride };

        let mut kernel =
            self.kernel_with_subgroups("prepare input", task.candidate.uses_subgroups()).with_reduce();
        kernel.rows = task.rows.clone();
        kernel.problem = Some(task.problem);
        kernel.shader_name += if form.is_packed() { ", int8" } else { ", float" };
        kernel.shader_name += if task.candidate.uses_subgroups() { ", subgroups" } else { "" };
        prepared.include(&mut kernel, "prepared");
        kernel
            .bind("input", input.buffer)
            .shader
            .param_u32("sub_blocks", sub_blocks)
            .param_u32("columns", input.width)
            .param_u32("norm_weight", self.memory.vector_offset(norm.and_then(|norm| norm.weight)))
            .param_f32("epsilon", norm.map_or(0.0, |norm| norm.epsilon))
            .param_u32("sign_flips", if form == Form::Uint8 { 0x8080_8080 } else { 0 })
            .enable_if("quantizes", form.is_packed())
            .repeat("quad", 8)
            .include(PREPARE_INPUT);
        self.add(kernel, move |batch_size| {
            [batch_size.rows * inputs_per_row, sub_blocks.div_ceil(THREADS), 1]
        });
        Ok(prepared)
    }

    /// Starts the matvec or the matmul for a slice of a stack. Also returns its number of slots: see
    /// `epilogue.wgsl`.
    fn start_matmul(&self, task: &Task, input: Input, slice: &MatrixSlice) -> (Kernel, usize) {
        let Task { product, stack, problem, .. } = *task;
        let name = format!("{} {}", problem.kernel(), problem.shape());
        let mut kernel = match task.candidate {
            Candidate::MatVec { subgroups, .. } => self.kernel_with_subgroups(name, subgroups),
            _ => self.kernel(name),
        };
        let has_fused_norm = input.form == Form::Fused && product.norm.is_some();
        let ending = if has_fused_norm { ", norm" } else { "" };
        kernel.shader_name = format!("{}, {}{ending}", problem.kernel(), task.candidate);
        let layout = Layout::of(&self.plan.weights[stack[0].weight]);
        let slice_of =
            |index: usize| if index == 0 { slice } else { &self.memory.weights[stack[index].weight][0] };
        let last = slice_of(stack.len() - 1);
        let panels = last.first_panel + last.rows.len().div_ceil(PANEL_ROWS);
        // A route takes all of one expert's rows, from whichever slices have them.
        let (slots, panels_before, first_row) = match product.routing {
            Some(_) => (stack[0].out.width / PANEL_ROWS, slice.rows.start / PANEL_ROWS, 0),
            None => (panels, 0, slice.rows.start),
        };
        let used_panels = product.tokens_per_row() * slots.min(panels);
        kernel.rows = task.rows.clone();
        kernel.problem = Some(problem);
        kernel.bytes = used_panels as u64 * layout.panel_bytes as u64;
        kernel.work.fixed = (used_panels * PANEL_ROWS).saturating_mul(product.input.width);

        for (index, variable) in ["output0", "output1", "output2"].into_iter().enumerate() {
            let operand = stack.get(index);
            let out = operand.map_or_else(
                || Activations { buffer: self.dummy_outputs[index - 1], width: 0 },
                |operand| operand.out,
            );
            kernel
                .bind(variable, out.buffer)
                .shader
                .param_u32(format_args!("stride{index}"), stride(out.width))
                .param_u32(format_args!("width{index}"), out.width)
                .param_u32(
                    format_args!("first_panel{index}"),
                    operand.map_or(NONE, |_| slice_of(index).first_panel),
                )
                .param_u32(
                    format_args!("bias{index}"),
                    self.memory.vector_offset(operand.and_then(|it| it.bias)),
                );
        }
        input.include(&mut kernel, "input");
        layout.include(&mut kernel.shader, input.form == Form::Int8);
        let (activation, residual_scale) = match product.epilogue {
            Epilogue::Store => (Activation::IDENTITY, None),
            Epilogue::Add(factor) => (Activation::IDENTITY, Some(factor)),
            Epilogue::Gate(activation) => (activation, None),
        };
        kernel
            .bind("matrix", slice.buffer)
            .activation(activation)
            .param_u32("slots", slots)
            .param_u32("panels", panels)
            .param_u32("panels_before", panels_before)
            .param_u32("first_row", first_row)
            .param_u32("is_moe", product.routing.is_some().into())
            .param_u32("tokens_per_input", product.tokens_per_input())
            .param_u32("is_gated", matches!(product.epilogue, Epilogue::Gate(_)).into())
            .param_u32("adds_residual", residual_scale.is_some().into())
            .param_f32("factor", residual_scale.unwrap_or(0.0))
            .repeat("output", MAX_MATRICES)
            .repeat("group", layout.groups())
            .repeat("quad", 8 / layout.groups())
            .include(EPILOGUE);
        if input.form.is_packed() {
            kernel.shader.enable("is_int8").include(DOT_INT8);
        }
        (kernel, slots)
    }

    fn add_matvec(&mut self, mut kernel: Kernel, task: &Task, slots: usize, panels: usize, lanes: usize) {
        let Product { input, norm, .. } = *task.product;
        let is_prepared = task.candidate.form() != Some(Form::Fused);
        let tokens = if task.tokens == Tokens::Few { FEW_TOKENS } else { 1 };
        let tokens_per_row = task.product.tokens_per_row();
        let [height, depth] = height_and_depth(slots.div_ceil(THREADS / lanes * panels));
        kernel
            .shader
            .constant("PANELS", panels)
            .constant("TOKENS", tokens)
            .flag("IS_PREPARED", is_prepared)
            .param_u32("lanes", lanes)
            .param_u32("lane_bits", lanes.ilog2() as usize)
            .param_u32("grid_height", height)
            .param_u32("tokens_per_row", tokens_per_row)
            .param_u32("columns", input.width)
            .param_u32("norm_weight", self.memory.vector_offset(norm.and_then(|norm| norm.weight)))
            .param_f32("epsilon", norm.map_or(0.0, |norm| norm.epsilon))
            .repeat("panel", panels)
            .repeat("token", tokens)
            .enable_if("has_two_panels", panels == 2)
            .enable_if("is_prepared", is_prepared)
            .enable_if("has_norm", !is_prepared && norm.is_some())
            .include(MATVEC);
        if !task.candidate.form().is_some_and(Form::is_packed) {
            kernel.shader.include(DOT_FLOAT);
        }
        // Tokens are the grid's first dimension, so that workgroups which read the same weights run together.
        self.add(kernel, move |batch_size| {
            [(batch_size.rows * tokens_per_row).div_ceil(tokens), height, depth]
        });
    }

    fn add_tiled(&mut self, mut kernel: Kernel, task: &Task, slots: usize, tile: Tile) {
        let routing = task.product.routing;
        let [height, depth] = height_and_depth(slots.div_ceil(tile.panels));
        kernel
            .shader
            .constant("TILE_TOKENS", tile.tokens)
            .constant("TILE_PANELS", tile.panels)
            .constant("TOKENS", tile.tokens_per_thread)
            .param_u32("grid_height", height)
            .param_u32("quads", 8)
            .repeat("panel", 2)
            .repeat("token", tile.tokens_per_thread)
            .include(MATMUL);
        self.add(kernel, move |batch_size| match routing {
            Some(routing) => [routing.max_tiles(batch_size.rows, tile), height, depth],
            None => [batch_size.rows.div_ceil(tile.tokens), height, depth],
        });
    }
}
