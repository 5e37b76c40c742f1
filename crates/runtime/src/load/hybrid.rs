//! Partial GPU offload: a back end that runs the first layers on the CPU and the rest on the GPU.
//!
//! The GPU has the last layers, so that the residual stream is only ever uploaded, and sampling happens where
//! the logits are.
//!
//! In prefill the two overlap. A batch with no outputs counts as finished once the GPU has it, so the CPU starts
//! on the next.

use std::task::{Poll, Waker, ready};

use minnow_engine::{
    Error, ErrorCode, Result,
    backend::{Backend, SamplingSupport, ensure_slot_size},
    batch::Batch,
    kv_cache::CacheSlot,
    plan::Plan,
    sampling::Sample,
    weights::WeightId,
};

pub struct Side {
    backend: Box<dyn Backend>,
    /// Whether this side uses each weight. Tied embeddings are used by both.
    uses_weight: Vec<bool>,
}

impl Side {
    pub fn new(plan: Plan, make: impl FnOnce(Plan) -> Result<Box<dyn Backend>>) -> Result<Self> {
        Ok(Self {
            uses_weight: plan.weights.iter().map(|weight| weight.rows > 0).collect(),
            backend: make(plan)?,
        })
    }
}

pub struct Hybrid {
    cpu: Side,
    gpu: Side,
    /// The batch to submit to the GPU once the CPU has finished its layers.
    pending_batch: Option<Batch>,
    /// Whether the GPU may still be working on a batch that counted as finished.
    is_gpu_behind: bool,
}

impl Hybrid {
    pub fn new(cpu: Side, gpu: Side) -> Self {
        Self { cpu, gpu, pending_batch: None, is_gpu_behind: false }
    }
}

impl Backend for Hybrid {
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()> {
        let mut users = [&mut self.cpu, &mut self.gpu].into_iter().filter(|side| side.uses_weight[weight]);
        users.try_for_each(|side| side.backend.load(weight, first_row, bytes))
    }

    fn submit(&mut self, mut batch: Batch) -> Result<()> {
        self.pending_batch = Some(batch.clone());
        batch.sampling_params.clear();
        self.cpu.backend.submit(batch)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if self.pending_batch.is_some() {
            ready!(self.cpu.backend.poll(waker))?;
        }
        if self.is_gpu_behind {
            let outcome = ready!(self.gpu.backend.poll(waker));
            self.is_gpu_behind = false;
            // That batch's pages may be in the prefix cache by now, and only a lost device empties it.
            outcome.map_err(|error| Error { code: ErrorCode::DeviceLost, ..error })?;
        }
        if let Some(mut batch) = self.pending_batch.take() {
            let has_outputs = batch.rows.iter().any(|row| row.wants_logits);
            batch.inputs = self.cpu.backend.split_outputs();
            self.gpu.backend.submit(batch)?;
            if !has_outputs {
                self.is_gpu_behind = true;
                return Poll::Ready(Ok(()));
            }
        }
        self.gpu.backend.poll(waker)
    }

    fn logits(&mut self, output: usize) -> &mut [f32] {
        self.gpu.backend.logits(output)
    }

    fn sampling_support(&self) -> SamplingSupport {
        self.gpu.backend.sampling_support()
    }

    fn samples(&self) -> &[Sample] {
        self.gpu.backend.samples()
    }

    fn fetch_logits(&mut self) -> Result<()> {
        self.gpu.backend.fetch_logits()
    }

    fn copy_out(&mut self, slots: &[CacheSlot]) -> Result<()> {
        self.pending_batch = None;
        self.is_gpu_behind = false;
        self.cpu.backend.copy_out(slots)?;
        self.gpu.backend.copy_out(slots)
    }

    /// Each copy is the length of the CPU's bytes as a little-endian `u32`, those bytes, and then the GPU's.
    fn copies(&mut self) -> Vec<Vec<u8>> {
        let join =
            |(cpu, gpu): (Vec<u8>, Vec<u8>)| [&(cpu.len() as u32).to_le_bytes()[..], &cpu, &gpu].concat();
        self.cpu.backend.copies().into_iter().zip(self.gpu.backend.copies()).map(join).collect()
    }

    fn copy_in(&mut self, slot: CacheSlot, bytes: &[u8]) -> Result<()> {
        self.pending_batch = None;
        self.is_gpu_behind = false;
        let halves = bytes
            .split_first_chunk()
            .and_then(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize));
        let Some((cpu, gpu)) = halves else { return ensure_slot_size(false) };
        self.cpu.backend.copy_in(slot, cpu)?;
        self.gpu.backend.copy_in(slot, gpu)
    }

    fn cache_bytes(&self) -> u64 {
        self.cpu.backend.cache_bytes() + self.gpu.backend.cache_bytes()
    }
}
