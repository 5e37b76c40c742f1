//! The operations of a plan, with the shapes of their tensors.

use alloc::{vec, vec::Vec};

use super::BufferId;
use crate::{
    Token,
    activation::Activation,
    lora::LoraDelta,
    rope::Rope,
    spec::{AttentionMask, Conv1d, DeltaRule, Moe, Norm, ScoreParams, SelectiveScan, Wkv7},
    weights::WeightId,
};

/// The most weights of any operation.
const MAX_WEIGHTS: usize = 5;

/// What an embedding lookup is indexed by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum EmbedIndex {
    Token,
    /// The row's position, counted from `first`.
    Position {
        first: u32,
    },
    Zero,
    /// 0 up to a sequence's first separator, and 1 after it. The sequence must come in one batch.
    Segment {
        separator: Token,
    },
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
    /// For the rows that have an embedding, which is `[parts, width]`: part 0 replaces the row of `buffer`, and
    /// any other is added to it. `buffer`: `[rows, width]`.
    MergeEmbeddings { part: usize, parts: usize, buffer: BufferId },
    /// Limits each value to between two learned scalars. `input`, `out`: `[rows, width]`. The two may be the same
    /// buffer.
    Clamp { input: BufferId, bounds: [WeightId; 2], out: BufferId },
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
    /// Like `Attention`, over the first `positions` of the row's sequence, which hold an encoder's keys and values.
    CrossAttention { cache: usize, query: BufferId, scores: ScoreParams, positions: usize, out: BufferId },
    /// `buffer = activation(buffer) × multiplier`, element-wise. `buffer`: `[rows, width]`. The multiplier is
    /// a buffer, and the first of `width` columns to take from it.
    Activate { buffer: BufferId, activation: Activation, multiplier: Option<(BufferId, usize)> },
    /// `sum += factor × input`. Both are `[rows, width]`.
    Add { input: BufferId, factor: f32, sum: BufferId },
    /// `buffer = by × buffer + bias`. `buffer`: `[rows, width]`; `by`: `[1]`; `bias`: `[width]`.
    Scale { buffer: BufferId, by: WeightId, bias: Option<WeightId> },
    /// A depthwise convolution along each sequence. `input`, `out`: `[rows, channels]`. The two may be the same
    /// buffer.
    Conv1d { state: usize, input: BufferId, conv: Conv1d, out: BufferId },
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
    /// Mamba's recurrence: see [`SelectiveScan`]. `x`, `out`: `[rows, channels]`, though `x` may be wider; `dt`:
    /// `[rows, heads]`. `b` and `c` are each a buffer, and the first of `groups × state_size` columns to take
    /// from it. The state is `[channels, state_size]`.
    SelectiveScan {
        state: usize,
        x: BufferId,
        dt: BufferId,
        b: (BufferId, usize),
        c: (BufferId, usize),
        scan: SelectiveScan,
        out: BufferId,
    },
    /// RWKV-7's recurrence: see [`Wkv7`]. The result replaces `receptance`. `inputs` are the key, the value, the
    /// decay and the learning rate. All are `[rows, heads × HEAD_SIZE]`, and the state is
    /// `[heads, HEAD_SIZE, HEAD_SIZE]`.
    Wkv7 { state: usize, receptance: BufferId, inputs: [BufferId; 4], wkv: Wkv7 },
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
            | Self::CrossAttention { query: buffer, .. }
            | Self::Activate { buffer, multiplier: None, .. }
            | Self::Scale { buffer, .. }
            | Self::MergeEmbeddings { buffer, .. }
            | Self::Clamp { input: buffer, .. }
            | Self::Conv1d { input: buffer, .. } => vec![buffer],
            Self::KvCacheWrite { key: first, value: second, .. }
            | Self::Activate { buffer: first, multiplier: Some((second, _)), .. }
            | Self::Add { input: first, sum: second, .. }
            | Self::Lora { input: first, sum: second, .. }
            | Self::Moe { input: first, router_logits: second, .. } => vec![first, second],
            Self::GatedDeltaNet { qkv, decay, beta, .. } => vec![qkv, decay, beta],
            Self::SelectiveScan { x, dt, b, c, .. } => vec![x, dt, b.0, c.0],
            Self::Wkv7 { receptance, inputs, .. } => [&[receptance][..], &inputs].concat(),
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
            | Self::CrossAttention { out, .. }
            | Self::GatedDeltaNet { out, .. }
            | Self::Moe { out, .. }
            | Self::Rope { buffer: out, .. }
            | Self::Activate { buffer: out, .. }
            | Self::Scale { buffer: out, .. }
            | Self::MergeEmbeddings { buffer: out, .. }
            | Self::Clamp { out, .. }
            | Self::Conv1d { out, .. }
            | Self::SelectiveScan { out, .. }
            | Self::Wkv7 { receptance: out, .. }
            | Self::Lora { sum: out, .. }
            | Self::Add { sum: out, .. } => Some(out),
            Self::KvCacheWrite { .. } | Self::KeepOutputRows => None,
        }
    }

    pub fn weights(self) -> impl Iterator<Item = WeightId> {
        let weights: &[Option<WeightId>] = match self {
            Self::Embed { table, .. } => &[Some(table)],
            Self::MatMul { weight, bias, .. }
            | Self::Scale { by: weight, bias, .. }
            | Self::Conv1d { conv: Conv1d { weight, bias, .. }, .. } => &[Some(weight), bias],
            Self::Lora { delta, .. } => &[Some(delta.lora_a), Some(delta.lora_b)],
            Self::Norm { norm, .. } => &[norm.weight, norm.bias],
            Self::Clamp { bounds, .. } => &bounds.map(Some),
            Self::Rope { rope, .. } => &[rope.freq_factors],
            Self::GatedDeltaNet { rule, .. } => &[Some(rule.decay_rates)],
            Self::SelectiveScan { scan, .. } => &[Some(scan.a), Some(scan.d)],
            Self::Wkv7 { wkv, .. } => &wkv.weights().map(Some),
            Self::Moe { experts, .. } => {
                &[Some(experts.gate), Some(experts.up), Some(experts.down), experts.selection_bias()]
            }
            Self::Receive { .. }
            | Self::KvCacheWrite { .. }
            | Self::MergeEmbeddings { .. }
            | Self::KeepOutputRows
            | Self::Attention { .. }
            | Self::CrossAttention { .. }
            | Self::Activate { .. }
            | Self::Add { .. } => &[],
        };
        let mut padded = [None; MAX_WEIGHTS];
        padded[..weights.len()].copy_from_slice(weights);
        padded.into_iter().flatten()
    }

    /// The mask of an attention operation, whose KV cache has the mask `own`.
    pub fn mask(self, own: AttentionMask) -> AttentionMask {
        if let Self::CrossAttention { positions, .. } = self { AttentionMask::Cross(positions) } else { own }
    }

    /// The index of the recurrent state that the operation updates.
    pub fn state_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Conv1d { state, .. }
            | Self::GatedDeltaNet { state, .. }
            | Self::SelectiveScan { state, .. }
            | Self::Wkv7 { state, .. } => Some(state),
            _ => None,
        }
    }

    pub fn is_recurrent(mut self) -> bool {
        self.state_mut().is_some()
    }

    /// Whether the operation updates the KV cache or a recurrent state, and so must see every row.
    pub fn writes_cache(self) -> bool {
        matches!(self, Self::KvCacheWrite { .. }) || self.is_recurrent()
    }
}
