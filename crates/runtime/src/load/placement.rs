//! GPU offload: decides how many layers run on the GPU, and falls back when that fails.
//!
//! A failure in the shaders is retried without the GPU's optional features. Running out of memory is retried
//! with three quarters of the layers. Any other failure of the GPU moves the whole model to the CPU.

use std::rc::Rc;

use minnow_engine::{
    Error, ErrorCode, Result,
    backend::{Backend, Capacity, GpuJob, NO_MEMORY_TO_GROW},
    error,
    kv_cache::{KvCacheNeeds, KvCacheSize, PAGE_TOKENS},
    limits::MAX_PREFILL_ROWS,
    plan::Plan,
    spec::ModelSpec,
    weights::WeightId,
    whisper::AudioEncoder,
};

use super::{
    hybrid::{Hybrid, Side},
    memory::MemoryBudget,
    stored_table::{StoredTable, without_table},
    whisper,
};
use crate::{BackendChoice, LoadOptions, RowReaderFactory, TableLocation};

pub type CpuFactory = Box<dyn Fn(Plan) -> Result<Box<dyn Backend>>>;
pub type GpuFactory = Box<dyn Fn(GpuJob) -> Result<Box<dyn Backend>>>;

/// What the host can run a plan on.
pub struct Devices {
    pub cpu: CpuFactory,
    /// An error says why there is no GPU.
    pub gpu: Result<GpuFactory>,
}

impl Devices {
    pub fn cpu_only(cpu: CpuFactory) -> Self {
        Self { cpu, gpu: Err(error!(BackendUnavailable, "no WebGPU device was opened")) }
    }
}

/// What else a host offers to a load.
#[derive(Default)]
pub struct Host {
    /// The device's memory, which the default context and concurrency are chosen to suit.
    pub memory_bytes: Option<u64>,
    /// Reads the model's files after the load. Without it, a per-layer embedding table is held in memory.
    pub row_reader: Option<RowReaderFactory>,
    /// Whether it may [load a projector](crate::ProjectorLoader) later, so that the plan must take embeddings.
    pub has_projector: bool,
}

/// Where a model runs.
#[derive(Clone, Debug)]
pub struct Placement {
    pub layers: usize,
    /// How many layers, counted from the last, run on the GPU. The LM head goes with them.
    pub gpu_layers: usize,
    pub context_length: usize,
    /// How many sequences run at once.
    pub concurrency: usize,
    pub cache: KvCacheSize,
    /// An estimate for the CPU and the GPU together, once the KV cache is full.
    pub memory_bytes: u64,
    /// Why less of the GPU is used than was asked for.
    pub fallback_reason: Option<String>,
}

impl Placement {
    pub fn name(&self) -> &'static str {
        match self.gpu_layers {
            0 => "cpu",
            layers if layers == self.layers => "webgpu",
            _ => "hybrid",
        }
    }
}

/// A model's back ends, with no weights yet.
pub struct Placed {
    pub placement: Placement,
    pub backend: Box<dyn Backend>,
    pub audio_encoder: Option<Box<AudioEncoder>>,
}

/// Chooses a placement, and remembers which ones have failed.
pub struct Placer {
    devices: Devices,
    options: LoadOptions,
    spec: Rc<ModelSpec>,
    budget: MemoryBudget,
    /// The table that stays in the file, and how to read it.
    stored_table: Option<(WeightId, RowReaderFactory)>,
    cache_needs: KvCacheNeeds,
    /// See [`GpuJob::check`].
    check: Option<Plan>,
    /// The most layers that may still be offloaded, and the failure that lowered that number.
    max_gpu_layers: usize,
    cause: Option<Error>,
    /// The failure of the shaders that use optional GPU features, if they have failed.
    baseline_cause: Option<Error>,
}

impl Placer {
    pub fn new(
        devices: Devices,
        host: Host,
        options: LoadOptions,
        spec: Rc<ModelSpec>,
        check: Option<Plan>,
    ) -> Result<Self> {
        let max_gpu_layers = if options.wants_gpu() {
            options.gpu_layers.unwrap_or(usize::MAX).min(spec.layers.len())
        } else {
            0
        };
        let plan = Plan::new(&spec);
        let mut placer = Self {
            budget: MemoryBudget::new(&spec, &plan, &options, host.memory_bytes)?,
            stored_table: spec.input.per_layer.map(|per_layer| per_layer.table).zip(host.row_reader),
            devices,
            options,
            spec,
            cache_needs: plan.cache_needs(),
            check,
            max_gpu_layers,
            cause: None,
            baseline_cause: None,
        };
        if let (Err(cause), 1..) = (&placer.devices.gpu, max_gpu_layers) {
            placer.fall_back(max_gpu_layers, cause.clone())?;
        }
        if let Some(layers) = placer.options.too_many_gpu_layers.filter(|_| placer.max_gpu_layers > 0) {
            // If the options forbid fewer layers, shorter requests can still run.
            drop(placer.fall_back(layers, error!(OutOfMemory, "{NO_MEMORY_TO_GROW}")));
        }
        let usable = placer.offloadable_layers(placer.max_gpu_layers);
        if usable < placer.max_gpu_layers {
            let least = (placer.max_gpu_layers..)
                .find(|&layers| placer.offloadable_layers(layers) == layers)
                .unwrap_or(0);
            let cause = error!(
                InvalidArgument,
                "its last {least} layers share their KV caches, so gpuLayers cannot be {max_gpu_layers}"
            );
            if !placer.allows(usable) {
                return Err(cause);
            }
            placer.max_gpu_layers = usable;
            placer.cause = Some(cause);
        }
        Ok(placer)
    }

    /// The most layers, up to `gpu_layers`, that can be offloaded without separating layers that share a KV
    /// cache.
    fn offloadable_layers(&self, gpu_layers: usize) -> usize {
        (0..=gpu_layers)
            .rev()
            .find(|layers| self.spec.can_split_at(self.spec.layers.len() - layers))
            .unwrap_or(0)
    }

    /// Records that a placement with `gpu_layers` failed. Returns the error if there is no fallback.
    pub fn fall_back(&mut self, gpu_layers: usize, cause: Error) -> Result<()> {
        use ErrorCode::*;
        if gpu_layers == 0 {
            return Err(cause);
        }
        let (max_gpu_layers, code) = match cause.code {
            BackendUnavailable | Internal if self.devices.gpu.is_ok() && self.baseline_cause.is_none() => {
                self.baseline_cause = Some(cause);
                return Ok(());
            }
            OutOfMemory => (self.offloadable_layers(gpu_layers * 3 / 4), OutOfMemory),
            BackendUnavailable | DeviceLost | Internal => (0, BackendUnavailable),
            _ => return Err(cause),
        };
        if !self.allows(max_gpu_layers) {
            return Err(Error { code, message: format!("{cause}; use the back end \"auto\" or \"cpu\"") });
        }
        self.max_gpu_layers = max_gpu_layers;
        self.cause = Some(cause);
        Ok(())
    }

    /// Whether the options allow this many GPU layers. The back end "webgpu" needs all of `gpuLayers`, or
    /// else at least one.
    fn allows(&self, gpu_layers: usize) -> bool {
        let least = self.options.gpu_layers.unwrap_or(1).min(self.spec.layers.len());
        self.options.backend != BackendChoice::Gpu || gpu_layers >= least
    }

    /// The plans of the CPU and of the GPU.
    fn plans(&self, gpu_layers: usize) -> [Option<Plan>; 2] {
        let layers = self.spec.layers.len();
        let cut = self.spec.layers.len() - gpu_layers;
        let table = self.stored_table.as_ref().map(|(table, _)| *table);
        [0..cut, cut..layers].map(|range| {
            (!range.is_empty()).then(|| without_table(Plan::of_layers(&self.spec, range), table))
        })
    }

    /// The longest context that fits both the CPU and the GPU.
    fn context_length(&self, gpu_layers: usize) -> Result<usize> {
        let mut least = usize::MAX;
        for (plan, is_on_cpu) in self.plans(gpu_layers).iter().zip([true, false]) {
            if let Some(plan) = plan {
                least = least.min(self.budget.longest_context(plan, is_on_cpu)?);
            }
        }
        Ok(least)
    }

    fn placement(&self, gpu_layers: usize, context_length: usize, cause: Option<&str>) -> Placement {
        let place = match gpu_layers {
            0 => "the CPU".into(),
            _ => format!("the GPU for {gpu_layers} of its {} layers", self.spec.layers.len()),
        };
        let baseline_cause = self.baseline_cause.as_ref().filter(|_| gpu_layers > 0);
        let reasons = [
            cause.map(|cause| format!("The model runs on {place}: {cause}.")),
            baseline_cause.map(|cause| format!("The GPU's optional features are not used: {cause}.")),
        ];
        let plans = self.plans(gpu_layers);
        let bytes = plans.iter().flatten().map(|plan| self.budget.bytes(plan, context_length));
        Placement {
            layers: self.spec.layers.len(),
            gpu_layers,
            context_length,
            concurrency: self.budget.concurrency,
            cache: self.cache_needs.size(context_length, self.budget.concurrency),
            memory_bytes: bytes.fold(0, u64::saturating_add),
            fallback_reason: reasons.into_iter().flatten().reduce(|first, second| first + " " + &second),
        }
    }

    /// The placement that the options ask for, whether or not it fits.
    pub fn wanted(&self) -> Placement {
        self.placement(self.max_gpu_layers, self.budget.context_length, None)
    }

    /// The placement to try next. It fails only for lack of memory.
    pub fn choose(&self) -> Result<Placement> {
        match self.context_length(self.max_gpu_layers) {
            Ok(context) => Ok(self.placement(
                self.max_gpu_layers,
                context,
                self.cause.as_ref().map(|cause| &cause.message[..]),
            )),
            Err(error) => {
                let fewer = (1..self.max_gpu_layers)
                    .filter(|&layers| self.allows(layers) && self.offloadable_layers(layers) == layers);
                let fitting = fewer.filter_map(|layers| Some((self.context_length(layers).ok()?, layers)));
                let (context, layers) = fitting.max().ok_or(error)?;
                Ok(self.placement(layers, context, Some("memoryLimit has no room for more")))
            }
        }
    }

    fn create_backend(&self, placement: &Placement) -> Result<Box<dyn Backend>> {
        let cache = placement.cache;
        let samples = self.spec.pooling().is_none();
        let capacity = if self.cache_needs.needs_whole_sequence {
            let rows = cache.pages * PAGE_TOKENS;
            Capacity { rows, outputs: rows, cache, samples }
        } else {
            let outputs = self.options.outputs();
            Capacity { rows: MAX_PREFILL_ROWS + outputs, outputs, cache, samples }
        };
        let gpu = |plan| {
            self.devices.gpu.as_ref().map_err(Error::clone)?(GpuJob {
                plan,
                capacity,
                check: self.check.clone(),
                is_baseline: self.baseline_cause.is_some(),
            })
        };
        let backend: Box<dyn Backend> = match self.plans(placement.gpu_layers) {
            [Some(cpu_plan), Some(gpu_plan)] => {
                let back = Side::new(gpu_plan, gpu)?;
                Box::new(Hybrid::new(Side::new(cpu_plan, &self.devices.cpu)?, back))
            }
            [None, Some(plan)] => gpu(plan)?,
            [plan, None] => (self.devices.cpu)(plan.unwrap_or_default())?,
        };
        let Some((id, open)) = &self.stored_table else { return Ok(backend) };
        let (table, source) = (self.spec.weights[*id], &self.spec.sources[*id]);
        let reader = open(TableLocation {
            shard: source.shard,
            offset: source.offset,
            row_bytes: table.row_bytes(),
            rows: table.rows,
        })?;
        Ok(Box::new(StoredTable::new(backend, *id, table, reader)?))
    }

    /// A speech model's encoder does most of its work, so it runs on the GPU if any layer does.
    fn create_encoder(&self, placement: &Placement) -> Result<Option<Box<AudioEncoder>>> {
        let Some(encoder) = &self.spec.audio_encoder else { return Ok(None) };
        let gpu = self.devices.gpu.as_ref().ok().filter(|_| placement.gpu_layers > 0);
        whisper::create_encoder(&self.spec, encoder, &self.devices.cpu, gpu, self.baseline_cause.is_some())
            .map(Some)
    }

    pub fn place(&mut self) -> Result<Placed> {
        loop {
            let placement = self.choose()?;
            match self
                .create_backend(&placement)
                .and_then(|backend| Ok((backend, self.create_encoder(&placement)?)))
            {
                Ok((backend, audio_encoder)) => return Ok(Placed { placement, backend, audio_encoder }),
                Err(cause) => self.fall_back(placement.gpu_layers, cause)?,
            }
        }
    }
}
