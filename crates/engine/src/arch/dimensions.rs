//! The hyperparameters that all architectures share, and their GGUF metadata keys.

use alloc::format;

use super::Architecture;
use crate::gguf::Metadata;

/// The hyperparameters in every architecture's metadata, for tools that write models.
#[derive(Clone, Copy, Debug)]
pub struct Dimensions {
    pub layers: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub heads: u32,
    pub key_value_heads: u32,
    pub head_size: u32,
    pub vocab_size: u32,
    pub context: u32,
    pub rope_base: f32,
    pub epsilon: f32,
}

impl Dimensions {
    pub fn metadata(&self, architecture: &Architecture) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", architecture.name);
        let key = |key: &str| format!("{}.{key}", architecture.name);
        for (name, size) in [
            ("block_count", self.layers),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.key_value_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
            ("rope.dimension_count", self.head_size),
            ("vocab_size", self.vocab_size),
            ("context_length", self.context),
        ] {
            metadata.set(&key(name), size);
        }
        metadata.set(&key("rope.freq_base"), self.rope_base);
        metadata.set(&key("attention.layer_norm_rms_epsilon"), self.epsilon);
        metadata
    }
}
