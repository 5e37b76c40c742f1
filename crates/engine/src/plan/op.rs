//! The operations of a plan, with the shapes of their tensors.

use alloc::{vec, vec::Vec};

use super::BufferId;
use crate::{
    activation::Activation,
    lora::LoraDelta,
    rope::Rope,
    spec::{DeltaRule, Moe, Norm, ScoreParams},
    weights::WeightId,
};

/// What an embedding lookup is indexed by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum EmbedIndex {
    Token,
    Position,
    Zero,
}

/// One operation. The [`mod@crate::reference`] back end defines exactly what each computes.
///
/// Buffers are row-major f32, and `rows` is the number of tokens in the batch. `cache` is an index into
/// [`Plan::kv_caches`](super::Plan::kv_caches), and `state` into [`Plan::states`](super::Plan::states).
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Op {
    /// Embedding lookup. `table`: `[entries, width]`; `out`: `[rows, width]`.
    Embed { table: WeightId, index: EmbedIndex, out: BufferId },
    /// Copies in one of the batch's inputs, such as the residual stream from another back end. `out`:
    /// `[rows, width]`.
    Receive { index: usize, out: BufferId },
    /// RMSNorm or LayerNorm. `input`, `out`: `[rows, n × norm.size]`, where `n` is 1 or the number of heads.
    /// The two may be the same buffer.
    Norm { input: BufferId, norm: Norm, out: BufferId },
    /// `out = input · weightᵀ + bias`. `input`: `[rows, in_features]`; `weight`:
    /// `[out_features, in_features]`; `bias`: `[out_features]`; `out`: `[rows, out_features]`.
    MatMul { input: BufferId, weight: WeightId, bias: Option<WeightId>, out: BufferId },
    /// LoRA: `sum += scale × input · Aᵀ · Bᵀ`, in the rows whose sequence uses the adapter. `input`:
    /// `[rows, in_features]`; `sum`: `[rows, out_features]`.
    Lora { input: BufferId, delta: LoraDelta, sum: BufferId },
    /// RoPE at each row's position, in place. `buffer`: `[rows, heads × head_size]`.
    Rope { buffer: BufferId, head_size: usize, rope: Rope },
    /// Stores each row's key and value in the KV cache, as the plan's cache type, where its sequence's block
    /// table puts its position. `key`, `value`: `[rows, kv_heads × head_size]`.
    KvCacheWrite { cache: usize, key: BufferId, value: BufferId },
    /// Drops the rows that need no logits from the batch, and from each of
    /// [`Plan::kept_buffers`](super::Plan::kept_buffers). From here on, `rows` is the number of outputs.
    KeepOutputRows,
    /// Scaled dot-product attention over the paged KV cache, with GQA and that cache's mask. `query`, `out`:
    /// `[rows, query_heads × head_size]`.
    Attention { cache: usize, query: BufferId, scores: ScoreParams, out: BufferId },
    /// `buffer = activation(buffer) × multiplier`, element-wise. `buffer`: `[rows, width]`. The multiplier is
    /// a buffer, and the first of `width` columns to take from it.
    Activate { buffer: BufferId, activation: Activation, multiplier: Option<(BufferId, usize)> },
    /// `sum += factor × input`. Both are `[rows, width]`.
    Add { input: BufferId, factor: f32, sum: BufferId },
    /// Multiplies by a learned scalar, in place. `buffer`: `[rows, width]`; `by`: `[1]`.
    Scale { buffer: BufferId, by: WeightId },
    /// Depthwise causal convolution along each sequence, in place. `buffer`: `[rows, channels]`;
    /// `conv_weight`: `[channels, kernel_size]`, with the oldest input's weight first. The state is the
    /// sequence's latest inputs: `[kernel_size − 1, channels]`.
    CausalConv { state: usize, buffer: BufferId, conv_weight: WeightId },
    /// The Gated DeltaNet recurrence: see [`DeltaRule`]. `qkv`:
    /// `[rows, (2 × key_heads + value_heads) × head_size]`; `decay`, `beta`: `[rows, value_heads]`; `out`:
    /// `[rows, value_heads × head_size]`. The state is `[value_heads, head_size, head_size]`.
    GatedDeltaNet {
        state: usize,
        qkv: BufferId,
        decay: BufferId,
        beta: BufferId,
        rule: DeltaRule,
        out: BufferId,
    },
    /// MoE: runs each row through its top-k experts, and sums their weighted outputs. `input`, `out`:
    /// `[rows, hidden_size]`; `router_logits`: `[rows, experts.count]`.
    Moe { input: BufferId, router_logits: BufferId, experts: Moe, out: BufferId },
}

impl Op {
    /// The buffers that the operation reads.
    pub fn reads(self) -> Vec<BufferId> {
        match self {
            Self::Embed { .. } | Self::Receive { .. } | Self::KeepOutputRows => Vec::new(),
            Self::Norm { input: buffer, .. }
            | Self::MatMul { input: buffer, .. }
            | Self::Rope { buffer, .. }
            | Self::Attention { query: buffer, .. }
            | Self::Activate { buffer, multiplier: None, .. }
            | Self::Scale { buffer, .. }
            | Self::CausalConv { buffer, .. } => vec![buffer],
            Self::KvCacheWrite { key: first, value: second, .. }
            | Self::Activate { buffer: first, multiplier: Some((second, _)), .. }
            | Self::Add { input: first, sum: second, .. }
            | Self::Lora { input: first, sum: second, .. }
            | Self::Moe { input: first, router_logits: second, .. } => vec![first, second],
            Self::GatedDeltaNet { qkv, decay, beta, .. } => vec![qkv, decay, beta],
        }
    }

    /// The buffer that the operation writes.
    pub fn writes(self) -> Option<BufferId> {
        match self {
            Self::Embed { out, .. }
            | Self::Receive { out, .. }
            | Self::Norm { out, .. }
            | Self::MatMul { out, .. }
            | Self::Attention { out, .. }
            | Self::GatedDeltaNet { out, .. }
            | Self::Moe { out, .. }
            | Self::Rope { buffer: out, .. }
            | Self::Activate { buffer: out, .. }
            | Self::Scale { buffer: out, .. }
            | Self::CausalConv { buffer: out, .. }
            | Self::Lora { sum: out, .. }
            | Self::Add { sum: out, .. } => Some(out),
            Self::KvCacheWrite { .. } | Self::KeepOutputRows => None,
        }
    }

    pub fn weights(self) -> impl Iterator<Item = WeightId> {
        let weights = match self {
            Self::Embed { table: weight, .. }
            | Self::Scale { by: weight, .. }
            | Self::CausalConv { conv_weight: weight, .. }
            | Self::GatedDeltaNet { rule: DeltaRule { decay_rates: weight, .. }, .. } => {
                [Some(weight), None, None]
            }
            Self::MatMul { weight, bias, .. } => [Some(weight), bias, None],
            Self::Lora { delta, .. } => [Some(delta.lora_a), Some(delta.lora_b), None],
            Self::Norm { norm, .. } => [norm.weight, norm.bias, None],
            Self::Rope { rope, .. } => [rope.freq_factors, None, None],
            Self::Moe { experts, .. } => [experts.gate, experts.up, experts.down].map(Some),
            Self::Receive { .. }
            | Self::KvCacheWrite { .. }
            | Self::KeepOutputRows
            | Self::Attention { .. }
            | Self::Activate { .. }
            | Self::Add { .. } => [None; 3],
        };
        weights.into_iter().flatten()
    }

    /// Whether the operation updates the KV cache or a recurrent state, and so must see every row.
    pub fn writes_cache(self) -> bool {
        matches!(self, Self::KvCacheWrite { .. } | Self::CausalConv { .. } | Self::GatedDeltaNet { .. })
    }
}
