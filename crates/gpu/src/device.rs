//! Opens a GPU adapter, and negotiates its optional features and limits.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::{Arc, OnceLock},
};

use minnow_engine::{Result, ensure, error, tuning::KernelTuning};

use crate::{
    candidates::{Forced, Form, Target},
    compile::Pipelines,
};

/// Matrices and KV caches are split at this size at most. A buffer at the device's very limit can still fail,
/// since browsers pad it.
const MAX_SLICE_BYTES: u64 = 512 << 20;

/// Larger bindings would gain nothing, and their indexes could pass 32 bits.
const MAX_BINDING_BYTES: u64 = 1 << 30;

/// The page needs the GPU to draw, and a watchdog resets it after two seconds, but a submission cannot be
/// interrupted.
const SUBMISSION_MS: f64 = 50.0;

/// The multiply-adds in a millisecond that a weak integrated GPU manages.
const UNTUNED_RATE: f64 = 5e7;

/// The optional features to use, beyond WebGPU's baseline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    pub subgroups: bool,
    /// The int8 dot product, `dot4I8Packed` (DP4a).
    pub packed_dot: bool,
    /// Storage bindings over the default limit of 128 MiB.
    pub large_bindings: bool,
}

impl Features {
    pub const ALL: Self = Self { subgroups: true, packed_dot: true, large_bindings: true };

    /// These features, without the ones that change the shaders.
    pub(crate) fn baseline(self) -> Self {
        Self { large_bindings: self.large_bindings, ..Self::default() }
    }

    pub fn describe(self) -> String {
        let names = [(self.subgroups, "subgroups"), (self.packed_dot, "packed dot")];
        let names: Vec<_> = names.iter().filter(|name| name.0).map(|name| name.1).collect();
        if names.is_empty() { "baseline".into() } else { names.join(", ") }
    }
}

/// The wgpu objects that all clones of a [`Device`] share.
pub struct Handles {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The first error that no scope caught. Nothing that the device computes afterwards can be trusted.
    pub uncaptured_error: Arc<OnceLock<String>>,
    pub binding_bytes: u64,
    info: wgpu::AdapterInfo,
    pub pipelines: Pipelines,
    /// What the tuner has found.
    pub tuning: RefCell<Rc<[KernelTuning]>>,
    /// The multiply-adds in a millisecond of decode, and of prefill.
    pub rates: Cell<[f64; 2]>,
}

impl Drop for Handles {
    /// A browser would otherwise keep its memory until a garbage collection.
    fn drop(&mut self) {
        self.pipelines.finish();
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
    /// About how long one submission may take.
    pub submission_ms: f64,
    forced: Option<Form>,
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
            // Metal has no such instruction, and its emulation is slower than floats.
            packed_dot: wanted.packed_dot && has_packed_dot && info.backend != wgpu::Backend::Metal,
            large_bindings: wanted.large_bindings,
        };
        let mut request = wgpu::DeviceDescriptor::default();
        request.required_features.set(wgpu::Features::SUBGROUP, features.subgroups);
        request.required_features |= adapter.features() & wgpu::Features::TIMESTAMP_QUERY;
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
            pipelines: Pipelines::default(),
            tuning: RefCell::default(),
            rates: Cell::new([UNTUNED_RATE; 2]),
        });
        let binding_bytes = binding_bytes.min(MAX_SLICE_BYTES);
        Ok(Self { handles, features, binding_bytes, submission_ms: SUBMISSION_MS, forced: None })
    }

    /// This device with the baseline features, and then with all of them and each form of matmul in turn.
    pub fn variants(&self) -> Vec<Self> {
        let forms = [Form::Float, Form::Int8, Form::Uint8];
        let forms = forms.into_iter().filter(|form| self.features.packed_dot || !form.is_packed());
        let baseline = Self { features: self.features.baseline(), ..self.clone() };
        [baseline].into_iter().chain(forms.map(|form| Self { forced: Some(form), ..self.clone() })).collect()
    }

    /// Says which of the [`variants`](Self::variants) this is.
    pub fn variant_name(&self) -> String {
        self.forced.map_or_else(|| self.features.describe(), |form| form.to_string())
    }

    /// Whether this variant quantises the activations of every quantised matmul to int8.
    pub fn quantises_activations(&self) -> bool {
        self.forced.is_some_and(Form::is_packed)
    }

    /// Makes submissions shorter after so many devices were lost, in case a watchdog reset them.
    #[must_use]
    pub fn after_losses(self, losses: u32) -> Self {
        Self { submission_ms: SUBMISSION_MS / f64::from(1 << (2 * losses.min(3))), ..self }
    }

    pub(crate) fn target(&self) -> Target {
        Target {
            features: self.features,
            binding_bytes: self.handles.binding_bytes,
            slice_bytes: self.binding_bytes,
            tuning: Rc::clone(&self.handles.tuning.borrow()),
            forced: self.forced.map(Forced::Form),
        }
    }

    /// What stored tuning depends on: the adapter and its driver, which browsers withhold, and this build.
    pub fn identity(&self) -> String {
        let wgpu::AdapterInfo { vendor, device, driver, driver_info, .. } = &self.handles.info;
        let build = format_args!("{} {:016x}", env!("CARGO_PKG_VERSION"), minnow_shaders::DIGEST);
        format!(
            "{} {vendor:x}:{device:x} {driver} {driver_info}, {}, build {build}",
            self.name(),
            self.features.describe()
        )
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
        self.handles.pipelines.sources()
    }
}
