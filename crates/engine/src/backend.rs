//! The interface between the engine, which decides what to compute, and the CPU, GPU and reference back ends,
//! which compute it.

use alloc::vec::Vec;
use core::{
    any::Any,
    task::{Poll, Waker},
};

use crate::{
    Result, bail,
    batch::Batch,
    ensure,
    kv_cache::{CacheSlot, KvCacheSize},
    plan::Plan,
    sampling::Sample,
    weights::WeightId,
};

/// The message of a device loss that only fewer layers on the GPU can prevent.
pub const NO_MEMORY_TO_GROW: &str = "the GPU has too little memory for a longer KV cache";

/// The limits on a batch, for a back end that sizes its buffers at load.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Capacity {
    pub rows: usize,
    /// The limit on rows that want logits, and also on sequences.
    pub outputs: usize,
    pub cache: KvCacheSize,
    /// Whether batches may bring [`Batch::sampling_params`].
    pub samples: bool,
}

/// Everything that the GPU back end needs to start. In a browser it crosses from one wasm module to another.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct GpuJob {
    pub plan: Plan,
    pub capacity: Capacity,
    /// A self-test: a small plan with the same shaders, which must first match the reference back end on
    /// random weights.
    pub check: Option<Plan>,
    /// Whether to do without optional WebGPU features.
    pub is_baseline: bool,
}

/// How much of sampling a back end can do itself. Each level includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum SamplingSupport {
    /// It only returns logits.
    Logits,
    /// It takes [`Batch::sampling_params`].
    Tokens,
    /// It takes [`Batch::is_chained`].
    Chained,
}

/// Runs a [`Plan`]. It owns the weights and the bytes of the KV cache.
pub trait Backend: Any {
    /// Loads whole rows of a weight, as they are in the file. `first_row` is a multiple of
    /// [`LOAD_ROW_MULTIPLE`](crate::weights::LOAD_ROW_MULTIPLE).
    fn load(&mut self, weight: WeightId, first_row: usize, bytes: &[u8]) -> Result<()>;

    /// Starts a batch. Unless it is chained, any that have not finished are abandoned.
    fn submit(&mut self, batch: Batch) -> Result<()>;

    /// Advances the oldest batch by a short piece of work. With no batch, it is ready when the back end can
    /// take more weights. If it is pending, `waker` is woken when another call is worthwhile.
    fn poll(&mut self, waker: &Waker) -> Poll<Result<()>>;

    /// The logits of the finished batch's `output`th row that wanted them.
    fn logits(&mut self, output: usize) -> &mut [f32];

    /// The contents of each of [`Plan::split_outputs`] after the finished batch: `[rows, width]`. Only a back
    /// end that can run the first layers of a split model returns any.
    fn split_outputs(&self) -> Vec<Vec<f32>> {
        Vec::new()
    }

    fn sampling_support(&self) -> SamplingSupport {
        SamplingSupport::Logits
    }

    /// What the back end sampled for each output of the finished batch.
    fn samples(&self) -> &[Sample] {
        &[]
    }

    /// Starts to read back the logits of the finished batch, which it sampled from, while no other is in flight.
    /// Once `poll` is ready, [`logits`](Self::logits) returns them.
    fn fetch_logits(&mut self) -> Result<()> {
        Ok(())
    }

    /// The bytes allocated for the KV cache so far.
    fn cache_bytes(&self) -> u64;

    /// Starts to read slots of the KV cache back, while no batch is in flight. Once `poll` is ready,
    /// [`copies`](Self::copies) returns them.
    fn copy_out(&mut self, _slots: &[CacheSlot]) -> Result<()> {
        bail!(Internal, "this back end cannot save its cache")
    }

    /// The bytes of each slot given to [`copy_out`](Self::copy_out), in the back end's own layout.
    fn copies(&mut self) -> Vec<Vec<u8>> {
        Vec::new()
    }

    /// Fills a slot with a copy from a back end of the same kind and plan, while no batch is in flight.
    fn copy_in(&mut self, _slot: CacheSlot, _bytes: &[u8]) -> Result<()> {
        bail!(Internal, "this back end cannot restore its cache")
    }

    /// Runs a batch to its end, for callers that may block.
    fn run(&mut self, batch: Batch) -> Result<()> {
        self.submit(batch)?;
        block_on(|waker| self.poll(waker))
    }
}

/// Fails with the error for saved bytes that do not fill a slot exactly, unless `size_matches`.
pub fn ensure_slot_size(size_matches: bool) -> Result<()> {
    ensure!(size_matches, Integrity, "the saved cache has another layout");
    Ok(())
}

/// Polls until there is a result. Outside a browser, each poll works or waits, so this does not spin.
pub fn block_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    loop {
        if let Poll::Ready(result) = poll(Waker::noop()) {
            return result;
        }
    }
}
