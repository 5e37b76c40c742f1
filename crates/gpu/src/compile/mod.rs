//! Compiles shaders to pipelines, and keeps them. A driver can take a large part of a second over each, so they
//! are compiled in the background, several at a time.

#[cfg_attr(target_arch = "wasm32", path = "web.rs")]
#[cfg_attr(not(target_arch = "wasm32"), path = "native.rs")]
mod background;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    task::{Poll, Waker, ready},
};

use minnow_engine::Result;
use minnow_shaders::{Access, Shader};

use self::background::Compilation;

pub struct Pipeline {
    pub compiled: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// The variables to bind, in the order of their numbers.
    pub variables: Vec<String>,
}

/// A shader's module and layouts: all of a pipeline but the driver's compilation.
struct Parts {
    device: wgpu::Device,
    name: String,
    module: wgpu::ShaderModule,
    layout: wgpu::BindGroupLayout,
    variables: Vec<String>,
}

impl Parts {
    fn new(device: &wgpu::Device, name: &str, shader: &Shader) -> Self {
        let source = shader.compose();
        let label = Some(name);
        let entry = |(binding, &(_, access)): (u32, &(String, Access))| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: match access {
                    Access::Uniform => wgpu::BufferBindingType::Uniform,
                    _ => wgpu::BufferBindingType::Storage { read_only: access == Access::Read },
                },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(&source.bindings).map(entry).collect();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let descriptor =
            wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.text.into()) };
        let checks =
            wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        #[expect(unsafe_code, reason = "a counter in every loop would keep native drivers from unrolling it")]
        // SAFETY: each loop in the shaders counts up to a constant, or to a number that `BatchInputs` has bounded.
        let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
        let variables = source.bindings.into_iter().map(|(variable, _)| variable).collect();
        Self { device: device.clone(), name: name.into(), module, layout, variables }
    }

    fn create_pipeline(&self) -> Pipeline {
        let label = Some(&self.name[..]);
        let compiled = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&self.layout)],
                immediate_size: 0,
            })),
            module: &self.module,
            entry_point: Some("main"),
            // Every shader writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { compiled, layout: self.layout.clone(), variables: self.variables.clone() }
    }
}

enum State {
    Compiling(Compilation),
    Done(Result<Rc<Pipeline>>),
}

/// A device's pipelines. Layers of the same form share one.
#[derive(Default)]
pub struct Pipelines(RefCell<BTreeMap<Shader, State>>);

impl Pipelines {
    /// Starts to compile a shader in the background, unless that has been done.
    pub fn start(&self, device: &wgpu::Device, name: &str, shader: &Shader) {
        let mut states = self.0.borrow_mut();
        if !states.contains_key(shader) {
            states.insert(shader.clone(), State::Compiling(Compilation::start(device, name, shader)));
        }
    }

    /// Ready once a shader that was [started](Self::start) has compiled.
    pub fn poll(&self, shader: &Shader, waker: &Waker) -> Poll<Result<()>> {
        let mut states = self.0.borrow_mut();
        let Some(state) = states.get_mut(shader) else { return Poll::Ready(Ok(())) };
        loop {
            match state {
                State::Compiling(compilation) => {
                    *state = State::Done(ready!(compilation.poll(waker)).map(Rc::new))
                }
                State::Done(outcome) => return Poll::Ready(outcome.clone().map(drop)),
            }
        }
    }

    /// A shader's pipeline. Unless it has compiled, it is compiled now, and any error goes to the current scope.
    pub fn get(&self, device: &wgpu::Device, name: &str, shader: &Shader) -> Result<Rc<Pipeline>> {
        let mut states = self.0.borrow_mut();
        if let Some(State::Done(outcome)) = states.get(shader) {
            return outcome.clone();
        }
        let pipeline = Rc::new(Parts::new(device, name, shader).create_pipeline());
        states.insert(shader.clone(), State::Done(Ok(Rc::clone(&pipeline))));
        Ok(pipeline)
    }

    /// Ends the compilations that no one waited for.
    pub fn finish(&self) {
        self.0.take();
    }

    pub fn sources(&self) -> Vec<String> {
        self.0.borrow().keys().map(|shader| shader.compose().text).collect()
    }
}
