//! A model's hyperparameters and structure, as plain data. Each architecture in [`arch`](crate::arch) fills
//! in a [`ModelSpec`], and the [`Plan`](crate::plan::Plan) is built from it alone.

use alloc::vec::Vec;

use crate::{
    activation::Activation,
    kv_type::KvCacheType,
    lora::LoraDelta,
    rope::Rope,
    weights::{Weight, WeightId, WeightSource},
};

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub architecture: &'static str,
    /// The longest context that the model was trained for.
    pub context_length: usize,
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    pub input: InputEmbedding,
    pub layers: Vec<Layer>,
    pub output_norm: Option<Norm>,
    pub head: OutputHead,
    /// LongRoPE: the original context length, and the frequency factors that every layer uses in a longer
    /// context.
    pub long_rope: Option<(usize, WeightId)>,
    pub weights: Vec<Weight>,
    /// Where each of `weights` is in the file.
    pub sources: Vec<WeightSource>,
    /// The updates of every loaded LoRA adapter. This and `cache_type` come from the load options.
    pub lora_deltas: Vec<LoraDelta>,
    pub cache_type: KvCacheType,
}

/// The first layer's input: `norm(scale × tokens[token] + token_types[0] + positions[position])`.
#[derive(Clone, Copy, Debug)]
pub struct InputEmbedding {
    /// `[vocab_size, hidden_size]`.
    pub tokens: WeightId,
    pub scale: f32,
    /// Learned position embeddings, as in BERT: `[context_length, hidden_size]`.
    pub positions: Option<WeightId>,
    /// BERT's token type embeddings. Every token has type 0.
    pub token_types: Option<WeightId>,
    pub norm: Option<Norm>,
    pub per_layer: Option<PerLayerEmbedding>,
}

/// Gemma's per-layer embeddings: `(norm(projection(x)) + √size × table[token]) / √2`, where `size` is the
/// norm's. Each layer takes its own `size` columns of the result.
#[derive(Clone, Copy, Debug)]
pub struct PerLayerEmbedding {
    /// `[vocab_size, layers × size]`.
    pub table: WeightId,
    /// `[layers × size, hidden_size]`.
    pub projection: WeightId,
    pub norm: Norm,
}

/// What follows the final norm: the LM head, or pooling in an embedding model.
#[derive(Clone, Copy, Debug)]
pub enum OutputHead {
    /// `softcap(scale × weight · x)`. `weight`: `[vocab_size, hidden_size]`.
    Logits {
        weight: WeightId,
        scale: f32,
        softcap: Option<f32>,
    },
    Embedding(Pooling),
}

/// How a text's hidden states become its embedding: their mean, the first token's, or the last token's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    Cls,
    Last,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub blocks: Vec<ResidualBlock>,
    /// A scalar weight that multiplies the residual stream at the end of the layer.
    pub scale: Option<WeightId>,
}

/// A sublayer with its norms and residual connection:
///
/// `x = residual_norm(x + residual_scale × post_norm(sublayer(pre_norm(x))))`.
///
/// Llama has only the pre-norm. Gemma adds the post-norm, and BERT normalises only the sum.
#[derive(Clone, Copy, Debug)]
pub struct ResidualBlock {
    pub pre_norm: Option<Norm>,
    pub sublayer: Sublayer,
    pub post_norm: Option<Norm>,
    pub residual_scale: f32,
    pub residual_norm: Option<Norm>,
}

impl ResidualBlock {
    pub fn without_norms(sublayer: Sublayer) -> Self {
        Self { pre_norm: None, sublayer, post_norm: None, residual_scale: 1.0, residual_norm: None }
    }
}

#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has about a hundred")]
pub enum Sublayer {
    Attention(Attention),
    /// LFM2's gated short convolution: `output(output_gate(x) × causal_conv(input_gate(x) × value(x)))`.
    ShortConv {
        input_gate: WeightId,
        output_gate: WeightId,
        value: WeightId,
        conv_weight: WeightId,
        output: WeightId,
    },
    GatedDeltaNet(GatedDeltaNet),
    /// The MLP: `down(activation(gate(x)) × up(x))`, which is SwiGLU or GeGLU. With no gate it is
    /// `down(activation(up(x)))`.
    FeedForward {
        gate: Option<Linear>,
        up: Linear,
        down: Linear,
        activation: Activation,
    },
    /// A mixture of experts (MoE). `router`: `[experts.count, hidden_size]`.
    Moe {
        router: WeightId,
        experts: Moe,
    },
    /// A gated MLP that has this layer's columns of the [`PerLayerEmbedding`] in place of `up(x)`.
    PerLayerInput {
        gate: WeightId,
        first_column: usize,
        down: WeightId,
        activation: Activation,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
}

impl From<WeightId> for Linear {
    fn from(weight: WeightId) -> Self {
        Self { weight, bias: None }
    }
}

/// RMSNorm (Zhang and Sennrich, 2019) or LayerNorm, over each `size` consecutive values: a whole row, or one
/// head. `weight`, `bias`: `[size]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Norm {
    pub size: usize,
    pub epsilon: f32,
    /// LayerNorm subtracts the mean first, and RMSNorm does not.
    pub is_layer_norm: bool,
    pub weight: Option<WeightId>,
    pub bias: Option<WeightId>,
}

impl Norm {
    /// An RMSNorm with no weight.
    pub const fn rms(size: usize, epsilon: f32) -> Self {
        Self { size, epsilon, is_layer_norm: false, weight: None, bias: None }
    }
}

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
    /// See [`Activation::Softcap`].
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
}

impl AttentionMask {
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

/// The largest kernel size of a causal convolution.
pub const MAX_CONV_KERNEL: usize = 4;

/// Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen3.5:
///
/// `output(silu(gate(x)) × norm(rule(silu(causal_conv(qkv(x))), decay(x), beta(x))))`.
#[derive(Clone, Copy, Debug)]
pub struct GatedDeltaNet {
    pub qkv: WeightId,
    pub conv_weight: WeightId,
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
        let softplus = decay.max(0.0) + libm::logf(1.0 + libm::expf(-decay.abs()));
        libm::expf(-rate.abs() * softplus)
    }
}

/// The experts of an MoE layer: gated MLPs, of which each token uses the `top_k` with the highest router
/// logits.
///
/// Their matrices are stacked. `gate`, `up`: `[count × intermediate_size, hidden_size]`; `down`:
/// `[count × hidden_size, intermediate_size]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Moe {
    pub count: usize,
    pub top_k: usize,
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
    pub activation: Activation,
}

impl Moe {
    pub const MAX_TOP_K: usize = 64;

    /// Top-k routing. Returns the chosen experts, best first, each with its weight: the softmax over the
    /// chosen logits.
    pub fn route(&self, router_logits: &[f32]) -> Vec<(usize, f32)> {
        let mut chosen: Vec<(usize, f32)> = Vec::new();
        while chosen.len() < self.top_k {
            let remaining = (0..self.count).filter(|expert| chosen.iter().all(|other| other.0 != *expert));
            let best = remaining
                .reduce(|best, next| if router_logits[next] > router_logits[best] { next } else { best });
            chosen.extend(best.map(|expert| (expert, router_logits[expert])));
        }
        let highest = chosen[0].1;
        chosen.iter_mut().for_each(|(_, weight)| *weight = libm::expf(*weight - highest));
        let total: f32 = chosen.iter().map(|(_, weight)| weight).sum();
        chosen.iter_mut().for_each(|(_, weight)| *weight /= total);
        chosen
    }
}

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        self.blocks
            .iter()
            .find_map(|block| if let Sublayer::Attention(it) = &block.sublayer { Some(it) } else { None })
    }

    /// The earlier layer whose KV cache this one reads, if it has none of its own.
    pub fn kv_shared_from(&self) -> Option<usize> {
        if let KvSource::Shared { layer } = self.attention()?.kv { Some(layer) } else { None }
    }
}

impl ModelSpec {
    /// Whether the layers from `first` on can run on another back end: none may read an earlier layer's KV
    /// cache.
    pub fn can_split_at(&self, first: usize) -> bool {
        self.layers[first..].iter().filter_map(Layer::kv_shared_from).all(|owner| owner >= first)
    }

    pub fn pooling(&self) -> Option<Pooling> {
        if let OutputHead::Embedding(pooling) = self.head { Some(pooling) } else { None }
    }

    /// Chooses LongRoPE's factors for the context length. Keys are cached after rotation, so this cannot
    /// change later.
    pub fn set_context_length(&mut self, context_length: usize) {
        let Some((_, freq_factors)) = self.long_rope.filter(|long| context_length > long.0) else { return };
        for block in self.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            if let Sublayer::Attention(Attention { rope: Some(rope), .. }) = &mut block.sublayer {
                rope.freq_factors = Some(freq_factors);
            }
        }
    }
}
