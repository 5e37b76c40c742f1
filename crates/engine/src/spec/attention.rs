//! Attention layers: their projections, heads and masks.

use core::ops::Range;

use super::{Linear, Norm};
use crate::{rope::Rope, weights::WeightId};

/// Self-attention. Queries and keys are projected, normalised per head (QK-norm), and then rotated by RoPE.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub query: Linear,
    pub query_norm: Option<Norm>,
    pub kv: KvSource,
    pub kv_cache: KvCacheShape,
    pub rope: Option<Rope>,
    pub scores: ScoreParams,
    /// Gated attention: the sigmoid of this projection multiplies the heads' outputs.
    pub gate: Option<WeightId>,
    pub output: Linear,
}

/// Cross-attention, whose keys and values are projections of an encoder's output. They are stored once, in the first
/// `positions` of the KV cache of the layer's self-attention, whose heads it has too.
#[derive(Clone, Copy, Debug)]
pub struct CrossAttention {
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub positions: usize,
    pub scores: ScoreParams,
    pub output: Linear,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug)]
pub enum KvSource {
    Own {
        key: Linear,
        value: Linear,
        key_norm: Option<Norm>,
        value_norm: Option<Norm>,
    },
    /// Cross-layer KV sharing: the layer reads the KV cache of this earlier one.
    Shared {
        layer: usize,
    },
}

impl KvSource {
    pub fn own(key: Linear, value: Linear) -> Self {
        Self::Own { key, value, key_norm: None, value_norm: None }
    }
}

/// How attention scores are computed before the softmax: `softcap(scale × q · k)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct ScoreParams {
    pub scale: f32,
    /// See [`Activation::Softcap`](crate::activation::Activation::Softcap).
    pub softcap: Option<f32>,
}

impl ScoreParams {
    /// The standard scale, `1 / √head_size`, with no soft-capping.
    pub fn for_head_size(head_size: usize) -> Self {
        Self { scale: libm::sqrtf(head_size as f32).recip(), softcap: None }
    }
}

/// The shape of one layer's KV cache. The mask decides which pool its pages come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct KvCacheShape {
    pub heads: Heads,
    pub mask: AttentionMask,
}

/// The positions that a row attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum AttentionMask {
    /// The causal mask: the row's own position, and all earlier ones.
    Causal,
    /// A causal sliding window of this many positions, including the row's own.
    SlidingWindow(usize),
    /// The whole sequence, as in an encoder. The sequence must come in one batch.
    Bidirectional,
    /// Like `Bidirectional`, but at most this many positions away on either side.
    SymmetricWindow(usize),
    /// Cross-attention: the first this many positions, which hold an encoder's keys and values.
    Cross(usize),
    /// Self-attention beside `Cross`: the causal mask, without the encoder's positions.
    CausalFrom(usize),
}

impl AttentionMask {
    /// Further than any context reaches, and small enough to add to a position.
    const UNLIMITED: usize = 1 << 30;

    /// How many positions a row sees before its own, and after it.
    pub fn reach(self) -> [usize; 2] {
        match self {
            Self::Causal | Self::Cross(_) | Self::CausalFrom(_) => [Self::UNLIMITED, 0],
            Self::SlidingWindow(size) => [size - 1, 0],
            Self::Bidirectional => [Self::UNLIMITED; 2],
            Self::SymmetricWindow(radius) => [radius; 2],
        }
    }

    /// The part of a sequence that any row can see.
    pub fn bounds(self) -> Range<usize> {
        match self {
            Self::Cross(positions) => 0..positions,
            Self::CausalFrom(first) => first..Self::UNLIMITED,
            _ => 0..Self::UNLIMITED,
        }
    }

    pub fn is_causal(self) -> bool {
        !matches!(self, Self::Bidirectional | Self::SymmetricWindow(_))
    }

    /// The size of a causal sliding window, behind which the KV cache can be released.
    pub fn window(self) -> Option<usize> {
        if let Self::SlidingWindow(size) = self { Some(size) } else { None }
    }
}

/// Head counts and size. With fewer KV heads than query heads, this is grouped-query attention (GQA).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
}

impl Heads {
    /// The GQA group size: how many query heads share each KV head.
    pub fn group_size(&self) -> usize {
        self.query / self.key_value
    }

    pub fn query_width(&self) -> usize {
        self.query.saturating_mul(self.size)
    }

    pub fn kv_width(&self) -> usize {
        self.key_value.saturating_mul(self.size)
    }
}

/// In which layers the rows of one image attend to each other in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum SpanAttention {
    #[default]
    Causal,
    Bidirectional,
    /// Only in sliding window layers.
    BidirectionalInWindows,
}
