//! Decides which layers run on the GPU, and gives way when it cannot have them.

use minnow_engine::{
    Error, ErrorCode, Result,
    backend::{Backend, Capacity, GpuJob},
    error,
    pages::{CacheNeeds, CacheSize, PAGE_TOKENS},
    plan::Plan,
    scheduler::MAX_PROMPT_ROWS,
    spec::ModelSpec,
};

use crate::{
    BackendChoice, LoadOptions, MemoryPlan,
    hybrid::{Hybrid, Side},
};

pub type MakeCpu = Box<dyn Fn(Plan) -> Result<Box<dyn Backend>>>;
pub type MakeGpu = Box<dyn Fn(GpuJob) -> Result<Box<dyn Backend>>>;

/// What the host can run a plan on.
pub struct Devices {
    pub cpu: MakeCpu,
    /// Or why there is none.
    pub gpu: Result<MakeGpu>,
}

impl Devices {
    pub fn cpu_only(cpu: MakeCpu) -> Self {
        Self { cpu, gpu: Err(error!(BackendUnavailable, "no WebGPU device was opened")) }
    }
}

/// Where a model runs.
#[derive(Clone, Debug)]
pub struct Placement {
    pub layers: usize,
    /// The last ones. The output head goes with them.
    pub gpu_layers: usize,
    pub context_length: usize,
    pub cache: CacheSize,
    /// Why it uses less of the GPU than was wanted.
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

pub struct Placer {
    devices: Devices,
    options: LoadOptions,
    spec: ModelSpec,
    needs: CacheNeeds,
    /// See [`GpuJob::check`].
    check: Option<Plan>,
    /// The most layers that the GPU may yet get, and what lowered that.
    most: usize,
    cause: Option<Error>,
    /// How the faster shaders failed, if they have.
    baseline_cause: Option<Error>,
}

impl Placer {
    pub fn new(devices: Devices, options: LoadOptions, spec: ModelSpec, check: Option<Plan>) -> Result<Self> {
        let most = if options.wants_gpu() {
            options.gpu_layers.unwrap_or(usize::MAX).min(spec.layers.len())
        } else {
            0
        };
        let needs = Plan::new(&spec).cache_needs();
        let mut placer =
            Self { devices, options, spec, needs, check, most, cause: None, baseline_cause: None };
        if let (Err(cause), 1..) = (&placer.devices.gpu, most) {
            placer.retreat(most, cause.clone())?;
        }
        let usable = placer.cut_before(placer.most);
        if usable < placer.most {
            let least = (placer.most..).find(|&layers| placer.cut_before(layers) == layers).unwrap_or(0);
            let cause = error!(
                InvalidArgument,
                "its last {least} layers share their caches, so gpuLayers cannot be {most}"
            );
            if !placer.allows(usable) {
                return Err(cause);
            }
            (placer.most, placer.cause) = (usable, Some(cause));
        }
        Ok(placer)
    }

    /// The most layers, up to `gpu_layers`, that the GPU can have apart from the others.
    fn cut_before(&self, gpu_layers: usize) -> usize {
        (0..=gpu_layers)
            .rev()
            .find(|layers| self.spec.can_cut_at(self.spec.layers.len() - layers))
            .unwrap_or(0)
    }

    /// Takes note that a placement with `gpu_layers` failed. Gives the error back if there is no other to try.
    pub fn retreat(&mut self, gpu_layers: usize, cause: Error) -> Result<()> {
        use ErrorCode::*;
        if gpu_layers == 0 {
            return Err(cause);
        }
        let (most, code) = match cause.code {
            BackendUnavailable | Internal if self.devices.gpu.is_ok() && self.baseline_cause.is_none() => {
                self.baseline_cause = Some(cause);
                return Ok(());
            }
            OutOfMemory => (self.cut_before(gpu_layers * 3 / 4), OutOfMemory),
            BackendUnavailable | DeviceLost | Internal => (0, BackendUnavailable),
            _ => return Err(cause),
        };
        if !self.allows(most) {
            return Err(Error { code, message: format!("{cause}; use the back end \"auto\" or \"cpu\"") });
        }
        (self.most, self.cause) = (most, Some(cause));
        Ok(())
    }

    /// A named back end keeps a layer at least, and all that were asked for.
    fn allows(&self, gpu_layers: usize) -> bool {
        let least = self.options.gpu_layers.unwrap_or(1).min(self.spec.layers.len());
        self.options.backend != BackendChoice::Gpu || gpu_layers >= least
    }

    /// The plans of the CPU and of the GPU.
    fn plans(&self, gpu_layers: usize) -> [Option<Plan>; 2] {
        let (layers, cut) = (self.spec.layers.len(), self.spec.layers.len() - gpu_layers);
        [0..cut, cut..layers].map(|range| (!range.is_empty()).then(|| Plan::of_layers(&self.spec, range)))
    }

    /// The context that `memoryLimit` leaves room for, on each side.
    fn context_length(&self, gpu_layers: usize) -> Result<usize> {
        self.plans(gpu_layers).iter().flatten().try_fold(usize::MAX, |least, plan| {
            Ok(least.min(MemoryPlan::new(plan, self.spec.context_length, &self.options)?.context_length))
        })
    }

    fn choose(&self) -> Result<Placement> {
        let placement = |gpu_layers, context_length, cause: Option<&str>| {
            let place = match gpu_layers {
                0 => "the CPU".into(),
                _ => format!("the GPU for {gpu_layers} of its {} layers", self.spec.layers.len()),
            };
            let plainer = self.baseline_cause.as_ref().filter(|_| gpu_layers > 0);
            let reasons = [
                cause.map(|cause| format!("The model runs on {place}: {cause}.")),
                plainer.map(|cause| format!("The GPU's optional features are not used: {cause}.")),
            ];
            let fallback_reason = reasons.into_iter().flatten().reduce(|first, second| first + " " + &second);
            let cache = self.needs.size(context_length, self.options.concurrency());
            Placement { layers: self.spec.layers.len(), gpu_layers, context_length, cache, fallback_reason }
        };
        match self.context_length(self.most) {
            Ok(context) => {
                Ok(placement(self.most, context, self.cause.as_ref().map(|cause| &cause.message[..])))
            }
            Err(error) => {
                let fewer =
                    (1..self.most).filter(|&layers| self.allows(layers) && self.cut_before(layers) == layers);
                let fitting = fewer.filter_map(|layers| Some((self.context_length(layers).ok()?, layers)));
                let (context, layers) = fitting.max().ok_or(error)?;
                Ok(placement(layers, context, Some("memoryLimit has no room for more")))
            }
        }
    }

    fn make(&self, placement: &Placement) -> Result<Box<dyn Backend>> {
        let (cache, chooses) = (placement.cache, self.spec.pooling().is_none());
        let capacity = if self.needs.is_whole {
            let rows = cache.pages * PAGE_TOKENS;
            Capacity { rows, outputs: rows, cache, chooses }
        } else {
            let outputs = self.options.outputs();
            Capacity { rows: MAX_PROMPT_ROWS + outputs, outputs, cache, chooses }
        };
        let gpu = |plan| {
            self.devices.gpu.as_ref().map_err(Error::clone)?(GpuJob {
                plan,
                capacity,
                check: self.check.clone(),
                is_baseline: self.baseline_cause.is_some(),
            })
        };
        match self.plans(placement.gpu_layers) {
            [Some(front), Some(back)] => {
                let back = Side::new(back, gpu)?;
                Ok(Box::new(Hybrid::new(Side::new(front, &self.devices.cpu)?, back)))
            }
            [None, Some(plan)] => gpu(plan),
            [plan, None] => (self.devices.cpu)(plan.unwrap_or_default()),
        }
    }

    /// Makes a back end, with no weights yet.
    pub fn place(&mut self) -> Result<(Placement, Box<dyn Backend>)> {
        loop {
            let placement = self.choose()?;
            match self.make(&placement) {
                Ok(backend) => return Ok((placement, backend)),
                Err(cause) => self.retreat(placement.gpu_layers, cause)?,
            }
        }
    }
}
