//! Estimates a model's memory, and finds the context that suits the device, `memoryLimit` and the address space.

use minnow_engine::{
    Result, bail, encoder::StagePlan, ensure, plan::Plan, spec::ModelSpec, vision::VisionSpec,
};

use super::whisper;
use crate::{LoadOptions, Placement, max_image_tokens};

/// The cap on the context length unless the caller sets one. The KV cache grows to this size as the prefix
/// cache keeps prompts.
pub const DEFAULT_CONTEXT: usize = 4096;

/// A limit shortens the default context, but not below this.
const MIN_CONTEXT: usize = 256;

/// By default, what a model takes beyond its weights is held to the device's memory divided by this.
const DEVICE_SHARE: u64 = 16;

/// A small device shortens the default context in steps of `MIN_CONTEXT`, but not below this.
const MIN_DEVICE_CONTEXT: usize = 1024;

/// By default, a speech model runs only as many windows at once as have their KV caches in this much.
const WINDOWS_BYTES: u64 = 128 << 20;

/// The least allowance for activation buffers and the vocabulary.
const MIN_OVERHEAD_BYTES: u64 = 32 << 20;

/// For each token of the vocabulary: the tokenizer's tables, the header that they were built from, and the logits.
const TOKEN_BYTES: u64 = 320;

/// The context length that the options ask for. `trained` is the longest that the model allows.
pub fn wanted_context(trained: usize, options: &LoadOptions) -> usize {
    options.context_length.unwrap_or(trained.min(options.default_context.unwrap_or(DEFAULT_CONTEXT)))
}

/// What one load may use.
pub struct MemoryBudget {
    /// The context length if no limit shortens it, and the least that a limit may leave.
    pub context_length: usize,
    min_context: usize,
    /// How many sequences run at once.
    pub concurrency: usize,
    vocabulary_bytes: u64,
    /// What a speech model's encoder takes. It runs where the last layer does.
    encoder_bytes: u64,
    limit: u64,
}

/// The activations of a model that takes a whole sequence in one batch. Any other's batches are short.
fn activation_bytes(plan: &Plan, context_length: usize) -> u64 {
    let rows = if plan.cache_needs().needs_whole_sequence { context_length } else { 0 };
    plan.buffers.iter().map(|&width| 4 * width as u64).sum::<u64>().saturating_mul(rows as u64)
}

impl MemoryBudget {
    /// `plan` has all of the model's layers. `device_bytes` is the device's memory, which affects only defaults.
    pub fn new(
        spec: &ModelSpec,
        plan: &Plan,
        options: &LoadOptions,
        device_bytes: Option<u64>,
    ) -> Result<Self> {
        let trained = spec.context_length;
        let mut context_length = wanted_context(trained, options);
        ensure!(
            context_length <= trained,
            InvalidArgument,
            "contextLength is {context_length}, but the model allows at most {trained}"
        );
        let mut share = device_bytes.map_or(u64::MAX, |bytes| bytes / DEVICE_SHARE);
        let limit = options.memory_limit.unwrap_or(u64::MAX);
        let encoder_bytes =
            spec.audio_encoder.as_ref().map_or(0, |encoder| whisper::encoder_bytes(spec, encoder));
        let is_speech = spec.audio_encoder.is_some();
        if is_speech {
            let fixed = plan.loaded_bytes().saturating_add(encoder_bytes).saturating_add(MIN_OVERHEAD_BYTES);
            share = share.min(WINDOWS_BYTES).min(limit.saturating_sub(fixed));
        }
        // Recurrent states take the same room at any context length, and a window of audio needs all of its context,
        // so only running fewer sequences saves any.
        let fixed_context = if is_speech { context_length } else { 0 };
        let mut concurrency = options.concurrency();
        while options.max_concurrent.is_none()
            && concurrency > 1
            && plan.cache_bytes(fixed_context, concurrency) > share
        {
            concurrency -= 1;
        }
        if options.context_length.or(options.default_context).is_none() && !is_speech {
            let bytes = |context| {
                plan.cache_bytes(context, concurrency).saturating_add(activation_bytes(plan, context))
            };
            // A model with no KV cache gains nothing from a shorter context.
            let allowed = share.max(bytes(MIN_DEVICE_CONTEXT));
            while bytes(context_length) > allowed {
                context_length = (context_length - 1) / MIN_CONTEXT * MIN_CONTEXT;
            }
        }
        Ok(Self {
            context_length,
            min_context: options.context_length.unwrap_or(context_length.min(MIN_CONTEXT).max(fixed_context)),
            concurrency,
            vocabulary_bytes: TOKEN_BYTES * spec.vocab_size as u64,
            encoder_bytes,
            limit,
        })
    }

    /// What a back end takes for a plan once its KV cache is full.
    pub fn bytes(&self, plan: &Plan, context_length: usize) -> u64 {
        let overhead = activation_bytes(plan, context_length).saturating_add(self.vocabulary_bytes);
        plan.cache_bytes(context_length, self.concurrency)
            .saturating_add(plan.loaded_bytes())
            .saturating_add(if plan.split_outputs.is_empty() { self.encoder_bytes } else { 0 })
            .saturating_add(overhead.max(MIN_OVERHEAD_BYTES))
    }

    /// The longest context with which a plan fits. The CPU's must also fit the address space.
    pub fn longest_context(&self, plan: &Plan, is_on_cpu: bool) -> Result<usize> {
        let mut best = self.min_context;
        let least_bytes = self.bytes(plan, best);
        let needs =
            format!("the model needs {} MB with a context of {best}", least_bytes.div_ceil(1_000_000));
        ensure!(
            least_bytes <= self.limit,
            OutOfMemory,
            "{needs}, but memoryLimit is {} MB; raise it, or use a smaller model or contextLength",
            self.limit / 1_000_000
        );
        let addressable = if is_on_cpu { usize::MAX as u64 } else { u64::MAX };
        ensure!(
            least_bytes <= addressable
                && plan.weights.iter().all(|weight| weight.loaded_bytes() <= addressable / 2),
            OutOfMemory,
            "{needs}, but WebAssembly can address only 4 GiB, and 2 GiB for one matrix; use the GPU, or a smaller \
             model or contextLength"
        );
        // Binary search for the longest context that fits.
        for bit in (0..=self.context_length.ilog2()).rev() {
            let longer = self.context_length.min(best + (1 << bit));
            if self.bytes(plan, longer) <= self.limit.min(addressable) {
                best = longer;
            }
        }
        Ok(best)
    }
}

/// What a stage of an encoder takes beside its weights.
pub(super) fn working_bytes(StagePlan { plan, rows }: &StagePlan) -> u64 {
    plan.cache_bytes(*rows, 1).saturating_add(activation_bytes(plan, *rows))
}

/// What a projector's encoder takes for its largest tile. The allowance is for the copies that the host keeps.
pub fn projector_bytes(spec: &VisionSpec, model: &Placement) -> u64 {
    let stages = spec.stage_plans(max_image_tokens(model.context_length));
    stages.iter().map(working_bytes).fold(spec.loaded_bytes() + MIN_OVERHEAD_BYTES, u64::saturating_add)
}

/// `memoryLimit` applies to a projector separately, as to a draft model. The address space is shared with the model.
pub fn ensure_projector_fits(
    bytes: u64,
    model: &Placement,
    options: &LoadOptions,
    is_on_cpu: bool,
) -> Result<()> {
    let beside = if model.gpu_layers == 0 { model.memory_bytes } else { 0 };
    let obstacle = if options.memory_limit.is_some_and(|limit| bytes > limit) {
        "memoryLimit allows"
    } else if is_on_cpu && usize::try_from(bytes.saturating_add(beside)).is_err() {
        "the model leaves of WebAssembly's 4 GiB"
    } else {
        return Ok(());
    };
    bail!(OutOfMemory, "the projector needs {} MB, which is more than {obstacle}", bytes.div_ceil(1_000_000))
}
