//! Tuning before a load: has the GPU choose its kernels, and for the back end "auto" decides whether the GPU is
//! faster than the CPU. The host stores the [`Record`], so that only a model's first load times anything.

mod cpu_probe;
mod record;

use std::task::{Poll, Waker, ready};

use minnow_engine::{
    Result, arch,
    gguf::Header,
    limits::MAX_CHAINED_BATCHES,
    plan::{Op, Plan},
    tuning::{GpuTuner, GpuTuning, Speed, TuningJob},
};
use serde_json::{Value, json};

use self::cpu_probe::CpuProbe;
pub use self::record::Record;
use super::stored_table::without_table;
use crate::{BackendChoice, Clock, CpuFactory, LoadOptions};

pub const TUNING_BUDGET_MS: f64 = 1000.0;

/// The request on which the back ends are compared: a chat turn.
const PROMPT_TOKENS: f64 = 256.0;
const REPLY_TOKENS: f64 = 128.0;

/// The plan that a load with these options would run on the GPU.
pub fn plan_to_tune(header: &Header, options: &LoadOptions) -> Result<Plan> {
    let mut spec = arch::describe(header)?;
    spec.cache_type = options.cache_type;
    Ok(without_table(Plan::new(&spec), spec.input.per_layer.map(|per_layer| per_layer.table)))
}

/// What a load needs from the host, to time the CPU.
pub struct CpuAccess {
    pub make: CpuFactory,
    pub threads: usize,
    pub clock: Clock,
}

pub struct TuningOutcome {
    /// With what was found.
    pub record: Record,
    /// Whether that is new, and so worth storing.
    pub has_changed: bool,
    /// `info.tuning` of the npm package.
    pub report: Value,
    /// Why the model should run on the CPU, if that is faster.
    pub cpu_reason: Option<String>,
    /// If so, a new device should be opened and tuned, with this record.
    pub is_device_lost: bool,
}

pub struct Autotune {
    record: Record,
    tuner: Box<dyn GpuTuner>,
    gpu: Option<GpuTuning>,
    /// Present if the back ends are to be compared.
    probe: Option<CpuProbe>,
    /// The rows that the request prefills: for a speech model, those of a window of audio.
    prompt_tokens: f64,
    /// The tokens that the request decodes: none for an embedding model.
    reply_tokens: f64,
    /// How many decode steps share one wait for the GPU.
    chain_length: f64,
}

impl Autotune {
    pub fn new(
        plan: Plan,
        options: &LoadOptions,
        record: Record,
        budget_ms: f64,
        cpu: CpuAccess,
        start: impl FnOnce(TuningJob) -> Result<Box<dyn GpuTuner>>,
    ) -> Result<Self> {
        // Naming the GPU, or its layers, is a choice that no measurement overrides.
        let compares = options.backend == BackendChoice::Auto && options.gpu_layers.is_none();
        // The host reads back each draft token, and each token whose row it must fetch, before the next is computed.
        // It also samples a speech model's tokens itself.
        let can_chain = !options.is_draft
            && plan.cross_kv_ops == 0
            && !plan.ops.iter().any(|op| matches!(op, Op::Receive { .. }));
        Ok(Self {
            probe: compares.then(|| CpuProbe::new(&plan, cpu)),
            prompt_tokens: PROMPT_TOKENS.max(plan.cache_needs().encoder_positions as f64),
            reply_tokens: if plan.cache_needs().needs_whole_sequence { 0.0 } else { REPLY_TOKENS },
            chain_length: if can_chain { MAX_CHAINED_BATCHES as f64 } else { 1.0 },
            tuner: start(TuningJob {
                plan,
                kernels: record.kernels.clone(),
                readback_ms: record.readback_ms,
                budget_ms,
            })?,
            record,
            gpu: None,
        })
    }

    /// See [`GpuTuner::hurry`].
    pub fn hurry(&mut self) {
        self.tuner.hurry();
    }

    /// Does a short piece of work.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<TuningOutcome>> {
        if self.gpu.is_none() {
            self.gpu = Some(ready!(self.tuner.poll(waker))?);
        }
        let is_comparable = self.gpu.as_ref().is_some_and(|gpu| gpu.speed.is_some() && !gpu.is_device_lost);
        let mut has_timed_cpu = false;
        let mut cpu = None;
        // The CPU is timed last, so that neither disturbs the other.
        if let Some(probe) = self.probe.as_mut().filter(|_| is_comparable) {
            cpu = self.record.cpu_speeds.iter().find(|(key, _)| *key == probe.key).map(|(_, speed)| *speed);
            if cpu.is_none() {
                // A CPU that has no memory even for this is no alternative.
                cpu = ready!(probe.poll(waker)).ok();
                self.record.cpu_speeds.extend(cpu.map(|speed| (probe.key.clone(), speed)));
                has_timed_cpu = true;
            }
        }
        let gpu = self.gpu.take().unwrap_or_default();
        Poll::Ready(Ok(self.conclude(gpu, cpu, has_timed_cpu)))
    }

    /// The GPU's speed as a caller sees it, with its waits for results.
    fn with_readbacks(&self, speed: Speed, readback_ms: f64) -> Speed {
        Speed {
            // While the host waits for one step, the rest of its chain keeps the GPU busy.
            decode_ms: speed.decode_ms.max((speed.decode_ms + readback_ms) / self.chain_length),
            prefill_ms: speed.prefill_ms.map(|ms| ms + readback_ms / PROMPT_TOKENS),
        }
    }

    fn is_cpu_faster(&self, cpu: Speed, gpu: Speed) -> bool {
        let Some((cpu_prefill_ms, gpu_prefill_ms)) = cpu.prefill_ms.zip(gpu.prefill_ms) else {
            return cpu.decode_ms < gpu.decode_ms;
        };
        let request_ms =
            |prefill_ms, decode_ms| self.prompt_tokens * prefill_ms + self.reply_tokens * decode_ms;
        request_ms(cpu_prefill_ms, cpu.decode_ms) < request_ms(gpu_prefill_ms, gpu.decode_ms)
    }

    fn conclude(&mut self, found: GpuTuning, cpu: Option<Speed>, has_timed_cpu: bool) -> TuningOutcome {
        let gpu = found.speed.map(|speed| self.with_readbacks(speed, found.readback_ms));
        let losing = cpu.zip(gpu).filter(|&(cpu, gpu)| self.is_cpu_faster(cpu, gpu));
        let kernels = found.chosen.iter().map(|&(index, chosen)| {
            let mut kernel = record::kernel_to_json(&found.kernels[index]);
            kernel["chosen"] = chosen.into();
            kernel
        });
        let mut report = json!({
            "isStored": found.tuning_ms.is_none(),
            "ms": found.tuning_ms.unwrap_or(0.0),
            "readbackMs": found.readback_ms,
            "kernels": kernels.collect::<Value>(),
        });
        for (name, speed) in [("gpu", gpu), ("cpu", cpu)] {
            speed.inspect(|speed| report[name] = rates(speed));
        }
        if cpu.is_some() {
            report["faster"] = if losing.is_some() { "cpu" } else { "webgpu" }.into();
        }
        TuningOutcome {
            has_changed: has_timed_cpu || found.tuning_ms.is_some(),
            report,
            cpu_reason: losing.map(|_| "it was timed, and is faster than this GPU".into()),
            is_device_lost: found.is_device_lost,
            record: Record { kernels: found.kernels, readback_ms: found.readback_ms, ..self.record.clone() },
        }
    }
}

fn rates(speed: &Speed) -> Value {
    let mut rates = json!({ "decodeTokensPerSecond": 1000.0 / speed.decode_ms });
    speed.prefill_ms.inspect(|ms| rates["prefillTokensPerSecond"] = (1000.0 / ms).into());
    rates
}
