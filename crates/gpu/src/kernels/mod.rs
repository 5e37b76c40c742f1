//! Turns each fused stage into dispatches: a composed shader, its bind group, and a rule for its grid.
//!
//! All of them are built at load. A stage may have both a decode and a prefill dispatch, and the batch's size
//! decides which one runs. Each submodule builds one family of kernels, whose WGSL gives the tensor shapes.

mod attention;
mod lora;
mod matmul;
mod moe;
mod recurrent;
mod rowwise;
mod sampling;

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    activation::Activation,
    backend::Capacity,
    error,
    format::TensorType,
    lora::{AdapterId, NO_ADAPTER},
    plan::{BufferId, Plan},
};
use minnow_shaders::{ACTIVATION, BATCH, MATH, NO_SUBGROUPS, REDUCE, SUBGROUPS, Shader};
use wgpu::{Buffer, BufferUsages};

use crate::{
    fusion::{self, Stage},
    inputs::{BatchInputs, BatchSize, MAX_ROWS},
    memory::{Allocator, Memory, stride},
};

/// A grid with no workgroups, for a batch that does not need the dispatch.
const SKIP: [usize; 3] = [0; 3];

pub struct Dispatch {
    #[cfg_attr(target_arch = "wasm32", expect(dead_code, reason = "only the native profile reads it"))]
    pub name: String,
    /// The size of the weights that it reads.
    #[cfg_attr(target_arch = "wasm32", expect(dead_code, reason = "only the native profile reads it"))]
    pub bytes: u64,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    /// Which batch size applies: 0 before the rows that need no logits are dropped, and 1 after.
    phase: usize,
    /// It runs only if some row uses this LoRA adapter. `NO_ADAPTER` always runs.
    adapter: AdapterId,
    grid: Box<dyn Fn(BatchSize) -> [usize; 3]>,
}

impl Dispatch {
    /// The number of workgroups, or `None` if the batch does not need this dispatch.
    pub fn grid(&self, batch_sizes: &[BatchSize; 2]) -> Option<[u32; 3]> {
        let batch_size = batch_sizes[self.phase];
        let grid = (self.grid)(batch_size).map(|side| side as u32);
        (batch_size.rows > 0 && batch_size.adapters >> self.adapter & 1 == 1 && !grid.contains(&0))
            .then_some(grid)
    }

    pub fn encode(&self, pass: &mut wgpu::ComputePass, batch_sizes: &[BatchSize; 2]) {
        if let Some([x, y, z]) = self.grid(batch_sizes) {
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &self.bindings, &[]);
            pass.dispatch_workgroups(x, y, z);
        }
    }
}

/// The dispatches of a forward pass, in order.
pub struct Program {
    pub dispatches: Vec<Dispatch>,
    /// `[outputs]`, if the program samples.
    pub sampled_tokens: Buffer,
    pub samples: bool,
    /// Whether the rows that need no logits are dropped on the way.
    pub drops_rows: bool,
}

struct Builder<'a> {
    plan: &'a Plan,
    capacity: Capacity,
    allocator: &'a mut Allocator,
    memory: &'a Memory,
    inputs: &'a BatchInputs,
    /// The results of attention's KV splits. All layers reuse it.
    partials: Buffer,
    /// The `params` uniforms, keyed by their contents so that layers share them.
    params_buffers: BTreeMap<Vec<u32>, Buffer>,
    /// See [`matmul::find_triple_types`].
    triple_types: Vec<TensorType>,
    moe_scratch: Option<moe::MoeScratch>,
    /// The LoRA adapter of the dispatches being added.
    adapter: AdapterId,
    /// LoRA's intermediate results, keyed by width, rows, and whether they come from the B matrix.
    lora_scratch: BTreeMap<(usize, usize, bool), Buffer>,
    /// Bound as the outputs of a shader's unused matrix slots.
    dummy_outputs: [Buffer; 2],
    program: Program,
}

impl Program {
    pub fn new(
        plan: &Plan,
        capacity: Capacity,
        allocator: &mut Allocator,
        memory: &Memory,
        inputs: &BatchInputs,
    ) -> Result<Self> {
        let sampled_tokens = allocator.storage("the sampled tokens", capacity.outputs, 4)?;
        let program = Self { dispatches: Vec::new(), sampled_tokens, samples: false, drops_rows: false };
        let partials = attention::allocate_partials(allocator, plan)?;
        let stages = fusion::stages(plan, &|id| memory.weights[id].len() == 1);
        let params_buffers = BTreeMap::new();
        let triple_types = matmul::find_triple_types(plan, &stages);
        let dummy_outputs = [(); 2].map(|()| allocator.buffer("dummy output", 0, BufferUsages::STORAGE));
        let mut builder = Builder {
            plan,
            capacity,
            allocator,
            memory,
            inputs,
            partials,
            params_buffers,
            triple_types,
            moe_scratch: None,
            adapter: NO_ADAPTER,
            lora_scratch: BTreeMap::new(),
            dummy_outputs,
            program,
        };
        for stage in stages {
            match stage {
                Stage::Embed { table, index, out } => builder.embed(table, index, out),
                Stage::Norm { input, norm, out, residual_scale } => {
                    builder.norm(input, norm, out, residual_scale)
                }
                Stage::MatMul(stage) => builder.fused_matmul(&stage),
                Stage::RopeKvWrite(stage) => builder.rope_kv_write(&stage),
                Stage::Lora { input, delta, sum } => builder.lora(input, delta, sum),
                Stage::GatherRows => builder.gather_rows(),
                Stage::Attention { cache, query, scores, out } => {
                    builder.attention(cache, query, scores, out)
                }
                Stage::Elementwise { out, op } => builder.elementwise(out, op),
                Stage::CausalConv { state, buffer, conv_weight } => {
                    builder.causal_conv(state, buffer, conv_weight)
                }
                Stage::GatedDeltaNet { state, inputs, rule, out } => {
                    builder.gated_delta_net(state, inputs, rule, out)
                }
                Stage::Moe { input, router_logits, experts, out } => {
                    builder.moe(input, router_logits, experts, out)
                }
            }?;
        }
        builder.sampling()?;
        Ok(builder.program)
    }
}

/// A shader that is being composed, with the buffer for each of its bindings.
struct Kernel {
    name: String,
    shader: Shader,
    buffers: Vec<(String, Buffer)>,
    /// The size of the weights that it reads in full.
    bytes: u64,
}

impl Kernel {
    fn bind(&mut self, variable: impl ToString, buffer: &Buffer) -> &mut Self {
        self.buffers.push((variable.to_string(), buffer.clone()));
        self
    }

    /// Adds the function `activate`.
    fn activation(&mut self, activation: Activation) -> &mut Shader {
        let coefficients = activation.coefficients();
        self.shader
            .param_f32("slope", coefficients.slope)
            .param_f32("height", coefficients.height)
            .param_f32("linear_term", coefficients.linear)
            .param_f32("cubic", coefficients.cubic)
            .param_f32("floor_term", coefficients.floor)
            .include(ACTIVATION)
    }
}

/// A buffer of `[rows, stride(width)]` floats: one of the plan's, or scratch space.
#[derive(Clone)]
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
    fn stride(&self, buffer: BufferId) -> usize {
        stride(self.plan.buffers[buffer])
    }

    fn activations(&self, buffer: BufferId) -> Activations {
        Activations { buffer: self.memory.buffers[buffer].clone(), width: self.plan.buffers[buffer] }
    }

    /// Starts a kernel with the common includes. If it `reduces` across threads, it must define `THREADS`.
    fn kernel(&self, name: impl ToString, reduces: bool, uses_f16: bool) -> Kernel {
        let mut shader = Shader::default();
        let has_subgroups = self.allocator.device.features.subgroups;
        if uses_f16 {
            shader.line("enable f16;");
        }
        // Browsers need this directive, and naga rejects it.
        if reduces && has_subgroups && cfg!(target_arch = "wasm32") {
            shader.line("enable subgroups;");
        }
        shader.constant("MAX_ROWS", MAX_ROWS).include(BATCH).include(MATH);
        if reduces {
            shader.include(if has_subgroups { SUBGROUPS } else { NO_SUBGROUPS }).include(REDUCE);
        }
        let batch = ("batch".into(), self.inputs.rows[usize::from(self.program.drops_rows)].clone());
        let vectors = ("vectors".into(), self.memory.vectors.clone());
        Kernel { name: name.to_string(), shader, buffers: vec![batch, vectors], bytes: 0 }
    }

    fn add(&mut self, kernel: Kernel, grid: impl Fn(BatchSize) -> [usize; 3] + 'static) -> Result<()> {
        self.add_boxed(kernel, Box::new(grid))
    }

    fn add_boxed(&mut self, kernel: Kernel, grid: Box<dyn Fn(BatchSize) -> [usize; 3]>) -> Result<()> {
        let Kernel { name, mut shader, mut buffers, bytes } = kernel;
        let params = self.params_buffers.entry(shader.finish()).or_insert_with_key(|words| {
            let buffer = self.allocator.buffer(
                "params",
                (4 * words.len() as u64).next_multiple_of(16),
                BufferUsages::UNIFORM,
            );
            self.allocator.device.handles.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(words));
            buffer
        });
        buffers.push(("params".into(), params.clone()));
        let device = &self.allocator.device;
        let pipeline = device.pipeline(&name, &shader);
        let mut entries = Vec::new();
        for (binding, (variable, _)) in (0..).zip(shader.bindings()) {
            let (_, buffer) = buffers
                .iter()
                .find(|(bound, _)| bound == variable)
                .ok_or_else(|| error!(Internal, "the shader for {name} has nothing bound to {variable}"))?;
            entries.push(wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() });
        }
        let descriptor =
            wgpu::BindGroupDescriptor { label: Some(&name), layout: &pipeline.layout, entries: &entries };
        self.program.dispatches.push(Dispatch {
            bindings: device.handles.device.create_bind_group(&descriptor),
            bytes,
            name,
            pipeline: pipeline.compiled,
            phase: self.program.drops_rows.into(),
            adapter: self.adapter,
            grid,
        });
        Ok(())
    }
}
