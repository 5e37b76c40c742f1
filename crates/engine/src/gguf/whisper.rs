//! Whisper's hyperparameters as GGUF metadata, which is the same for a converted checkpoint and for a file of
//! whisper.cpp's.

use alloc::format;

use super::Metadata;

/// The sizes of Whisper's encoder, or of its decoder.
#[derive(Clone, Copy, Debug)]
pub struct WhisperStack {
    pub positions: u32,
    pub layers: u32,
    pub heads: u32,
    pub intermediate_size: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct WhisperDimensions {
    pub hidden_size: u32,
    pub mel_bins: u32,
    pub encoder: WhisperStack,
    pub decoder: WhisperStack,
}

impl WhisperDimensions {
    pub fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", "whisper");
        metadata.set("whisper.embedding_length", self.hidden_size);
        metadata.set("whisper.encoder.mel_bins", self.mel_bins);
        metadata.set("whisper.attention.layer_norm_epsilon", 1e-5);
        for (prefix, stack) in [("whisper.encoder", self.encoder), ("whisper", self.decoder)] {
            for (key, size) in [
                ("context_length", stack.positions),
                ("block_count", stack.layers),
                ("attention.head_count", stack.heads),
                ("feed_forward_length", stack.intermediate_size),
            ] {
                metadata.set(&format!("{prefix}.{key}"), size);
            }
        }
        metadata
    }
}
