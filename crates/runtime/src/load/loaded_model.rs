//! What loading produces: a back end that holds the weights, and all that requests need to know of the model.

use std::{
    any::Any,
    rc::Rc,
    task::{Poll, Waker},
};

use minnow_engine::{
    Result,
    backend::Backend,
    bail,
    batch::Batch,
    kv_cache::KvCacheNeeds,
    kv_type::KvCacheType,
    spec::{ModelSpec, Pooling},
    tokenizer::Tokenizer,
    weights::WeightId,
    whisper::AudioEncoder,
};

use super::stored_table::StoredTable;
use crate::{ChatTemplate, Placement, Reranker, decode::sampling::SamplingOverrides};

/// A loaded model, before anything is scheduled on it.
pub struct LoadedModel {
    pub backend: Box<dyn Backend>,
    /// Present for a speech model. `backend` is then its decoder.
    pub audio_encoder: Option<Box<AudioEncoder>>,
    /// What a speech model's windows have, and otherwise 0. It outlives the encoder, which a lost device frees.
    pub mel_bins: usize,
    pub tokenizer: Tokenizer,
    /// An error if the chat template is missing or broken. Such a model still takes plain prompts.
    pub template: Result<ChatTemplate>,
    /// The sampling parameters that the GGUF file recommends.
    pub sampling: SamplingOverrides,
    /// Whether the warm-up, if there was one, gave NaN or infinity. Finite weights can still overflow.
    pub has_overflowed: bool,
    pub architecture: &'static str,
    pub parameters: u64,
    pub weight_bytes: u64,
    pub placement: Placement,
    pub cache_needs: KvCacheNeeds,
    /// Present for an embedding model, which outputs hidden states in place of logits.
    pub pooling: Option<Pooling>,
    pub reranker: Option<Reranker>,
    /// The values in an output row: logits, or an embedding's dimensions.
    pub output_size: usize,
    pub cache_type: KvCacheType,
    /// The names of the LoRA adapters. Adapter id `n` is at index `n - 1`.
    pub adapters: Vec<String>,
    /// A hash of every byte read from the model, and then one for each adapter.
    pub fingerprints: Vec<u64>,
    /// What a projector is checked against. Present if the model may be given one.
    pub text_spec: Option<Rc<ModelSpec>>,
}

impl LoadedModel {
    /// The back end that runs the plan, if it is a `B`.
    pub fn backend_as<B: Backend>(&mut self) -> Option<&mut B> {
        let backend: &mut dyn Any = &mut *self.backend;
        if backend.is::<B>() {
            return backend.downcast_mut();
        }
        (&mut *backend.downcast_mut::<StoredTable>()?.backend as &mut dyn Any).downcast_mut()
    }
}

/// A placeholder for a back end that was dropped to free its memory. Any work on it fails.
pub struct NullBackend;

impl Backend for NullBackend {
    fn load(&mut self, _: WeightId, _: usize, _: &[u8]) -> Result<()> {
        self.submit(Batch::default())
    }

    fn submit(&mut self, _: Batch) -> Result<()> {
        bail!(DeviceLost, "the GPU device was lost")
    }

    fn poll(&mut self, _: &Waker) -> Poll<Result<()>> {
        Poll::Ready(self.submit(Batch::default()))
    }

    fn logits(&mut self, _: usize) -> &mut [f32] {
        &mut []
    }

    fn cache_bytes(&self) -> u64 {
        0
    }
}
