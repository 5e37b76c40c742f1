//! Estimates a model's memory, and finds the longest context that fits `memoryLimit`.

use minnow_engine::{Result, ensure, plan::Plan};

use crate::LoadOptions;

/// The cap on the context length unless the caller sets one. The KV cache grows to this size as the prefix
/// cache keeps prompts.
pub const DEFAULT_CONTEXT: usize = 4096;

/// A memory limit shortens the default context, but not below this.
const MIN_CONTEXT: usize = 256;

/// An allowance for activation buffers and the vocabulary.
const OVERHEAD_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub context_length: usize,
    /// The total once the KV cache is full.
    pub bytes: u64,
}

impl MemoryPlan {
    /// The context length that the options ask for. `trained` is the longest that the model allows.
    pub fn wanted_context(trained: usize, options: &LoadOptions) -> usize {
        options.context_length.unwrap_or(trained.min(options.default_context.unwrap_or(DEFAULT_CONTEXT)))
    }

    /// `trained` is the longest context that the model allows.
    pub fn new(plan: &Plan, trained: usize, options: &LoadOptions) -> Result<Self> {
        let wanted = Self::wanted_context(trained, options);
        ensure!(
            wanted <= trained,
            InvalidArgument,
            "contextLength is {wanted}, but the model allows at most {trained}"
        );
        let fixed_bytes = plan.loaded_bytes() + OVERHEAD_BYTES;
        let plan_for = |context_length| Self {
            context_length,
            bytes: plan.cache_bytes(context_length, options.concurrency()).saturating_add(fixed_bytes),
        };
        let mut best = plan_for(options.context_length.unwrap_or(wanted.min(MIN_CONTEXT)));
        let limit = options.memory_limit.unwrap_or(u64::MAX);
        ensure!(
            best.bytes <= limit,
            OutOfMemory,
            "the model needs {} MB with a context of {}, but memoryLimit is {} MB; raise it, or use a smaller \
             model or contextLength",
            best.bytes.div_ceil(1_000_000),
            best.context_length,
            limit / 1_000_000
        );
        // Binary search for the longest context that fits.
        for bit in (0..=wanted.ilog2()).rev() {
            let longer = plan_for(wanted.min(best.context_length + (1 << bit)));
            if longer.bytes <= limit {
                best = longer;
            }
        }
        Ok(best)
    }
}
