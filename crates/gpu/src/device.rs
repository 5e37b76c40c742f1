//! Opens a GPU adapter, negotiates its optional features and limits, and compiles and caches pipelines.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    sync::{Arc, OnceLock},
};

use minnow_engine::{Result, ensure, error};
use minnow_shaders::{Access, Shader};

/// Matrices and KV caches are split at this size at most. A buffer at the device's very limit can still fail,
/// since browsers pad it.
const MAX_SLICE_BYTES: u64 = 512 << 20;

/// Larger bindings would gain nothing, and their indexes could pass 32 bits.
const MAX_BINDING_BYTES: u64 = 1 << 30;

/// The optional features to use, beyond WebGPU's baseline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    pub subgroups: bool,
    pub f16: bool,
    /// The int8 dot product, `dot4I8Packed` (DP4a).
    pub packed_dot: bool,
    /// Storage bindings over the default limit of 128 MiB.
    pub large_bindings: bool,
}

impl Features {
    pub const ALL: Self = Self { subgroups: true, f16: true, packed_dot: true, large_bindings: true };

    /// These features, without the ones that change the shaders.
    pub(crate) fn baseline(self) -> Self {
        Self { large_bindings: self.large_bindings, ..Self::default() }
    }

    pub fn describe(self) -> String {
        let names = [(self.subgroups, "subgroups"), (self.f16, "f16"), (self.packed_dot, "packed dot")];
        let names: Vec<_> = names.iter().filter(|name| name.0).map(|name| name.1).collect();
        if names.is_empty() { "baseline".into() } else { names.join(", ") }
    }
}

#[derive(Clone)]
pub struct Pipeline {
    pub compiled: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// The wgpu objects that all clones of a [`Device`] share.
pub struct Handles {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The first error that no scope caught. Nothing that the device computes afterwards can be trusted.
    pub uncaptured_error: Arc<OnceLock<String>>,
    pub binding_bytes: u64,
    info: wgpu::AdapterInfo,
    /// Keyed by WGSL source, so layers of the same form share a pipeline.
    pipelines: RefCell<BTreeMap<String, Pipeline>>,
}

impl Drop for Handles {
    /// A browser would otherwise keep its memory until a garbage collection.
    fn drop(&mut self) {
        self.device.destroy();
    }
}

/// An open GPU. Clones share it, and each may restrict its features or its binding size.
#[derive(Clone)]
pub struct Device {
    pub(crate) handles: Rc<Handles>,
    pub features: Features,
    /// A larger matrix or KV cache is split into slices. This is within the device's limit.
    pub binding_bytes: u64,
}

impl Device {
    /// Opens the fastest adapter, with those of the `wanted` features that it has.
    pub async fn open(wanted: Features, allows_software: bool) -> Result<Self> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let preference = wgpu::PowerPreference::from_env().unwrap_or(wgpu::PowerPreference::HighPerformance);
        let options = wgpu::RequestAdapterOptions { power_preference: preference, ..Default::default() };
        let adapter = instance
            .request_adapter(&options)
            .await
            .map_err(|_| error!(BackendUnavailable, "WebGPU found no adapter"))?;
        let info = adapter.get_info();
        ensure!(
            allows_software || info.device_type != wgpu::DeviceType::Cpu,
            BackendUnavailable,
            "the only WebGPU adapter is a software one, which is slower than the CPU"
        );

        let has_packed_dot = instance
            .wgsl_language_features()
            .contains(wgpu::WgslLanguageFeatures::Packed4x8IntegerDotProduct);
        let features = Features {
            subgroups: wanted.subgroups && adapter.features().contains(wgpu::Features::SUBGROUP),
            f16: wanted.f16 && adapter.features().contains(wgpu::Features::SHADER_F16),
            // Metal has no such instruction, and its emulation is slower than floats.
            packed_dot: wanted.packed_dot && has_packed_dot && info.backend != wgpu::Backend::Metal,
            large_bindings: wanted.large_bindings,
        };
        let mut request = wgpu::DeviceDescriptor::default();
        request.required_features.set(wgpu::Features::SUBGROUP, features.subgroups);
        request.required_features.set(wgpu::Features::SHADER_F16, features.f16);
        let limits = &mut request.required_limits;
        if features.large_bindings {
            limits.max_buffer_size = adapter.limits().max_buffer_size.min(MAX_BINDING_BYTES);
            limits.max_storage_buffer_binding_size =
                adapter.limits().max_storage_buffer_binding_size.min(limits.max_buffer_size);
        }
        let binding_bytes = limits.max_storage_buffer_binding_size;
        let (device, queue) = adapter
            .request_device(&request)
            .await
            .map_err(|cause| error!(BackendUnavailable, "WebGPU gave no device ({cause})"))?;

        let uncaptured_error = Arc::new(OnceLock::new());
        let recorded = Arc::clone(&uncaptured_error);
        device.on_uncaptured_error(Arc::new(move |error| drop(recorded.set(error.to_string()))));
        let handles = Rc::new(Handles {
            device,
            queue,
            uncaptured_error,
            binding_bytes,
            info,
            pipelines: RefCell::default(),
        });
        Ok(Self { handles, features, binding_bytes: binding_bytes.min(MAX_SLICE_BYTES) })
    }

    /// This device with the baseline features, and then with each feature set that selects different shaders.
    pub fn variants(&self) -> Vec<Self> {
        let all = self.features;
        let mut sets = vec![all.baseline(), Features { packed_dot: false, ..all }, all];
        sets.dedup();
        sets.into_iter().map(|features| Self { features, ..self.clone() }).collect()
    }

    /// The names of the adapter and of the graphics API. Browsers withhold the adapter's.
    pub fn name(&self) -> String {
        format!("{} on {:?}", self.handles.info.name, self.handles.info.backend)
    }

    pub fn is_software(&self) -> bool {
        self.handles.info.device_type == wgpu::DeviceType::Cpu
    }

    /// Loses the device, as a driver's reset would.
    pub fn destroy(&self) {
        self.handles.device.destroy();
    }

    /// The source of every shader that has been compiled.
    pub fn shaders(&self) -> Vec<String> {
        self.handles.pipelines.borrow().keys().cloned().collect()
    }

    pub(crate) fn pipeline(&self, name: &str, shader: &Shader) -> Pipeline {
        let mut pipelines = self.handles.pipelines.borrow_mut();
        pipelines.entry(shader.text().into()).or_insert_with(|| self.compile(name, shader)).clone()
    }

    fn compile(&self, name: &str, shader: &Shader) -> Pipeline {
        let device = &self.handles.device;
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
        let entries: Vec<_> = (0..).zip(shader.bindings()).map(entry).collect();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let source = wgpu::ShaderSource::Wgsl(shader.text().into());
        let checks =
            wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        #[expect(unsafe_code, reason = "a counter in every loop would keep native drivers from unrolling it")]
        // SAFETY: each loop in the shaders counts up to a constant, or to a number that `BatchInputs` has bounded.
        let module = unsafe {
            device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks)
        };
        let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            })),
            module: &module,
            entry_point: Some("main"),
            // Every shader writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { compiled, layout }
    }
}
