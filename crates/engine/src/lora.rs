//! LoRA (Hu et al., 2021): low-rank updates to a model's matrices. They are never merged into the weights, so
//! each sequence of a batch can use a different adapter, or none.

use crate::{gguf::Header, weights::WeightId};

/// Adapters are numbered from 1. A sequence with [`NO_ADAPTER`] uses the base model.
pub type AdapterId = u32;
pub const NO_ADAPTER: AdapterId = 0;

/// A set of adapters then fits a 32-bit mask.
pub const MAX_ADAPTERS: usize = 31;

/// One adapter's update to one matrix: `W + scale × B · A`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct LoraDelta {
    pub adapter: AdapterId,
    /// `W`: `[out_features, in_features]`.
    pub matrix: WeightId,
    /// `[rank, in_features]`.
    pub lora_a: WeightId,
    /// `[out_features, rank]`.
    pub lora_b: WeightId,
    /// `alpha / rank`, or 1 if the file gives no alpha.
    pub scale: f32,
}

/// Whether a header is an adapter's, and not a model's.
pub fn is_adapter(header: &Header) -> bool {
    header.metadata.string("general.type") == Ok(Some("adapter"))
}
