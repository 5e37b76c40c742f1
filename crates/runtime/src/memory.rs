//! How much memory a model needs, and how long a context that leaves room for.

use minnow_engine::{Result, ensure, plan::Plan};

use crate::LoadOptions;

/// A longer context is had by asking. The cache grows to this size as prompts are kept for reuse.
const DEFAULT_CONTEXT: usize = 4096;

/// A memory limit shortens the default context, but not below this.
const LEAST_CONTEXT: usize = 256;

/// Allowed for buffers and the vocabulary.
const OVERHEAD_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug)]
pub struct MemoryPlan {
    pub context_length: usize,
    /// With the cache full.
    pub bytes: u64,
}

impl MemoryPlan {
    /// The context that the options ask for, of a model that allows `trained`.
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
        let with = |context_length| Self {
            context_length,
            bytes: plan.cache_bytes(context_length, options.concurrency()).saturating_add(fixed_bytes),
        };
        let mut least = with(options.context_length.unwrap_or(wanted.min(LEAST_CONTEXT)));
        let limit = options.memory_limit.unwrap_or(u64::MAX);
        ensure!(
            least.bytes <= limit,
            OutOfMemory,
            "the model needs {} MB with a context of {}, but memoryLimit is {} MB; raise it, or use a smaller \
             model or contextLength",
            least.bytes.div_ceil(1_000_000),
            least.context_length,
            limit / 1_000_000
        );
        // The longest that fits, a bit at a time.
        for bit in (0..=wanted.ilog2()).rev() {
            let longer = with(wanted.min(least.context_length + (1 << bit)));
            if longer.bytes <= limit {
                least = longer;
            }
        }
        Ok(least)
    }
}
