//! Compares every back end on this machine with the reference, on a model's own weights and activations.

use std::{borrow::Cow, mem};

use minnow_cpu::{Cpu, Isa, Pool};
use minnow_engine::{
    Result, Token, arch,
    backend::{Backend, Batch, Capacity, GpuJob, LOAD_ROWS},
    ensure,
    generation::log_normaliser,
    pages::CacheSize,
    plan::{BufferId, Op, Plan},
    reference::Reference,
    tokenizer::Tokenizer,
};
use minnow_gpu::Device;
use minnow_runtime::MakeGpu;
use serde_json::{Map, Value, json};

use crate::{Progress, devices::on_gpu, open::ModelFiles, system::MappedFile};

/// Of a row's length. Sums in another order make far less.
const OPERATION_LIMIT: f64 = 1e-4;
/// A back end that rounds a product's inputs to int8 may also have this many times the error of the reference doing so.
const ROUNDING_ALLOWANCE: f64 = 1.5;
/// In nats. Layers amplify the rounding of activations to int8, which can reach a fifth of this.
const DIVERGENCE_LIMIT: f64 = 0.02;

/// The last tokens go one at a time, through the kernels for decode.
const DECODED: usize = 4;
pub const MAX_TOKENS: usize = 256;

const TEXT: &str = "Minnows are small freshwater fish that live in streams, ponds and lakes. They swim in shoals, \
    which makes it harder for a heron or a pike to pick out any one of them. In spring the males turn red and \
    green, and the females lay their eggs among the gravel, where the water is shallow and runs fast. ";

struct Subject {
    name: String,
    make: MakeGpu,
    rounds_activations: bool,
    /// The worst error of each kind of operation.
    errors: Map<String, Value>,
    is_within_limits: bool,
}

fn subjects(gpu: Option<&Device>, threads: usize) -> Vec<Subject> {
    let subject = |name, rounds_activations, make| Subject {
        name,
        make,
        rounds_activations,
        errors: Map::new(),
        is_within_limits: true,
    };
    let cpus = Isa::available().into_iter().map(|isa| {
        let make: MakeGpu = Box::new(move |job| Ok(Box::new(Cpu::new(job.plan, isa, Pool::spawn(threads))?)));
        subject(format!("cpu: {}", isa.name()), true, make)
    });
    let gpus = gpu.into_iter().flat_map(Device::variants).map(|device| {
        subject(format!("gpu: {}", device.features.describe()), device.features.packed_dot, on_gpu(device))
    });
    cpus.chain(gpus).collect()
}

/// An operation, with the values that the reference had for it.
struct Step {
    op: Op,
    inputs: Vec<(BufferId, Vec<f32>)>,
}

/// A plan, with what each of its [`Op::Receive`] gets.
struct Trial<'a> {
    plan: Plan,
    inputs: Vec<Vec<f32>>,
    weights: &'a [Cow<'a, [u8]>],
    tokens: &'a [Token],
}

impl Trial<'_> {
    fn load(&self, backend: &mut dyn Backend) -> Result<()> {
        const ROWS: usize = 64 * LOAD_ROWS;
        for (id, weight) in self.plan.weights.iter().enumerate().filter(|(_, weight)| weight.rows > 0) {
            for (index, rows) in self.weights[id].chunks(ROWS * weight.row_bytes()).enumerate() {
                backend.load(id, index * ROWS, rows)?;
            }
        }
        Ok(())
    }

    fn cache(&self) -> CacheSize {
        self.plan.cache_needs().size(self.tokens.len(), 1)
    }

    fn batch(&self, first: usize, count: usize) -> Batch {
        let mut batch = Batch::alone(&self.tokens[first..][..count], first, count, self.cache());
        for input in &self.inputs {
            let width = input.len() / self.tokens.len();
            batch.inputs.push(input[first * width..][..count * width].to_vec());
        }
        batch
    }

    /// Every token's output.
    fn run(&self, backend: &mut dyn Backend) -> Result<Vec<f32>> {
        self.load(backend)?;
        let decoded = if self.plan.cache_needs().is_whole { 0 } else { DECODED };
        let (prompt, mut outputs) = (self.tokens.len().saturating_sub(decoded).max(1), Vec::new());
        for (first, count) in [(0, prompt)].into_iter().chain((prompt..self.tokens.len()).map(|at| (at, 1))) {
            backend.run(self.batch(first, count))?;
            (0..count).for_each(|output| outputs.extend_from_slice(backend.logits(output)));
        }
        Ok(outputs)
    }

    fn run_on(&self, subject: &Subject) -> Result<Vec<f32>> {
        let rows = self.tokens.len();
        let capacity = Capacity { rows, outputs: rows, cache: self.cache(), chooses: false };
        let job = GpuJob { plan: self.plan.clone(), capacity, check: None, is_baseline: false };
        self.run(&mut *(subject.make)(job)?).map_err(|error| error.within(&subject.name))
    }

    /// The last of `steps` alone.
    fn isolate(&self, steps: &[&Step], logits: usize) -> Self {
        let ops = steps.iter().map(|step| step.op);
        let (mut needed, inputs): (Vec<_>, _) = steps.iter().flat_map(|step| step.inputs.clone()).unzip();
        let received = needed.iter().enumerate().map(|(index, &out)| Op::Receive { index, out });
        let mut plan =
            Plan { ops: received.chain(ops).collect(), logits, kept: Vec::new(), ..self.plan.clone() };
        needed.push(logits);
        plan.buffers
            .iter_mut()
            .enumerate()
            .filter(|(id, _)| !needed.contains(id))
            .for_each(|(_, width)| *width = 1);
        let (caches, states) = (mem::take(&mut plan.caches), mem::take(&mut plan.states));
        for op in &mut plan.ops {
            if let Op::CacheWrite { cache, .. } | Op::Attention { cache, .. } = op {
                plan.caches = vec![caches[mem::take(cache)]];
            } else if let Op::Convolve { state, .. } | Op::Recur { state, .. } = op {
                plan.states = vec![states[mem::take(state)]];
            }
        }
        Self { plan: plan.without_unused_weights(), inputs, ..*self }
    }

    fn name(&self, op: Op) -> String {
        let typed = |name: &str, id: usize| format!("{name} {}", self.plan.weights[id].kind.name());
        match op {
            Op::Embed { table, .. } => typed("embed", table),
            Op::MatMul { weight, .. } => typed("matmul", weight),
            Op::Adapt { .. } => "adapter".into(),
            Op::Norm { .. } => "norm".into(),
            Op::Rope { .. } => "rope".into(),
            Op::CacheWrite { .. } | Op::Attention { .. } => "cache write, attention".into(),
            Op::Activate { times: Some(_), .. } => "gated activation".into(),
            Op::Activate { .. } | Op::Scale { .. } => "activation".into(),
            Op::Convolve { .. } => "convolution".into(),
            Op::Recur { .. } => "recurrence".into(),
            Op::Experts { experts, .. } => typed("experts", experts.down),
            Op::Add { .. } => "add".into(),
            Op::Receive { .. } | Op::KeepOutputRows => "rows".into(),
        }
    }
}

/// Anything that is not a number counts as the largest error.
fn or_worst(error: f64) -> f64 {
    if error.is_finite() { error } else { f64::MAX }
}

fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let squared = |(&x, &y): (&f32, &f32)| [f64::from(x - y).powi(2), f64::from(y).powi(2)];
    let [error, size] =
        found.iter().zip(expected).map(squared).fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
    or_worst((error / size.max(f64::MIN_POSITIVE)).sqrt())
}

fn divergence(found: &[f32], expected: &[f32]) -> f64 {
    let [found_total, expected_total] = [found, expected].map(|logits| f64::from(log_normaliser(logits)));
    let term = |(&x, &y): (&f32, &f32)| {
        let (x, y) = (f64::from(x) - found_total, f64::from(y) - expected_total);
        y.exp() * (y - x)
    };
    // Rounding can take it just below zero.
    or_worst(found.iter().zip(expected).map(term).sum()).max(0.0)
}

/// Runs the reference, and each operation on each subject as it goes. Gives the reference's logits.
fn compare_operations(whole: &Trial, subjects: &mut [Subject], progress: Progress) -> Result<Vec<f32>> {
    let mut reference = Reference::new(whole.plan.clone())?;
    whole.load(&mut reference)?;
    reference.submit(whole.batch(0, whole.tokens.len()))?;
    let mut cache_writes = Vec::new();
    for (index, &op) in whole.plan.ops.iter().enumerate() {
        progress("Comparing", index as u64, whole.plan.ops.len() as u64);
        let step = Step { op, inputs: op.reads().into_iter().map(|id| (id, reference.buffer(id))).collect() };
        reference.execute(op);
        // A cache write shows only in the attention that reads it.
        let trial = match (op, op.writes()) {
            (Op::Attention { cache, out, .. }, _) => whole.isolate(&[&cache_writes[cache], &step], out),
            (_, Some(out)) => whole.isolate(&[&step], out),
            (_, None) => {
                cache_writes.extend(op.remembers().then_some(step));
                continue;
            }
        };

        let (expected, width) = (reference.buffer(trial.plan.logits), trial.plan.vocabulary());
        let worst_row = |found: Vec<f32>| {
            let rows = found.chunks(width).zip(expected.chunks(width));
            rows.map(|(found, expected)| relative_error(found, expected)).fold(0.0, f64::max)
        };
        let mut rounding_error = 0.0;
        if matches!(op, Op::MatMul { .. } | Op::Experts { .. }) {
            let mut rounding = Reference::new(trial.plan.clone())?;
            rounding.rounds_activations = true;
            rounding_error = worst_row(trial.run(&mut rounding)?);
        }
        for subject in &mut *subjects {
            let error = worst_row(trial.run_on(subject)?);
            let allowance =
                if subject.rounds_activations { ROUNDING_ALLOWANCE * rounding_error } else { 0.0 };
            subject.is_within_limits &= error <= OPERATION_LIMIT + allowance;
            let worst = subject.errors.entry(whole.name(op)).or_insert(json!(0.0));
            *worst = error.max(worst.as_f64().unwrap_or(0.0)).into();
        }
    }
    Ok(reference.buffer(whole.plan.logits))
}

/// `gpu` is the device, or why there is none. The result's `passed` says whether every error is within its limit.
pub fn parity(
    files: &ModelFiles,
    gpu: Result<Device>,
    tokens: usize,
    threads: usize,
    progress: Progress,
) -> Result<Value> {
    let (header, mapped) = (files.header()?, files.map()?);
    let spec = arch::describe(&header)?;
    let mut known = Tokenizer::new(&header.metadata)?.encode(TEXT, false);
    known.retain(|&token| (token as usize) < spec.vocabulary);
    let tokens: Vec<_> = known.into_iter().cycle().take(tokens.min(spec.context_length)).collect();
    ensure!(!tokens.is_empty(), CorruptModel, "the model's tokenizer gives no tokens");
    let shards: Vec<_> = mapped.iter().map(MappedFile::bytes).collect();
    let weights: Vec<_> =
        spec.sources.iter().zip(&spec.weights).map(|(source, weight)| source.read(weight, &shards)).collect();
    let whole = Trial { plan: Plan::new(&spec), inputs: Vec::new(), weights: &weights, tokens: &tokens };
    let mut subjects = subjects(gpu.as_ref().ok(), threads);
    let expected = compare_operations(&whole, &mut subjects, progress)?;

    let (mut results, vocabulary) = (Vec::new(), whole.plan.vocabulary());
    for subject in subjects {
        let found = whole.run_on(&subject)?;
        let rows = found.chunks(vocabulary).zip(expected.chunks(vocabulary));
        let kld = or_worst(
            rows.map(|(found, expected)| divergence(found, expected)).sum::<f64>() / tokens.len() as f64,
        );
        let passed = kld <= DIVERGENCE_LIMIT && subject.is_within_limits;
        results.push(
            json!({ "name": subject.name, "operations": subject.errors, "kld": kld, "passed": passed }),
        );
    }
    Ok(json!({
        "adapter": gpu.as_ref().ok().map(Device::name),
        "gpuSkipped": gpu.as_ref().err().map(|cause| &cause.message),
        "tokens": tokens.len(),
        "limits": { "operation": OPERATION_LIMIT, "rounding": ROUNDING_ALLOWANCE, "kld": DIVERGENCE_LIMIT },
        "passed": results.iter().all(|result| result["passed"] == true),
        "backends": results,
    }))
}
