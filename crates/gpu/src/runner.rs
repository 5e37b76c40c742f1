//! A program on a device: its buffers, and the pipeline and bind group of each dispatch.

use std::{
    rc::Rc,
    task::{Poll, Waker, ready},
};

use bytemuck::cast_slice;
use minnow_engine::{Result, batch::Batch, error};

use crate::{
    Device,
    buffers::Buffers,
    compile::Pipeline,
    inputs::{BatchSize, EncodedBatch},
    kernels::{Kernel, Program},
};

impl Device {
    /// Starts to compile the shaders of some kernels in the background.
    pub(crate) fn start_compiling<'a>(&self, kernels: impl Iterator<Item = &'a Kernel>) {
        kernels.for_each(|kernel| {
            self.handles.pipelines.start(&self.handles.device, &kernel.shader_name, &kernel.shader)
        });
    }

    /// Ready once the shaders of some kernels have compiled.
    pub(crate) fn poll_compiled<'a>(
        &self,
        kernels: impl Iterator<Item = &'a Kernel> + Clone,
        waker: &Waker,
    ) -> Poll<Result<()>> {
        self.start_compiling(kernels.clone());
        for kernel in kernels {
            ready!(self.handles.pipelines.poll(&kernel.shader, waker))?;
        }
        Poll::Ready(Ok(()))
    }
}

pub struct Runner {
    pub device: Device,
    pub program: Program,
    pub buffers: Buffers,
    /// For each dispatch, once it has been bound.
    bound: Vec<Option<(Rc<Pipeline>, wgpu::BindGroup)>>,
    /// The last batch's size: with all its rows, and with only those that need logits.
    pub batch_sizes: [BatchSize; 2],
}

impl Runner {
    /// It keeps those of `buffers` that the program can use.
    pub fn new(device: &Device, program: Program, buffers: Buffers) -> Self {
        let mut runner = Self {
            device: device.clone(),
            program,
            buffers,
            bound: Vec::new(),
            batch_sizes: Default::default(),
        };
        runner.update_buffers();
        runner
    }

    /// Replaces the buffers that have grown. Every dispatch is then bound again.
    pub fn update_buffers(&mut self) {
        self.buffers.update(&self.device, &self.program.allocator);
        self.bound = vec![None; self.program.dispatches.len()];
    }

    /// Makes room for a batch. Returns whether [`update_buffers`](Self::update_buffers) is needed.
    pub fn reserve(&mut self, batch: &Batch, encoded: &EncodedBatch) -> Result<bool> {
        let Program { allocator, memory, .. } = &mut self.program;
        let mut has_grown = memory.reserve_cache(allocator, batch.required_cache_size())?;
        for (buffer, words) in &encoded.writes {
            if 4 * words.len() as u64 > allocator.bytes(*buffer) {
                allocator.reserve(*buffer, 2 * words.len(), 4)?;
                has_grown = true;
            }
        }
        Ok(has_grown)
    }

    pub fn write(&mut self, encoded: &EncodedBatch) {
        for (buffer, words) in &encoded.writes {
            self.device.handles.queue.write_buffer(&self.buffers[*buffer], 0, cast_slice(words));
        }
        self.batch_sizes = encoded.sizes;
    }

    pub fn bind_all(&mut self) -> Result<()> {
        (0..self.bound.len()).try_for_each(|index| self.bind(index))
    }

    fn bind(&mut self, index: usize) -> Result<()> {
        if self.bound[index].is_some() {
            return Ok(());
        }
        let Kernel { shader_name: name, shader, buffers, .. } = &self.program.dispatches[index].kernel;
        let handles = &self.device.handles;
        let pipeline = handles.pipelines.get(&handles.device, name, shader)?;
        let mut entries = Vec::new();
        for (binding, variable) in (0..).zip(&pipeline.variables) {
            let &(_, buffer) = buffers
                .iter()
                .find(|(bound, _)| bound == variable)
                .ok_or_else(|| error!(Internal, "the shader for {name} has nothing bound to {variable}"))?;
            entries
                .push(wgpu::BindGroupEntry { binding, resource: self.buffers[buffer].as_entire_binding() });
        }
        let descriptor =
            wgpu::BindGroupDescriptor { label: Some(name), layout: &pipeline.layout, entries: &entries };
        let bindings = handles.device.create_bind_group(&descriptor);
        self.bound[index] = Some((pipeline, bindings));
        Ok(())
    }

    /// The index and the grid of each dispatch that the last batch needs.
    pub fn steps(&self) -> Vec<(usize, [u32; 3])> {
        let dispatches = self.program.dispatches.iter().enumerate();
        dispatches.filter_map(|(index, dispatch)| Some((index, dispatch.grid(&self.batch_sizes)?))).collect()
    }

    /// Records one compute pass.
    pub fn encode(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        steps: &[(usize, [u32; 3])],
        timestamp_writes: Option<wgpu::ComputePassTimestampWrites>,
    ) -> Result<()> {
        steps.iter().try_for_each(|&(index, _)| self.bind(index))?;
        let mut pass =
            encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        for &(index, [x, y, z]) in steps {
            if let Some((pipeline, bindings)) = &self.bound[index] {
                pass.set_pipeline(&pipeline.compiled);
                pass.set_bind_group(0, bindings, &[]);
                pass.dispatch_workgroups(x, y, z);
            }
        }
        Ok(())
    }
}
