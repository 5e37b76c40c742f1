//! The token mixers that carry a state of fixed size from token to token: convolutions, Gated DeltaNet, Mamba
//! and RWKV.

use super::{Linear, Norm};
use crate::{activation::softplus, weights::WeightId};

/// A depthwise convolution along each sequence. Its state is the latest inputs: `[kernel_size − 1, channels]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Conv1d {
    pub kind: ConvKind,
    pub kernel_size: usize,
    /// `[channels, kernel_size]`, with the oldest input's weight first. For a token shift, `[channels]`.
    pub weight: WeightId,
    /// `[channels]`.
    pub bias: Option<WeightId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum ConvKind {
    /// The last tap is on the token itself.
    Causal,
    /// Three taps around the token, with zeros past the ends. The sequence must come in one batch.
    Centred,
    /// RWKV's token shift, which has two taps: `weight × previous + (1 − weight) × current`.
    TokenShift,
}

impl Conv1d {
    pub const MAX_KERNEL_SIZE: usize = 4;

    pub fn token_shift(weight: WeightId) -> Self {
        Self { kind: ConvKind::TokenShift, kernel_size: 2, weight, bias: None }
    }

    /// What multiplies one channel's input at `tap`. `weight` is the contents of [`Self::weight`].
    pub fn tap(&self, weight: &[f32], channel: usize, tap: usize) -> f32 {
        match (self.kind, tap) {
            (ConvKind::TokenShift, 0) => weight[channel],
            (ConvKind::TokenShift, _) => 1.0 - weight[channel],
            _ => weight[channel * self.kernel_size + tap],
        }
    }
}

/// Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3.5:
///
/// `output(silu(gate(x)) × norm(rule(silu(causal_conv(qkv(x))), decay(x), beta(x))))`.
#[derive(Clone, Copy, Debug)]
pub struct GatedDeltaNet {
    pub qkv: WeightId,
    pub conv: Conv1d,
    pub decay: Linear,
    pub beta: WeightId,
    pub rule: DeltaRule,
    pub norm: Norm,
    pub gate: WeightId,
    pub output: WeightId,
}

/// The gated delta rule. Each value head has a `[head_size, head_size]` state `S`, and uses the query and key
/// of key head `head % key_heads`, both L2-normalised. For each token:
///
/// - `S = α S + sigmoid(beta) (v − α S k) kᵀ`, where `α` is the [`decay_factor`](Self::decay_factor)
/// - `out = S q / √head_size`
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    /// A multiple of [`Self::HEAD_SIZE_MULTIPLE`].
    pub head_size: usize,
    /// `[value_heads]`: how fast each head's state decays. Files store these as `−exp(A_log)`.
    pub decay_rates: WeightId,
}

impl DeltaRule {
    pub const HEAD_SIZE_MULTIPLE: usize = 16;
    /// The epsilon of the L2 normalisation of queries and keys, which is added to the squared length.
    pub const EPSILON: f32 = 1e-6;

    /// Where a value head's query, key and value start in a `qkv` row, which has all the queries, then all
    /// the keys, then all the values.
    pub fn columns(&self, head: usize) -> [usize; 3] {
        let key_head = head % self.key_heads;
        [key_head, self.key_heads + key_head, 2 * self.key_heads + head].map(|head| head * self.head_size)
    }

    /// The fraction of its state that a head keeps: `exp(−|rate| × softplus(decay))`.
    pub fn decay_factor(rate: f32, decay: f32) -> f32 {
        libm::expf(-rate.abs() * softplus(decay))
    }
}

/// Mamba (Gu and Dao, 2023) or Mamba-2 (Dao and Gu, 2024):
///
/// `output(norm(silu(gate(x)) × scan(silu(conv(input(x))), Δ, B, C)))`.
#[derive(Clone, Copy, Debug)]
pub struct Mamba {
    /// The papers' z.
    pub gate: WeightId,
    pub input: WeightId,
    pub conv: Conv1d,
    pub selection: Selection,
    pub scan: SelectiveScan,
    pub norm: Option<Norm>,
    pub output: WeightId,
}

/// Where the scan's Δ, B and C come from.
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    /// Mamba-2: Δ is a projection of the layer's input, and B and C are the convolution's last channels.
    Parallel { dt: Linear },
    /// Mamba: a low-rank Δ, B and C are normalised projections of the convolution's output, in that order.
    Sequential { projections: [WeightId; 3], norms: [Norm; 3], dt: Linear },
}

/// The selective scan. Each of `heads × head_size` channels has a state `h` of `state_size` values. With
/// `Δ = softplus(dt)`, for each token:
///
/// - `h = exp(−|A| Δ) h + Δ x B`
/// - `out = C · h + D x`
///
/// A head's channels share Δ, A and D, and a group's heads share B and C.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct SelectiveScan {
    pub heads: usize,
    /// A multiple of [`Self::SIZE_MULTIPLE`] in Mamba-2, and 1 in Mamba.
    pub head_size: usize,
    pub groups: usize,
    /// A multiple of [`Self::SIZE_MULTIPLE`].
    pub state_size: usize,
    /// `[heads]` in Mamba-2, and `[heads, state_size]` in Mamba.
    pub a: WeightId,
    /// `[heads]`.
    pub d: WeightId,
}

impl SelectiveScan {
    /// It also divides the channels of a group.
    pub const SIZE_MULTIPLE: usize = 16;

    pub fn channels(&self) -> usize {
        self.heads.saturating_mul(self.head_size)
    }

    /// Whether each value of a state decays at a rate of its own, as in Mamba.
    pub fn has_rate_per_state(&self) -> bool {
        self.head_size == 1
    }

    /// Where a channel's values start in B and in C, which are `[groups, state_size]`.
    pub fn group_start(&self, channel: usize) -> usize {
        channel / (self.channels() / self.groups) * self.state_size
    }
}

/// A projection through a narrow middle: `up(activation(down(x)))`.
#[derive(Clone, Copy, Debug)]
pub struct LowRank {
    pub down: WeightId,
    pub up: Linear,
}

/// RWKV-7's time mixing (Peng et al., 2025): `output(gate(x) × wkv(…))`. Each projection has a token shift of
/// its own.
#[derive(Clone, Copy, Debug)]
pub struct RwkvTimeMix {
    /// The token shifts' weights: for the receptance, decay, key, value, learning rate and gate.
    pub shifts: [WeightId; 6],
    pub receptance: WeightId,
    pub key: WeightId,
    pub value: WeightId,
    /// With a tanh in the middle.
    pub decay: LowRank,
    pub learning_rate: LowRank,
    /// The value residual: its sigmoid says how much of the first layer's value replaces this layer's.
    pub value_gate: Option<LowRank>,
    /// With a sigmoid in the middle.
    pub gate: LowRank,
    pub wkv: Wkv7,
    pub output: WeightId,
}

/// RWKV-7's recurrence, a generalised delta rule. Each head has a `[value, key]` state `S`. For each token,
/// with receptance `r`, and products of vectors taken element-wise:
///
/// - `w = exp(−DECAY_SCALE × sigmoid(decay))`, `a = sigmoid(learning_rate)`
/// - `κ = l2_normalise(k × removal_key)`, `k = k × (1 + (a − 1) × replacement_key)`
/// - `S = S diag(w) − (S κ) (κ × a)ᵀ + v kᵀ`
/// - `out = layer_norm(S r) + (r · (k × bonus)) v`
///
/// Every weight is `[heads × HEAD_SIZE]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Wkv7 {
    pub removal_key: WeightId,
    pub replacement_key: WeightId,
    pub bonus: WeightId,
    pub norm_weight: WeightId,
    pub norm_bias: WeightId,
}

impl Wkv7 {
    pub const HEAD_SIZE: usize = 64;
    /// `exp(−0.5)`.
    pub const DECAY_SCALE: f32 = 0.606_530_66;
    pub const NORM_EPSILON: f32 = 64e-5;
    /// The L2 normalisation takes the squared length to be at least this.
    pub const MIN_SQUARED_LENGTH: f32 = 1e-24;

    pub fn weights(&self) -> [WeightId; 5] {
        [self.removal_key, self.replacement_key, self.bonus, self.norm_weight, self.norm_bias]
    }
}
