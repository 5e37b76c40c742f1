//! The spec builder: reads the components that most architectures share (norms, attention and
//! residual blocks) from a GGUF header.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{Architecture, TensorRole, keys::ArchKeys, tensor_lookup::TensorLookup};
use crate::{
    Result,
    activation::Activation,
    ensure,
    rope::Rope,
    spec::{
        Attention, AttentionMask, AudioEncoderSpec, Conv1d, ConvKind, Heads, InputEmbedding, KvCacheShape,
        KvSource, Layer, Linear, ModelSpec, Norm, OutputHead, ResidualBlock, ScoreParams, SpanAttention,
        Sublayer,
    },
    weights::WeightId,
};

pub struct SpecBuilder<'a> {
    pub architecture: &'static Architecture,
    pub keys: ArchKeys<'a>,
    pub tensors: TensorLookup<'a>,
    pub hidden_size: usize,
    pub vocab_size: usize,
    pub context_length: usize,
    pub layer_count: usize,
    /// The index of the layer being built.
    pub layer: usize,
    pub input: InputEmbedding,
    /// Whether its norms are LayerNorms with a bias, and not RMSNorms.
    pub uses_layer_norm: bool,
    /// Whether it has no LM head, whatever its metadata says.
    pub is_encoder: bool,
    pub output_norm: Option<TensorRole>,
    pub logit_scale: f32,
    pub deepstack_layers: usize,
    pub span_attention: SpanAttention,
    pub long_rope: Option<(usize, WeightId)>,
    /// The intermediate size of the experts so far.
    pub expert_size: Option<usize>,
    pub layers: Vec<Layer>,
    pub audio_encoder: Option<Rc<AudioEncoderSpec>>,
}

impl<'a> SpecBuilder<'a> {
    pub fn new(
        architecture: &'static Architecture,
        keys: ArchKeys<'a>,
        mut tensors: TensorLookup<'a>,
    ) -> Result<Self> {
        let hidden_size = keys.size("embedding_length", None)?;
        let embedding = architecture.embedding.name(0);
        let vocab_size = tensors.rows(&embedding)?;
        let tokens = tensors.matrix(&embedding, hidden_size, vocab_size)?;
        Ok(Self {
            architecture,
            keys,
            tensors,
            hidden_size,
            vocab_size,
            context_length: keys.size("context_length", None)?,
            layer_count: keys.size("block_count", None)?,
            layer: 0,
            input: InputEmbedding {
                tokens,
                scale: 1.0,
                positions: None,
                token_types: None,
                separator: None,
                norm: None,
                per_layer: None,
            },
            uses_layer_norm: false,
            is_encoder: false,
            output_norm: Some(TensorRole::OutputNorm),
            logit_scale: 1.0,
            deepstack_layers: 0,
            span_attention: SpanAttention::Causal,
            long_rope: None,
            expert_size: None,
            layers: Vec::new(),
            audio_encoder: None,
        })
    }

    pub fn has(&self, role: TensorRole) -> bool {
        self.tensors.has(&role.name(self.layer))
    }

    pub fn matrix(&mut self, role: TensorRole, columns: usize, rows: usize) -> Result<WeightId> {
        self.tensors.matrix(&role.name(self.layer), columns, rows)
    }

    pub fn vector(&mut self, role: TensorRole, length: usize) -> Result<WeightId> {
        self.tensors.vector(&role.name(self.layer), length)
    }

    /// A linear layer, with its bias if the file has one.
    pub fn linear(&mut self, role: TensorRole, columns: usize, rows: usize) -> Result<Linear> {
        let weight = self.matrix(role, columns, rows)?;
        Ok(Linear { weight, bias: self.tensors.optional_vector(&role.bias_name(self.layer), rows)? })
    }

    /// A causal depthwise convolution, with its bias if the file has one. `size_key` is the metadata key of the
    /// kernel size.
    pub fn conv(&mut self, role: TensorRole, size_key: &str, channels: usize) -> Result<Conv1d> {
        let kernel_size = self.keys.size(size_key, None)?;
        ensure!(
            (2..=Conv1d::MAX_KERNEL_SIZE).contains(&kernel_size),
            UnsupportedModel,
            "a convolution over {kernel_size} tokens is not supported"
        );
        Ok(Conv1d {
            kind: ConvKind::Causal,
            kernel_size,
            weight: self.tensors.flattened(&role.name(self.layer), kernel_size, channels)?,
            bias: self.tensors.optional_vector(&role.bias_name(self.layer), channels)?,
        })
    }

    /// In a hybrid model, whether this layer has a recurrent mixer in place of attention.
    pub fn is_recurrent_layer(&self) -> Result<bool> {
        const KEY: &str = "attention.head_count_kv";
        Ok(match self.keys.layer_entry(KEY, self.layer)? {
            Some(kv_heads) => kv_heads == 0,
            None => self.keys.int(KEY)? == Some(0),
        })
    }

    /// A table with a row for each position.
    pub fn add_learned_positions(&mut self) -> Result<()> {
        // Converters write these for every architecture.
        ["rope.dimension_count", "rope.freq_base"].iter().for_each(|key| self.keys.ignore(key));
        self.input.positions =
            Some(self.matrix(TensorRole::Positions, self.hidden_size, self.context_length)?);
        Ok(())
    }

    /// An RMSNorm with no weight.
    pub fn unweighted_norm(&self, size: usize) -> Result<Norm> {
        Ok(Norm::rms(size, self.keys.positive("attention.layer_norm_rms_epsilon", None)?))
    }

    /// The model's kind of norm, with the tensor `role`.
    pub fn norm(&mut self, role: TensorRole, size: usize) -> Result<Norm> {
        let weight = Some(self.vector(role, size)?);
        if !self.uses_layer_norm {
            return Ok(Norm { weight, ..self.unweighted_norm(size)? });
        }
        let epsilon = self.keys.positive("attention.layer_norm_epsilon", None)?;
        let bias = Some(self.tensors.vector(&role.bias_name(self.layer), size)?);
        Ok(Norm { size, epsilon, is_layer_norm: true, weight, bias })
    }

    pub fn head_size(&self) -> Result<usize> {
        let default = self.hidden_size / self.keys.layer_size("attention.head_count", self.layer, None)?;
        self.head_size_with_suffix("", default)
    }

    /// The head size in the metadata. A `suffix` such as `_swa` selects the keys of the sliding window
    /// layers.
    pub fn head_size_with_suffix(&self, suffix: &str, default: usize) -> Result<usize> {
        let size = self.keys.size(&["attention.key_length", suffix].concat(), Some(default))?;
        ensure!(
            self.keys.size(&["attention.value_length", suffix].concat(), Some(size))? == size,
            UnsupportedModel,
            "keys and values of different sizes are not supported"
        );
        Ok(size)
    }

    /// The layer's head counts. GQA needs the query heads to divide evenly among the KV heads.
    pub fn heads(&self, size: usize) -> Result<Heads> {
        let query = self.keys.layer_size("attention.head_count", self.layer, None)?;
        let key_value = self.keys.layer_size("attention.head_count_kv", self.layer, Some(query))?;
        ensure!(
            query.is_multiple_of(key_value),
            CorruptModel,
            "{query} query heads cannot share {key_value} key heads"
        );
        Ok(Heads { query, key_value, size })
    }

    /// The file's sliding window, or the causal mask if there is no window shorter than the context.
    pub fn window(&self, default: usize) -> Result<AttentionMask> {
        let size = self.keys.int("attention.sliding_window")?.unwrap_or(default);
        if (1..self.context_length).contains(&size) {
            return Ok(AttentionMask::SlidingWindow(size));
        }
        self.keys.ignore("attention.sliding_window_pattern");
        Ok(AttentionMask::Causal)
    }

    /// Causal attention with the given query, key and value projections.
    pub fn attention_with(
        &mut self,
        heads: Heads,
        query: Linear,
        kv: KvSource,
        rope: Option<Rope>,
    ) -> Result<Attention> {
        Ok(Attention {
            query,
            query_norm: None,
            kv,
            kv_cache: KvCacheShape { heads, mask: AttentionMask::Causal },
            rope,
            scores: ScoreParams::for_head_size(heads.size),
            gate: None,
            output: self.linear(TensorRole::AttentionOutput, heads.query_width(), self.hidden_size)?,
        })
    }

    pub fn own_kv(&mut self, heads: Heads) -> Result<KvSource> {
        let key = self.linear(TensorRole::Key, self.hidden_size, heads.kv_width())?;
        Ok(KvSource::own(key, self.linear(TensorRole::Value, self.hidden_size, heads.kv_width())?))
    }

    /// Causal attention, from a fused QKV tensor or from separate ones.
    pub fn attention(&mut self, rope: Option<Rope>) -> Result<Attention> {
        let heads = self.heads(self.head_size()?)?;
        let (query, kv) = if self.has(TensorRole::QueryKeyValue) {
            let runs = [heads.query_width(), heads.kv_width(), heads.kv_width()];
            let name = TensorRole::QueryKeyValue.name(self.layer);
            let [query, key, value] = self.tensors.fused_linear(&name, self.hidden_size, runs)?;
            (query, KvSource::own(key, value))
        } else {
            (self.linear(TensorRole::Query, self.hidden_size, heads.query_width())?, self.own_kv(heads)?)
        };
        self.attention_with(heads, query, kv, rope)
    }

    /// Adds QK-norm: an RMSNorm over each head of the queries and of the keys.
    pub fn with_qk_norm(&mut self, mut attention: Attention) -> Result<Attention> {
        let size = attention.kv_cache.heads.size;
        attention.query_norm = Some(self.norm(TensorRole::QueryNorm, size)?);
        if let KvSource::Own { key_norm, .. } = &mut attention.kv {
            *key_norm = Some(self.norm(TensorRole::KeyNorm, size)?);
        }
        Ok(attention)
    }

    pub fn qk_norm_attention(&mut self, rope: Rope) -> Result<Attention> {
        let attention = self.attention(Some(rope))?;
        self.with_qk_norm(attention)
    }

    /// A pre-norm residual block.
    pub fn block(&mut self, norm: TensorRole, sublayer: Sublayer) -> Result<ResidualBlock> {
        Ok(ResidualBlock {
            pre_norm: Some(self.norm(norm, self.hidden_size)?),
            ..ResidualBlock::without_norms(sublayer)
        })
    }

    /// A pre-norm layer: a token mixer, such as attention, and then a feed-forward block.
    pub fn pre_norm_layer(&mut self, mixer: Sublayer, feed_forward: Sublayer) -> Result<Layer> {
        let blocks = vec![
            self.block(TensorRole::AttentionNorm, mixer)?,
            self.block(TensorRole::FeedForwardNorm, feed_forward)?,
        ];
        Ok(Layer { blocks, scale: None })
    }

    /// A Llama-style layer: a token mixer, and then a SwiGLU MLP.
    pub fn swiglu_layer(&mut self, mixer: Sublayer) -> Result<Layer> {
        let feed_forward = self.gated_mlp(Activation::Silu)?;
        self.pre_norm_layer(mixer, feed_forward)
    }

    pub fn each_layer(&mut self, describe: &mut dyn FnMut(&mut Self) -> Result<Layer>) -> Result<()> {
        for layer in 0..self.layer_count {
            self.layer = layer;
            let layer = describe(self)?;
            self.layers.push(layer);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<ModelSpec> {
        let output_norm = self.output_norm.map(|role| self.norm(role, self.hidden_size)).transpose()?;
        let head = self.head()?;
        let is_classifier = self.has(TensorRole::Classifier);
        let dense_head = match head {
            OutputHead::Logits { .. } => Vec::new(),
            OutputHead::Embedding(_) if is_classifier => self.classifier()?,
            OutputHead::Embedding(_) => self.dense_head()?,
        };
        self.apply_causal_flag(head)?;
        let matrix_scales = core::mem::take(&mut self.tensors.matrix_scales);
        let (weights, sources) = self.tensors.finish()?;
        Ok(ModelSpec {
            architecture: self.architecture.name,
            context_length: self.context_length,
            vocab_size: self.vocab_size,
            lora_deltas: Vec::new(),
            takes_embeddings: false,
            deepstack_layers: self.deepstack_layers,
            span_attention: self.span_attention,
            audio_encoder: self.audio_encoder,
            cache_type: Default::default(),
            hidden_size: self.hidden_size,
            input: self.input,
            layers: self.layers,
            output_norm,
            head,
            dense_head,
            is_classifier,
            matrix_scales,
            long_rope: self.long_rope,
            weights,
            sources,
        })
    }
}
