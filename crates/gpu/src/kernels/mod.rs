//! Turns each fused stage into dispatches: a shader, the buffers that it binds, and a rule for its grid. None of
//! that needs a device.
//!
//! A stage may have several dispatches, for batches of different sizes. Each submodule builds one family of
//! kernels, whose WGSL gives the tensor shapes.

mod attention;
mod lora;
mod matmul;
mod moe;
mod recurrent;
mod rowwise;
mod sampling;

use std::{collections::BTreeMap, ops::RangeInclusive};

use minnow_engine::{
    Result,
    activation::Activation,
    backend::Capacity,
    lora::{AdapterId, NO_ADAPTER},
    plan::{BufferId, Plan},
};
use minnow_shaders::{ACTIVATION, BATCH, MATH, NO_SUBGROUPS, REDUCE, ROWS, SUBGROUPS, Shader};

pub use self::sampling::{DETAILS_BYTES, read_details};
use crate::{
    buffers::{Allocator, Buffer},
    candidates::{Candidate, Problem, Target},
    fusion::{self, Stage},
    inputs::{BatchInputs, BatchSize, MAX_ROWS},
    memory::{Memory, stride},
};

/// A grid with no workgroups, for a batch that does not need the dispatch.
const SKIP: [usize; 3] = [0; 3];

/// The multiply-adds of a dispatch, for each row of the batch.
#[derive(Clone, Copy, Default)]
struct Work {
    fixed: usize,
    /// Attention's, for each position that the row sees.
    per_position: usize,
}

/// A shader, with the buffer for each of its bindings.
pub struct Kernel {
    /// With its shape, if it has one.
    pub name: String,
    /// With its candidate, if it has several.
    pub shader_name: String,
    pub shader: Shader,
    pub buffers: Vec<(&'static str, Buffer)>,
    /// The size of the weights that it reads in full.
    pub bytes: u64,
    /// What it is part of, if that can be tuned.
    pub problem: Option<Problem>,
    /// The batch sizes that it is for.
    pub rows: RangeInclusive<usize>,
    work: Work,
}

pub struct Dispatch {
    pub kernel: Kernel,
    /// Which batch size applies: 0 before the rows that need no logits are dropped, and 1 after.
    phase: usize,
    /// It runs only if some row uses this LoRA adapter. `NO_ADAPTER` always runs.
    adapter: AdapterId,
    /// If set, it runs only on batches that have embeddings, or only on those that have none.
    for_embeddings: Option<bool>,
    grid: Box<dyn Fn(BatchSize) -> [usize; 3]>,
}

impl Dispatch {
    /// The number of workgroups, or `None` if the batch does not need this dispatch.
    pub fn grid(&self, batch_sizes: &[BatchSize; 2]) -> Option<[u32; 3]> {
        let batch_size = batch_sizes[self.phase];
        let is_needed = self.kernel.rows.contains(&batch_size.rows)
            && batch_size.adapters >> self.adapter & 1 == 1
            && self.for_embeddings.is_none_or(|wanted| wanted == batch_size.has_embeddings);
        is_needed.then(|| (self.grid)(batch_size).map(|side| side as u32)).filter(|grid| !grid.contains(&0))
    }

    pub fn multiply_adds(&self, batch_sizes: &[BatchSize; 2]) -> f64 {
        let BatchSize { rows, longest, .. } = batch_sizes[self.phase];
        let Work { fixed, per_position } = self.kernel.work;
        rows as f64 * (fixed as f64 + per_position as f64 * longest as f64)
    }
}

/// The buffers and the dispatches of a forward pass.
pub struct Program {
    pub allocator: Allocator,
    pub memory: Memory,
    pub inputs: BatchInputs,
    /// In order.
    pub dispatches: Vec<Dispatch>,
    /// Each tunable problem, with how often a pass has it.
    pub problems: Vec<(Problem, usize)>,
    /// `[outputs]`
    pub sampled_tokens: Buffer,
    /// `[outputs]` of `Details` in `sample.wgsl`, if the program samples.
    pub sample_details: Option<Buffer>,
    /// Whether the rows that need no logits are dropped on the way.
    pub drops_rows: bool,
}

struct Builder<'a> {
    plan: &'a Plan,
    capacity: Capacity,
    target: &'a Target,
    allocator: &'a mut Allocator,
    memory: &'a Memory,
    inputs: &'a BatchInputs,
    dispatches: Vec<Dispatch>,
    problems: Vec<(Problem, usize)>,
    /// What was chosen for each of `problems`.
    choices: Vec<(Candidate, usize)>,
    drops_rows: bool,
    /// The LoRA adapter of the dispatches being added.
    adapter: AdapterId,
    /// See [`Dispatch::for_embeddings`].
    for_embeddings: Option<bool>,
    sampled_tokens: Buffer,
    // All layers reuse these.
    /// The results of attention's KV splits.
    partials: Buffer,
    prepared_input: Buffer,
    expert_tiles: Buffer,
    moe_scratch: Option<moe::MoeScratch>,
    /// LoRA's intermediate results, keyed by width, rows, and whether they come from the B matrix.
    lora_scratch: BTreeMap<(usize, usize, bool), Buffer>,
    /// Bound as the outputs that a matmul does not have.
    dummy_outputs: [Buffer; 2],
}

impl Program {
    pub fn new(plan: &Plan, capacity: Capacity, target: &Target) -> Result<Self> {
        let stages = fusion::stages(plan, target.slice_bytes);
        let mut stacks = Vec::new();
        for stage in &stages {
            if let Stage::MatMul(stage) = stage {
                let shared = stage.stacks.iter().filter(|stack| stack.len() > 1);
                stacks.extend(shared.map(|stack| stack.iter().map(|output| output.weight).collect()));
            }
        }
        let mut allocator = Allocator::new(target.binding_bytes);
        let memory = Memory::new(&mut allocator, plan, &stacks, capacity, target.slice_bytes)?;
        let inputs = BatchInputs::new(&mut allocator, plan, capacity)?;
        let mut builder = Builder {
            plan,
            capacity,
            target,
            memory: &memory,
            inputs: &inputs,
            dispatches: Vec::new(),
            problems: Vec::new(),
            choices: Vec::new(),
            drops_rows: false,
            adapter: NO_ADAPTER,
            for_embeddings: None,
            sampled_tokens: allocator.storage("the sampled tokens", capacity.outputs, 4)?,
            partials: allocator.empty("attention's partial results"),
            prepared_input: allocator.empty("a matmul's inputs"),
            expert_tiles: allocator.empty("the experts' routes"),
            moe_scratch: None,
            lora_scratch: BTreeMap::new(),
            dummy_outputs: [(); 2].map(|()| allocator.empty("dummy output")),
            allocator: &mut allocator,
        };
        stages.into_iter().try_for_each(|stage| builder.stage(stage))?;
        let sample_details = builder.sampling()?;
        let Builder { dispatches, problems, sampled_tokens, drops_rows, .. } = builder;
        Ok(Self {
            allocator,
            memory,
            inputs,
            dispatches,
            problems,
            sampled_tokens,
            sample_details,
            drops_rows,
        })
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> + Clone {
        self.dispatches.iter().map(|dispatch| &dispatch.kernel)
    }
}

impl Kernel {
    fn bind(&mut self, variable: &'static str, buffer: Buffer) -> &mut Self {
        self.buffers.push((variable, buffer));
        self
    }

    /// Adds the function `reduce`. The shader must define `THREADS`.
    fn with_reduce(mut self) -> Self {
        self.shader.include(REDUCE);
        self
    }

    /// Adds the function `activate`.
    fn activation(&mut self, activation: Activation) -> &mut Shader {
        let coefficients = activation.coefficients();
        self.shader
            .param_f32("square", coefficients.square)
            .param_f32("slope", coefficients.slope)
            .param_f32("height", coefficients.height)
            .param_f32("linear_term", coefficients.linear)
            .param_f32("cubic", coefficients.cubic)
            .param_f32("floor_term", coefficients.floor)
            .include(ACTIVATION)
    }
}

/// A buffer of `[rows, stride(width)]` floats: one of the plan's, or scratch space.
#[derive(Clone, Copy)]
struct Activations {
    buffer: Buffer,
    width: usize,
}

impl Activations {
    fn row_vec4s(&self) -> usize {
        stride(self.width) / 4
    }
}

impl Builder<'_> {
    fn stage(&mut self, stage: Stage) -> Result<()> {
        match stage {
            Stage::Embed { table, index, out } => self.embed(table, index, out),
            Stage::Norm { input, norm, out, residual_scale } => self.norm(input, norm, out, residual_scale),
            Stage::MatMul(stage) => self.fused_matmul(&stage)?,
            Stage::RopeKvWrite(stage) => self.rope_kv_write(&stage),
            Stage::Lora { input, delta, sum } => self.lora(input, delta, sum)?,
            Stage::MergeEmbeddings { part, parts, buffer } => self.merge_embeddings(part, parts, buffer),
            Stage::ForEmbeddings(wanted) => self.for_embeddings = Some(wanted),
            Stage::GatherRows => self.gather_rows(),
            Stage::Attention { cache, query, scores, out } => self.attention(cache, query, scores, out)?,
            Stage::Elementwise { out, op } => self.elementwise(out, op),
            Stage::Conv1d { state, input, conv, out } => self.conv1d(state, input, conv, out),
            Stage::SelectiveScan { state, inputs, b_and_c, scan, out } => {
                self.selective_scan(state, inputs, b_and_c, scan, out)
            }
            Stage::Wkv7 { state, receptance, inputs, wkv } => self.wkv7(state, receptance, inputs, wkv),
            Stage::GatedDeltaNet { state, inputs, rule, out } => {
                self.gated_delta_net(state, inputs, rule, out)
            }
            Stage::Moe { input, router_logits, experts, out } => {
                self.moe(input, router_logits, experts, out)?
            }
        }
        Ok(())
    }

    fn stride(&self, buffer: BufferId) -> usize {
        stride(self.plan.buffers[buffer])
    }

    fn activations(&self, buffer: BufferId) -> Activations {
        Activations { buffer: self.memory.buffers[buffer], width: self.plan.buffers[buffer] }
    }

    /// The most rows that a batch can have at this point of the pass.
    fn max_rows(&self) -> usize {
        if self.drops_rows { self.capacity.outputs } else { self.capacity.rows }
    }

    /// Counts one use of a problem. Returns its candidate, and that candidate's lanes.
    fn choose(&mut self, problem: Problem) -> Result<(Candidate, usize)> {
        let index =
            self.problems.iter().position(|(known, _)| *known == problem).unwrap_or(self.problems.len());
        if index == self.problems.len() {
            self.choices.push(self.target.choose(&problem)?);
            self.problems.push((problem, 0));
        }
        self.problems[index].1 += 1;
        Ok(self.choices[index])
    }

    /// Starts a kernel with the common includes.
    fn kernel(&self, name: impl ToString) -> Kernel {
        let mut shader = Shader::default();
        shader.include(BATCH).include(MATH);
        let batch = self.inputs.headers[usize::from(self.drops_rows)];
        Kernel {
            name: name.to_string(),
            shader_name: name.to_string(),
            shader,
            buffers: vec![("batch", batch), ("vectors", self.memory.vectors)],
            bytes: 0,
            problem: None,
            rows: 1..=MAX_ROWS,
            work: Work::default(),
        }
    }

    /// Adds the function `batch_row`, and the block tables.
    fn with_rows(&self, mut kernel: Kernel) -> Kernel {
        kernel.bind("batch_tables", self.inputs.block_tables).shader.include(ROWS);
        kernel
    }

    /// Starts a kernel whose threads exchange values.
    fn kernel_with_subgroups(&self, name: impl ToString, subgroups: bool) -> Kernel {
        let mut kernel = self.kernel(name);
        // Browsers need this directive, and naga rejects it.
        if subgroups && cfg!(target_arch = "wasm32") {
            kernel.shader.line("enable subgroups;");
        }
        kernel.shader.include(if subgroups { SUBGROUPS } else { NO_SUBGROUPS });
        kernel
    }

    /// Starts a kernel that reduces across threads, with subgroups if the device has them.
    fn reducing_kernel(&self, name: impl ToString) -> Kernel {
        self.kernel_with_subgroups(name, self.target.features.subgroups).with_reduce()
    }

    fn add(&mut self, kernel: Kernel, grid: impl Fn(BatchSize) -> [usize; 3] + 'static) {
        self.add_boxed(kernel, Box::new(grid));
    }

    fn add_boxed(&mut self, mut kernel: Kernel, grid: Box<dyn Fn(BatchSize) -> [usize; 3]>) {
        let params = self.allocator.constant(kernel.shader.take_params());
        kernel.bind("params", params);
        let Self { adapter, for_embeddings, .. } = *self;
        self.dispatches.push(Dispatch {
            kernel,
            phase: self.drops_rows.into(),
            adapter,
            for_embeddings,
            grid,
        });
    }
}
