//! Turns each stage into dispatches: a shader with its constants, its buffers and its grid.

mod adapters;
mod attention;
mod experts;
mod products;
mod rows;
mod selection;
mod states;

use std::collections::BTreeMap;

use minnow_engine::{
    Result,
    activation::Activation,
    adapter::{AdapterId, NO_ADAPTER},
    backend::Capacity,
    error,
    format::TensorType,
    plan::{BufferId, Plan},
};
use minnow_shaders::{ACTIVATION, BATCH, NO_SUBGROUPS, NUMBERS, REDUCE, SUBGROUPS, Shader};
use wgpu::{Buffer, BufferUsages};

use crate::{
    fuse::{self, Stage},
    memory::{Allocator, Memory, stride},
    tables::{Extent, MAX_ROWS, Tables},
};

/// A grid with no workgroups, for a batch that does not need the dispatch.
const SKIP: [usize; 3] = [0; 3];

pub struct Dispatch {
    #[cfg_attr(target_arch = "wasm32", expect(dead_code, reason = "only the native profile reads it"))]
    pub name: String,
    /// The weights that it reads.
    #[cfg_attr(target_arch = "wasm32", expect(dead_code, reason = "only the native profile reads it"))]
    pub bytes: u64,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    /// 0 before rows are dropped, and 1 after.
    phase: usize,
    /// Only batches that have this one need it.
    adapter: AdapterId,
    grid: Box<dyn Fn(Extent) -> [usize; 3]>,
}

impl Dispatch {
    /// None if the batch does not need it.
    pub fn grid(&self, extents: &[Extent; 2]) -> Option<[u32; 3]> {
        let extent = extents[self.phase];
        let grid = (self.grid)(extent).map(|side| side as u32);
        (extent.rows > 0 && extent.adapters >> self.adapter & 1 == 1 && !grid.contains(&0)).then_some(grid)
    }

    pub fn encode(&self, pass: &mut wgpu::ComputePass, extents: &[Extent; 2]) {
        if let Some([x, y, z]) = self.grid(extents) {
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &self.bindings, &[]);
            pass.dispatch_workgroups(x, y, z);
        }
    }
}

pub struct Program {
    pub dispatches: Vec<Dispatch>,
    /// The token of each output, if the program chooses.
    pub chosen: Buffer,
    pub chooses: bool,
    /// Whether the logits have only the rows that want them.
    pub drops_rows: bool,
}

struct Builder<'a> {
    plan: &'a Plan,
    capacity: Capacity,
    allocator: &'a mut Allocator,
    memory: &'a Memory,
    tables: &'a Tables,
    /// Attention's spans, for every layer in turn.
    partials: Buffer,
    /// By their contents, which layers share.
    shapes: BTreeMap<Vec<u32>, Buffer>,
    tripled: Vec<TensorType>,
    consultation: Option<experts::Scratch>,
    /// The adapter that the next dispatches are for.
    adapter: AdapterId,
    /// Adaptations' results: by width, by rows, and by which half.
    halves: BTreeMap<(usize, usize, bool), Buffer>,
    /// Outputs for the matrices that a shader has room for and does not use.
    spares: [Buffer; 2],
    program: Program,
}

impl Program {
    pub fn new(
        plan: &Plan,
        capacity: Capacity,
        allocator: &mut Allocator,
        memory: &Memory,
        tables: &Tables,
    ) -> Result<Self> {
        let chosen = allocator.storage("the tokens", capacity.outputs, 4)?;
        let program = Self { dispatches: Vec::new(), chosen, chooses: false, drops_rows: false };
        let partials = attention::allocate_partials(allocator, plan)?;
        let stages = fuse::stages(plan, &|id| memory.weights[id].len() == 1);
        let (shapes, tripled) = (BTreeMap::new(), products::tripled(plan, &stages));
        let spares = [(); 2].map(|()| allocator.buffer("a spare", 0, BufferUsages::STORAGE));
        let mut builder = Builder {
            plan,
            capacity,
            allocator,
            memory,
            tables,
            partials,
            shapes,
            tripled,
            consultation: None,
            adapter: NO_ADAPTER,
            halves: BTreeMap::new(),
            spares,
            program,
        };
        for stage in stages {
            match stage {
                Stage::Embed { table, index, out } => builder.embed(table, index, out),
                Stage::Norm { input, norm, out, added } => builder.norm(input, norm, out, added),
                Stage::Products(products) => builder.products(&products),
                Stage::RotateStore(stage) => builder.rotate_store(&stage),
                Stage::Adapt { input, adaptation, sum } => builder.adapt(input, adaptation, sum),
                Stage::Keep => builder.keep(),
                Stage::Attention { cache, query, scores, out } => {
                    builder.attention(cache, query, scores, out)
                }
                Stage::Elementwise { out, change } => builder.elementwise(out, change),
                Stage::Convolve { state, buffer, taps } => builder.convolve(state, buffer, taps),
                Stage::Recur { state, inputs, rule, out } => builder.recur(state, inputs, rule, out),
                Stage::Experts { input, scores, experts, out } => {
                    builder.experts(input, scores, experts, out)
                }
            }?;
        }
        builder.selection()?;
        Ok(builder.program)
    }
}

/// A shader in the making, with the buffers for its variables.
struct Kernel {
    name: String,
    shader: Shader,
    buffers: Vec<(String, Buffer)>,
    /// Of weights that it reads in full.
    bytes: u64,
}

impl Kernel {
    fn bind(&mut self, variable: impl ToString, buffer: &Buffer) -> &mut Self {
        self.buffers.push((variable.to_string(), buffer.clone()));
        self
    }

    /// Adds the function `activate`.
    fn activation(&mut self, activation: Activation) -> &mut Shader {
        let curve = activation.curve();
        self.shader
            .float("slope", curve.slope)
            .float("height", curve.height)
            .float("linear_term", curve.linear)
            .float("cubic", curve.cubic)
            .float("floor_term", curve.floor)
            .include(ACTIVATION)
    }
}

/// One of the plan's buffers, or one of the GPU's own.
#[derive(Clone)]
struct Rows {
    buffer: Buffer,
    width: usize,
}

impl Rows {
    fn quads(&self) -> usize {
        stride(self.width) / 4
    }
}

impl Builder<'_> {
    fn stride(&self, buffer: BufferId) -> usize {
        stride(self.plan.buffers[buffer])
    }

    fn rows(&self, buffer: BufferId) -> Rows {
        Rows { buffer: self.memory.buffers[buffer].clone(), width: self.plan.buffers[buffer] }
    }

    /// Starts a kernel. One that reduces across threads must define `THREADS`.
    fn kernel(&self, name: impl ToString, reduces: bool, uses_f16: bool) -> Kernel {
        let (mut shader, has_subgroups) = (Shader::default(), self.allocator.device.features.subgroups);
        if uses_f16 {
            shader.line("enable f16;");
        }
        // Browsers need this directive, and naga rejects it.
        if reduces && has_subgroups && cfg!(target_arch = "wasm32") {
            shader.line("enable subgroups;");
        }
        shader.constant("MAX_ROWS", MAX_ROWS).include(BATCH).include(NUMBERS);
        if reduces {
            shader.include(if has_subgroups { SUBGROUPS } else { NO_SUBGROUPS }).include(REDUCE);
        }
        let batch = ("batch".into(), self.tables.rows[usize::from(self.program.drops_rows)].clone());
        let vectors = ("vectors".into(), self.memory.vectors.clone());
        Kernel { name: name.to_string(), shader, buffers: vec![batch, vectors], bytes: 0 }
    }

    fn add(&mut self, kernel: Kernel, grid: impl Fn(Extent) -> [usize; 3] + 'static) -> Result<()> {
        self.add_boxed(kernel, Box::new(grid))
    }

    fn add_boxed(&mut self, kernel: Kernel, grid: Box<dyn Fn(Extent) -> [usize; 3]>) -> Result<()> {
        let Kernel { name, mut shader, mut buffers, bytes } = kernel;
        let shape = self.shapes.entry(shader.finish()).or_insert_with_key(|words| {
            let buffer = self.allocator.buffer(
                "a shape",
                (4 * words.len() as u64).next_multiple_of(16),
                BufferUsages::UNIFORM,
            );
            self.allocator.device.handles.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(words));
            buffer
        });
        buffers.push(("shape".into(), shape.clone()));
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
