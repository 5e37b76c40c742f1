//! The check behind `minnow parity`: compares every back end on this machine with the scalar reference, on a model's
//! own weights and activations.
//!
//! First each operation runs alone on the reference's inputs, so that errors do not accumulate, and is judged by its
//! relative L2 error. Then the whole model runs, and is judged by the KL divergence of its logits.

use std::{borrow::Cow, mem};

use minnow_cpu::{Cpu, Isa, Pool};
use minnow_engine::{
    Result, Token, arch,
    backend::{Backend, Capacity, GpuJob},
    batch::Batch,
    ensure,
    generation::log_sum_exp,
    kv_cache::KvCacheSize,
    plan::{BufferId, Op, Plan},
    reference::Reference,
    tokenizer::Tokenizer,
    weights::LOAD_ROW_MULTIPLE,
};
use minnow_runtime::GpuFactory;
use serde_json::{Map, Value, json};

use crate::{Progress, gpu, inspect::refuse_speech_model, open::ModelFiles, system::MappedFile};

/// The largest relative L2 error of an output row. A different order of summation causes far less.
const OPERATION_LIMIT: f64 = 1e-4;
/// A back end that quantises activations to int8 is also allowed this multiple of the error that the same rounding
/// causes in the reference.
const ROUNDING_ALLOWANCE: f64 = 1.5;
/// The largest mean KL divergence, in nats. Layers amplify the rounding of activations to int8, which can reach a fifth of this.
const KL_LIMIT: f64 = 0.02;

/// This many tokens at the end run one at a time, to cover the decode kernels.
const DECODE_STEPS: usize = 4;
pub const MAX_TOKENS: usize = 256;

const TEXT: &str = "Minnows are small freshwater fish that live in streams, ponds and lakes. They swim in shoals, \
    which makes it harder for a heron or a pike to pick out any one of them. In spring the males turn red and \
    green, and the females lay their eggs among the gravel, where the water is shallow and runs fast. ";

/// A back end under test, and its results so far.
pub(crate) struct Candidate {
    name: String,
    make: GpuFactory,
    /// Whether it quantises a matmul's activations to int8.
    quantises_activations: bool,
    /// The worst relative error of each kind of operation.
    errors: Map<String, Value>,
    is_within_limits: bool,
}

impl Candidate {
    pub(crate) fn new(name: String, quantises_activations: bool, make: GpuFactory) -> Self {
        Self { name, make, quantises_activations, errors: Map::new(), is_within_limits: true }
    }
}

/// A CPU back end for each instruction set that this machine supports.
fn cpu_candidates(threads: usize) -> Vec<Candidate> {
    let candidate = |isa: Isa| {
        let make: GpuFactory =
            Box::new(move |job| Ok(Box::new(Cpu::new(job.plan, isa, Pool::spawn(threads))?)));
        Candidate::new(format!("cpu: {}", isa.name()), true, make)
    };
    Isa::available().into_iter().map(candidate).collect()
}

/// An operation, with the input values that it had in the reference run.
struct RecordedOp {
    op: Op,
    inputs: Vec<(BufferId, Vec<f32>)>,
}

/// A plan and all that it needs to run: the whole model, or one operation.
struct TestCase<'a> {
    plan: Plan,
    /// For each [`Op::Receive`] of the plan: `[tokens, width]`.
    inputs: Vec<Vec<f32>>,
    weights: &'a [Cow<'a, [u8]>],
    tokens: &'a [Token],
}

impl TestCase<'_> {
    fn load(&self, backend: &mut dyn Backend) -> Result<()> {
        const ROWS: usize = 64 * LOAD_ROW_MULTIPLE;
        for (id, weight) in self.plan.weights.iter().enumerate().filter(|(_, weight)| weight.rows > 0) {
            for (index, rows) in self.weights[id].chunks(ROWS * weight.row_bytes()).enumerate() {
                backend.load(id, index * ROWS, rows)?;
            }
        }
        Ok(())
    }

    fn cache(&self) -> KvCacheSize {
        self.plan.cache_needs().size(self.tokens.len(), 1)
    }

    fn batch(&self, first: usize, count: usize) -> Batch {
        let mut batch = Batch::single_sequence(&self.tokens[first..][..count], first, count, self.cache());
        for input in &self.inputs {
            let width = input.len() / self.tokens.len();
            batch.inputs.push(input[first * width..][..count * width].to_vec());
        }
        batch
    }

    /// Runs a prefill batch and then the decode steps. Returns the plan's output: `[tokens, width]`.
    fn run(&self, backend: &mut dyn Backend) -> Result<Vec<f32>> {
        self.load(backend)?;
        let decoded = if self.plan.cache_needs().needs_whole_sequence { 0 } else { DECODE_STEPS };
        let prompt = self.tokens.len().saturating_sub(decoded).max(1);
        let mut outputs = Vec::new();
        for (first, count) in [(0, prompt)].into_iter().chain((prompt..self.tokens.len()).map(|at| (at, 1))) {
            backend.run(self.batch(first, count))?;
            (0..count).for_each(|output| outputs.extend_from_slice(backend.logits(output)));
        }
        Ok(outputs)
    }

    fn run_on(&self, candidate: &Candidate) -> Result<Vec<f32>> {
        let rows = self.tokens.len();
        let capacity = Capacity { rows, outputs: rows, cache: self.cache(), samples: false };
        let job = GpuJob { plan: self.plan.clone(), capacity, check: None, is_baseline: false };
        self.run(&mut *(candidate.make)(job)?).map_err(|error| error.within(&candidate.name))
    }

    /// A test case of only `steps`, fed with their recorded inputs. Its output is the buffer `logits`.
    fn isolate(&self, steps: &[&RecordedOp], logits: usize) -> Self {
        let ops = steps.iter().map(|step| step.op);
        let (mut needed, inputs): (Vec<_>, _) = steps.iter().flat_map(|step| step.inputs.clone()).unzip();
        let received = needed.iter().enumerate().map(|(index, &out)| Op::Receive { index, out });
        let mut plan = Plan {
            ops: received.chain(ops).collect(),
            logits,
            kept_buffers: Vec::new(),
            ..self.plan.clone()
        };
        needed.push(logits);
        plan.buffers
            .iter_mut()
            .enumerate()
            .filter(|(id, _)| !needed.contains(id))
            .for_each(|(_, width)| *width = 1);
        let caches = mem::take(&mut plan.kv_caches);
        let states = mem::take(&mut plan.states);
        for op in &mut plan.ops {
            if let Op::KvCacheWrite { cache, .. } | Op::Attention { cache, .. } = op {
                plan.kv_caches = vec![caches[mem::take(cache)]];
            } else if let Some(state) = op.state_mut() {
                plan.states = vec![states[mem::take(state)]];
            }
        }
        Self { plan: plan.without_unused_weights(), inputs, ..*self }
    }

    /// The row of the report that `op` counts towards.
    fn name(&self, op: Op) -> String {
        let typed = |name: &str, id: usize| format!("{name} {}", self.plan.weights[id].kind.name());
        match op {
            Op::Embed { table, .. } => typed("embed", table),
            Op::MatMul { weight, .. } => typed("matmul", weight),
            Op::Lora { .. } => "adapter".into(),
            Op::Norm { .. } => "norm".into(),
            Op::Rope { .. } => "rope".into(),
            Op::KvCacheWrite { .. } | Op::Attention { .. } | Op::CrossAttention { .. } => {
                "cache write, attention".into()
            }
            Op::Activate { multiplier: Some(_), .. } => "gated activation".into(),
            Op::Activate { .. } | Op::Scale { .. } | Op::Clamp { .. } => "activation".into(),
            Op::Conv1d { .. } => "convolution".into(),
            Op::GatedDeltaNet { .. } | Op::SelectiveScan { .. } | Op::Wkv7 { .. } => "recurrence".into(),
            Op::Moe { experts, .. } => typed("experts", experts.down),
            Op::Add { .. } => "add".into(),
            Op::Receive { .. } | Op::MergeEmbeddings { .. } | Op::KeepOutputRows => "rows".into(),
        }
    }
}

/// NaN and infinity count as the largest error.
fn finite_or_max(error: f64) -> f64 {
    if error.is_finite() { error } else { f64::MAX }
}

/// `‖found − expected‖ / ‖expected‖`.
fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let squared = |(&x, &y): (&f32, &f32)| [f64::from(x - y).powi(2), f64::from(y).powi(2)];
    let [error, size] =
        found.iter().zip(expected).map(squared).fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
    finite_or_max((error / size.max(f64::MIN_POSITIVE)).sqrt())
}

/// `KL(expected ‖ found)` in nats, from two rows of logits.
fn kl_divergence(found: &[f32], expected: &[f32]) -> f64 {
    let [found_lse, expected_lse] = [found, expected].map(|logits| f64::from(log_sum_exp(logits)));
    let term = |(&x, &y): (&f32, &f32)| {
        let x = f64::from(x) - found_lse;
        let y = f64::from(y) - expected_lse;
        y.exp() * (y - x)
    };
    // Rounding can take it just below zero.
    finite_or_max(found.iter().zip(expected).map(term).sum()).max(0.0)
}

/// Steps through the plan on the reference, and repeats each operation on every candidate. Returns the reference's
/// logits.
fn compare_operations(
    full_model: &TestCase,
    candidates: &mut [Candidate],
    progress: Progress,
) -> Result<Vec<f32>> {
    let mut reference = Reference::new(full_model.plan.clone())?;
    full_model.load(&mut reference)?;
    reference.submit(full_model.batch(0, full_model.tokens.len()))?;
    let mut cache_writes = Vec::new();
    for (index, &op) in full_model.plan.ops.iter().enumerate() {
        progress("Comparing", index as u64, full_model.plan.ops.len() as u64);
        let step =
            RecordedOp { op, inputs: op.reads().into_iter().map(|id| (id, reference.buffer(id))).collect() };
        reference.execute(op);
        // A KV cache write has no output buffer, so it is tested together with the attention that reads it.
        let case = match (op, op.writes()) {
            (Op::Attention { cache, out, .. }, _) => full_model.isolate(&[&cache_writes[cache], &step], out),
            (_, Some(out)) => full_model.isolate(&[&step], out),
            (_, None) => {
                cache_writes.extend(op.writes_cache().then_some(step));
                continue;
            }
        };

        let expected = reference.buffer(case.plan.logits);
        let width = case.plan.vocab_size();
        let worst_row = |found: Vec<f32>| {
            let rows = found.chunks(width).zip(expected.chunks(width));
            rows.map(|(found, expected)| relative_error(found, expected)).fold(0.0, f64::max)
        };
        let mut rounding_error = 0.0;
        if matches!(op, Op::MatMul { .. } | Op::Moe { .. }) {
            let mut rounding = Reference::new(case.plan.clone())?;
            rounding.quantises_activations = true;
            rounding_error = worst_row(case.run(&mut rounding)?);
        }
        for candidate in &mut *candidates {
            let error = worst_row(case.run_on(candidate)?);
            let allowance =
                if candidate.quantises_activations { ROUNDING_ALLOWANCE * rounding_error } else { 0.0 };
            candidate.is_within_limits &= error <= OPERATION_LIMIT + allowance;
            let worst = candidate.errors.entry(full_model.name(op)).or_insert(json!(0.0));
            *worst = error.max(worst.as_f64().unwrap_or(0.0)).into();
        }
    }
    Ok(reference.buffer(full_model.plan.logits))
}

/// Runs the check on `tokens` tokens. The result's `passed` says whether every error is within its limit.
pub fn parity(files: &ModelFiles, tokens: usize, threads: usize, progress: Progress) -> Result<Value> {
    let header = files.header()?;
    let mapped = files.map()?;
    let spec = arch::describe(&header)?;
    refuse_speech_model(files, &spec)?;
    let mut known = Tokenizer::new(&header.metadata)?.encode(TEXT, false);
    known.retain(|&token| (token as usize) < spec.vocab_size);
    let tokens: Vec<_> = known.into_iter().cycle().take(tokens.min(spec.context_length)).collect();
    ensure!(!tokens.is_empty(), CorruptModel, "the model's tokenizer gives no tokens");
    let shards: Vec<_> = mapped.iter().map(MappedFile::bytes).collect();
    let weights: Vec<_> =
        spec.sources.iter().zip(&spec.weights).map(|(source, weight)| source.read(weight, &shards)).collect();
    let full_model =
        TestCase { plan: Plan::new(&spec), inputs: Vec::new(), weights: &weights, tokens: &tokens };
    let mut candidates = cpu_candidates(threads);
    let adapter = gpu::parity_candidates().map(|(adapter, on_gpu)| {
        candidates.extend(on_gpu);
        adapter
    });
    let expected = compare_operations(&full_model, &mut candidates, progress)?;

    let mut results = Vec::new();
    let vocab_size = full_model.plan.vocab_size();
    for candidate in candidates {
        let found = full_model.run_on(&candidate)?;
        let rows = found.chunks(vocab_size).zip(expected.chunks(vocab_size));
        let kld = finite_or_max(
            rows.map(|(found, expected)| kl_divergence(found, expected)).sum::<f64>() / tokens.len() as f64,
        );
        let passed = kld <= KL_LIMIT && candidate.is_within_limits;
        results.push(
            json!({ "name": candidate.name, "operations": candidate.errors, "kld": kld, "passed": passed }),
        );
    }
    Ok(json!({
        "adapter": adapter.as_ref().ok(),
        "gpuSkipped": adapter.as_ref().err().map(|cause| &cause.message),
        "tokens": tokens.len(),
        "limits": { "operation": OPERATION_LIMIT, "rounding": ROUNDING_ALLOWANCE, "kld": KL_LIMIT },
        "passed": results.iter().all(|result| result["passed"] == true),
        "backends": results,
    }))
}
