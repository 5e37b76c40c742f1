//! Estimates a model's speed on the CPU without loading it, from the time of one matmul of each of its types and
//! widths. Matmuls are nearly all of a step.

use std::task::{Poll, Waker};

use minnow_engine::{
    Result,
    backend::Backend,
    batch::Batch,
    plan::{Op, Plan},
    tuning::Speed,
    weights::Weight,
};
use xxhash_rust::xxh3::xxh3_64;

use super::CpuAccess;

/// The most weights in one of the probe's matrices. Wasm memory never shrinks.
const MAX_WEIGHTS: usize = 4 << 20;
const PREFILL_ROWS: usize = 32;
/// Long enough for a clock that ticks in milliseconds.
const SAMPLE_MS: f64 = 10.0;
/// A browser optimises the kernels during the first of these, and the least time counts.
const ROUNDS: usize = 8;

pub struct CpuProbe {
    /// Equal for probes that would measure the same.
    pub key: String,
    cpu: CpuAccess,
    plan: Plan,
    backend: Option<Box<dyn Backend>>,
    /// The model's multiply-adds for a token, in decode and in prefill, as multiples of the probe's.
    scales: [f64; 2],
    /// The least milliseconds for a row of the probe, in decode and in prefill.
    row_ms: [f64; 2],
    rounds: usize,
}

impl CpuProbe {
    pub fn new(model: &Plan, cpu: CpuAccess) -> Self {
        let mut plan = Plan::default();
        let mut work = [0.0; 2];
        let mut has_all_rows = true;
        for op in &model.ops {
            has_all_rows &= *op != Op::KeepOutputRows;
            let share = match op {
                Op::MatMul { .. } => 1.0,
                Op::Moe { experts, .. } => experts.top_k as f64 / experts.count as f64,
                _ => continue,
            };
            for weight in op.weights().map(|id| model.weights[id]).filter(|weight| weight.is_matrix) {
                let weights = share * weight.rows as f64 * weight.columns as f64;
                work[0] += weights;
                work[1] += if has_all_rows { weights } else { 0.0 };
                let probed = Weight { rows: weight.rows.min(MAX_WEIGHTS.div_ceil(weight.columns)), ..weight };
                let is_like =
                    |other: &&mut Weight| (other.kind, other.columns) == (weight.kind, weight.columns);
                match plan.weights.iter_mut().find(is_like) {
                    Some(other) => other.rows = other.rows.max(probed.rows),
                    None => plan.weights.push(probed),
                }
            }
        }
        for (index, weight) in plan.weights.iter().enumerate() {
            let [input, out] = [2 * index, 2 * index + 1];
            plan.buffers.extend([weight.columns, weight.rows]);
            plan.ops.extend([
                Op::Receive { index, out: input },
                Op::MatMul { input, weight: index, bias: None, out },
            ]);
            plan.logits = out;
        }
        let probe_work: f64 = plan.weights.iter().map(|weight| (weight.rows * weight.columns) as f64).sum();
        let sizes = plan.weights.iter().flat_map(|weight| [weight.kind as u64, weight.columns as u64]);
        let bytes: Vec<u8> = sizes.chain(work.map(f64::to_bits)).flat_map(u64::to_le_bytes).collect();
        Self {
            key: format!("{:016x}, {} threads", xxh3_64(&bytes), cpu.threads),
            cpu,
            plan,
            backend: None,
            scales: work.map(|work| work / probe_work),
            row_ms: [f64::INFINITY; 2],
            rounds: 0,
        }
    }

    /// No kernel's time depends on its data, so the weights are zeros.
    fn make_backend(&self) -> Result<Box<dyn Backend>> {
        let mut backend = (self.cpu.make)(self.plan.clone())?;
        for (id, weight) in self.plan.weights.iter().enumerate() {
            backend.load(id, 0, &minnow_engine::try_filled(0, weight.bytes() as usize)?)?;
        }
        Ok(backend)
    }

    /// Takes one round of samples.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<Speed>> {
        let mut backend = self.backend.take().map_or_else(|| self.make_backend(), Ok)?;
        for (row_ms, rows) in self.row_ms.iter_mut().zip([1, PREFILL_ROWS]) {
            let mut batch = Batch::single_sequence(&vec![0; rows], 0, 0, Default::default());
            batch.inputs = self.plan.weights.iter().map(|weight| vec![1.0; rows * weight.columns]).collect();
            let began = (self.cpu.clock)();
            let mut runs = 0;
            let ms = loop {
                backend.run(batch.clone())?;
                runs += 1;
                let ms = (self.cpu.clock)() - began;
                if ms >= SAMPLE_MS {
                    break ms;
                }
            };
            *row_ms = row_ms.min(ms / (runs * rows) as f64);
        }
        self.rounds += 1;
        if self.rounds < ROUNDS {
            self.backend = Some(backend);
            waker.wake_by_ref();
            return Poll::Pending;
        }
        let [decode_ms, prefill_ms] = [0, 1].map(|phase| self.row_ms[phase] * self.scales[phase]);
        Poll::Ready(Ok(Speed { decode_ms, prefill_ms: Some(prefill_ms) }))
    }
}
