//! A model's hyperparameters and structure, as plain data. Each architecture in [`arch`](crate::arch) fills
//! in a [`ModelSpec`], and the [`Plan`](crate::plan::Plan) is built from it alone.

mod attention;
mod moe;
mod recurrent;

use alloc::{rc::Rc, vec::Vec};

pub use self::{attention::*, moe::*, recurrent::*};
use crate::{
    Token,
    activation::Activation,
    kv_type::KvCacheType,
    lora::LoraDelta,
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
    /// In an embedding model, up to two layers after the final norm: a sentence-transformers dense head, or a
    /// reranker's classifier. They are applied to each token, before pooling. That gives the same result,
    /// since a head is either linear or pooled from one token.
    pub dense_head: Vec<(Linear, Activation)>,
    /// Whether the dense head gives class logits, and not an embedding.
    pub is_classifier: bool,
    /// LongRoPE: the original context length, and the frequency factors that every layer uses in a longer
    /// context.
    pub long_rope: Option<(usize, WeightId)>,
    pub weights: Vec<Weight>,
    /// Where each of `weights` is in the file.
    pub sources: Vec<WeightSource>,
    /// Matrices that have a scalar factor, as NVFP4 ones do, each with that factor.
    pub matrix_scales: Vec<(WeightId, WeightId)>,
    /// The updates of every loaded LoRA adapter. This and `cache_type` come from the load options.
    pub lora_deltas: Vec<LoraDelta>,
    pub cache_type: KvCacheType,
    /// Whether a batch may have embeddings in place of tokens. The loader sets it if there may be an encoder.
    pub takes_embeddings: bool,
    /// DeepStack (Meng et al., 2024): an image has a further embedding to add after each of this many first layers.
    pub deepstack_layers: usize,
    pub span_attention: SpanAttention,
    /// In a speech model, what cross-attention reads. Its weights are among `weights`.
    pub audio_encoder: Option<Rc<AudioEncoderSpec>>,
}

/// Whisper's encoder: two convolutions over a log-mel spectrogram, each with a GELU, and then a transformer.
#[derive(Clone, Debug)]
pub struct AudioEncoderSpec {
    pub mel_bins: usize,
    /// The rows of its output. The second convolution has a stride of 2, so its input has twice as many frames.
    pub positions: usize,
    /// `[hidden_size, input channels × KERNEL_SIZE]`.
    pub convolutions: [Linear; 2],
    /// `[positions, hidden_size]`.
    pub position_table: WeightId,
    pub layers: Vec<Layer>,
    pub output_norm: Norm,
}

impl AudioEncoderSpec {
    pub const KERNEL_SIZE: usize = 3;
}

/// The first layer's input: `norm(scale × tokens[token] + token_types[type] + positions[position])`.
#[derive(Clone, Copy, Debug)]
pub struct InputEmbedding {
    /// `[vocab_size, hidden_size]`.
    pub tokens: WeightId,
    pub scale: f32,
    /// Learned position embeddings, as in BERT: `[context_length, hidden_size]`.
    pub positions: Option<WeightId>,
    /// BERT's token type (segment) embeddings.
    pub token_types: Option<WeightId>,
    /// In a cross-encoder, the tokens after the first of these have type 1. All others have type 0.
    pub separator: Option<Token>,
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
/// `x = residual_norm(x + residual_scale × post_norm(sublayer(y) + parallel(y)))`, where
/// `y = pre_norm(x)`.
///
/// Llama has only the pre-norm. Gemma adds the post-norm, and BERT normalises only the sum.
#[derive(Clone, Copy, Debug)]
pub struct ResidualBlock {
    pub pre_norm: Option<Norm>,
    pub sublayer: Sublayer,
    /// A second sublayer on the same input: a shared expert, or Falcon-H1's attention.
    pub parallel: Option<Sublayer>,
    pub post_norm: Option<Norm>,
    pub residual_scale: f32,
    pub residual_norm: Option<Norm>,
}

impl ResidualBlock {
    pub fn without_norms(sublayer: Sublayer) -> Self {
        Self {
            pre_norm: None,
            sublayer,
            parallel: None,
            post_norm: None,
            residual_scale: 1.0,
            residual_norm: None,
        }
    }

    pub fn sublayers(&self) -> impl Iterator<Item = &Sublayer> {
        [&self.sublayer].into_iter().chain(&self.parallel)
    }
}

#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "a model has about a hundred")]
pub enum Sublayer {
    Attention(Attention),
    CrossAttention(CrossAttention),
    /// LFM2's gated short convolution: `output(output_gate(x) × conv(input_gate(x) × value(x)))`.
    ShortConv {
        input_gate: WeightId,
        output_gate: WeightId,
        value: WeightId,
        conv: Conv1d,
        output: WeightId,
    },
    GatedDeltaNet(GatedDeltaNet),
    Mamba(Mamba),
    RwkvTimeMix(RwkvTimeMix),
    /// RWKV's channel mixing: `down(relu(up(token_shift(x)))²)`.
    RwkvChannelMix {
        shift: WeightId,
        up: WeightId,
        down: WeightId,
    },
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
/// head. `weight`, `bias`: `[size]`, or as long as the row in a grouped norm.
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

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        let mut sublayers = self.blocks.iter().flat_map(ResidualBlock::sublayers);
        sublayers.find_map(|sublayer| if let Sublayer::Attention(it) = sublayer { Some(it) } else { None })
    }

    pub fn cross_attention(&self) -> Option<&CrossAttention> {
        let mut sublayers = self.blocks.iter().map(|block| &block.sublayer);
        sublayers
            .find_map(|sublayer| if let Sublayer::CrossAttention(it) = sublayer { Some(it) } else { None })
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

    /// How many positions of a sequence come before its tokens, and hold cross-attention's keys and values.
    pub fn encoder_positions(&self) -> usize {
        self.layers.first().and_then(Layer::cross_attention).map_or(0, |attention| attention.positions)
    }

    pub fn pooling(&self) -> Option<Pooling> {
        if let OutputHead::Embedding(pooling) = self.head { Some(pooling) } else { None }
    }

    /// The width of an output row: the vocabulary, an embedding, or a reranker's classes.
    pub fn output_size(&self) -> usize {
        match (self.head, self.dense_head.last()) {
            (OutputHead::Logits { .. }, _) => self.vocab_size,
            (_, Some((last, _))) => self.weights[last.weight].rows,
            (_, None) => self.hidden_size,
        }
    }

    /// For a reranker, how many logits its classifier gives.
    pub fn class_count(&self) -> Option<usize> {
        self.is_classifier.then(|| self.output_size())
    }

    /// Fits RoPE to the context length. Keys are cached after rotation, so this cannot change later.
    pub fn set_context_length(&mut self, context_length: usize) {
        let long_factors = self.long_rope.filter(|long| context_length > long.0).map(|long| long.1);
        for sublayer in sublayers_mut(&mut self.layers) {
            if let Sublayer::Attention(Attention { rope: Some(rope), .. }) = sublayer {
                rope.freq_factors = long_factors.or(rope.freq_factors);
                // Without it, queries and keys share one table of rotations.
                rope.query_scaling = rope.query_scaling.filter(|scaling| context_length > scaling.interval);
            }
        }
    }
}

pub fn sublayers_mut(layers: &mut [Layer]) -> impl Iterator<Item = &mut Sublayer> {
    let blocks = layers.iter_mut().flat_map(|layer| &mut layer.blocks);
    blocks.flat_map(|block| [&mut block.sublayer].into_iter().chain(&mut block.parallel))
}
