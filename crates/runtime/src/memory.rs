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
    pub cache_bytes_per_token: u64,
    fixed_bytes: u64,
}

impl MemoryPlan {
    /// `trained` is the longest context that the model allows.
    pub fn new(plan: &Plan, trained: usize, options: &LoadOptions) -> Result<Self> {
        let wanted = options.context_length.unwrap_or(trained.min(DEFAULT_CONTEXT));
        ensure!(
            wanted <= trained,
            InvalidArgument,
            "contextLength is {wanted}, but the model allows at most {trained}"
        );
        let least = Self {
            context_length: options.context_length.unwrap_or(wanted.min(LEAST_CONTEXT)),
            cache_bytes_per_token: plan.cache_bytes_per_token(),
            fixed_bytes: plan.weight_bytes() + OVERHEAD_BYTES,
        };
        let limit = options.memory_limit.unwrap_or(u64::MAX);
        ensure!(
            least.bytes() <= limit,
            OutOfMemory,
            "the model needs {} MB with a context of {}, but memoryLimit is {} MB; raise it, or use a smaller \
             model or contextLength",
            least.bytes().div_ceil(1_000_000),
            least.context_length,
            limit / 1_000_000
        );
        let fitting = (limit - least.fixed_bytes) / least.cache_bytes_per_token;
        Ok(Self { context_length: fitting.min(wanted as u64) as usize, ..least })
    }

    /// With the cache full.
    pub fn bytes(&self) -> u64 {
        self.cache_bytes_per_token.saturating_mul(self.context_length as u64).saturating_add(self.fixed_bytes)
    }
}
