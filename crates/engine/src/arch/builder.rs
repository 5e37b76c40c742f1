//! The spec builder: reads the components that most architectures share (norms, attention, MLPs and the
//! output head) from a GGUF header.

use alloc::{vec, vec::Vec};

use super::{Architecture, TensorRole, keys::ArchKeys, tensor_lookup::TensorLookup};
use crate::{
    Result,
    activation::Activation,
    bail, ensure,
    rope::Rope,
    spec::{
        Attention, AttentionMask, Heads, InputEmbedding, KvCacheShape, KvSource, Layer, Linear,
        MAX_CONV_KERNEL, ModelSpec, Norm, OutputHead, Pooling, ResidualBlock, ScoreParams, Sublayer,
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
    pub output_norm: Option<TensorRole>,
    pub logit_scale: f32,
    pub long_rope: Option<(usize, WeightId)>,
    layers: Vec<Layer>,
}

impl<'a> SpecBuilder<'a> {
    pub fn new(
        architecture: &'static Architecture,
        keys: ArchKeys<'a>,
        mut tensors: TensorLookup<'a>,
    ) -> Result<Self> {
        let hidden_size = keys.size("embedding_length", None)?;
        let vocab_size = tensors.rows(&TensorRole::Embedding.name(0))?;
        let tokens = tensors.matrix(&TensorRole::Embedding.name(0), hidden_size, vocab_size)?;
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
                norm: None,
                per_layer: None,
            },
            output_norm: Some(TensorRole::OutputNorm),
            logit_scale: 1.0,
            long_rope: None,
            layers: Vec::new(),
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

    /// A depthwise convolution's weight, `[columns, kernel_size]`. `size_key` is the metadata key of the
    /// kernel size.
    pub fn conv_weight(&mut self, role: TensorRole, size_key: &str, columns: usize) -> Result<WeightId> {
        let count = self.keys.size(size_key, None)?;
        ensure!(
            (2..=MAX_CONV_KERNEL).contains(&count),
            UnsupportedModel,
            "a convolution over {count} tokens is not supported"
        );
        self.tensors.flattened(&role.name(self.layer), count, columns)
    }

    /// An RMSNorm with no weight.
    pub fn unweighted_norm(&self, size: usize) -> Result<Norm> {
        Ok(Norm::rms(size, self.keys.positive("attention.layer_norm_rms_epsilon", None)?))
    }

    /// An RMSNorm whose weight is the tensor `role`.
    pub fn norm(&mut self, role: TensorRole, size: usize) -> Result<Norm> {
        Ok(Norm { weight: Some(self.vector(role, size)?), ..self.unweighted_norm(size)? })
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
            let [query, key, value] = self
                .tensors
                .fused(&TensorRole::QueryKeyValue.name(self.layer), self.hidden_size, runs, 1)?
                .map(Linear::from);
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

    pub fn intermediate_size(&self) -> Result<usize> {
        self.keys.layer_size("feed_forward_length", self.layer, None)
    }

    pub fn gated_mlp(&mut self, activation: Activation) -> Result<Sublayer> {
        let hidden_size = self.hidden_size;
        let intermediate_size = self.intermediate_size()?;
        let gate = self.linear(TensorRole::Gate, hidden_size, intermediate_size)?;
        let up = self.linear(TensorRole::Up, hidden_size, intermediate_size)?;
        Ok(Sublayer::FeedForward {
            gate: Some(gate),
            up,
            down: self.linear(TensorRole::Down, intermediate_size, hidden_size)?,
            activation,
        })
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

    /// The LM head, which is tied to the embeddings if there is no output tensor. A file that names a pooling
    /// type is an embedding model, whatever its architecture.
    fn head(&mut self) -> Result<OutputHead> {
        let has_logits = self.output_norm.is_some();
        let softcap = self.keys.optional_positive("final_logit_softcapping")?;
        let pooling = match self.keys.int("pooling_type")? {
            None | Some(0) if has_logits => {
                let weight = match self.has(TensorRole::Output) {
                    true => self.matrix(TensorRole::Output, self.hidden_size, self.vocab_size)?,
                    false => self.input.tokens,
                };
                return Ok(OutputHead::Logits { weight, scale: self.logit_scale, softcap });
            }
            Some(0) => bail!(
                UnsupportedModel,
                "pooling_type 0 asks for a vector for each token, which is not supported"
            ),
            None | Some(1) => Pooling::Mean,
            Some(2) => Pooling::Cls,
            Some(3) => Pooling::Last,
            Some(other) => bail!(UnsupportedModel, "pooling type {other}, as in rerankers, is not supported"),
        };
        self.tensors.ignore(&TensorRole::Output.name(0));
        Ok(OutputHead::Embedding(pooling))
    }

    /// Gives a decoder a bidirectional mask if its file asks for one, as gte-Qwen2's does.
    fn apply_causal_flag(&mut self, head: OutputHead) -> Result<()> {
        let Some(is_causal) = self.keys.flag("attention.causal")? else { return Ok(()) };
        for block in self.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            let conflict = match &mut block.sublayer {
                Sublayer::Attention(attention) => match (attention.kv_cache.mask, is_causal, head) {
                    (AttentionMask::Bidirectional, true, _) => "an encoder",
                    (AttentionMask::Bidirectional, false, _) | (_, true, _) => continue,
                    (_, false, OutputHead::Logits { .. }) => "a model with no pooling_type",
                    (AttentionMask::SlidingWindow(_), false, _) => "a sliding window",
                    (AttentionMask::Causal, false, OutputHead::Embedding(_)) => {
                        attention.kv_cache.mask = AttentionMask::Bidirectional;
                        continue;
                    }
                },
                Sublayer::ShortConv { .. } | Sublayer::GatedDeltaNet(_) if !is_causal => {
                    "convolutions or recurrences"
                }
                _ => continue,
            };
            let name = self.architecture.name;
            bail!(UnsupportedModel, "{name}.attention.causal = {is_causal} is not supported with {conflict}");
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<ModelSpec> {
        let output_norm = self.output_norm.map(|role| self.norm(role, self.hidden_size)).transpose()?;
        let head = self.head()?;
        self.apply_causal_flag(head)?;
        let (weights, sources) = self.tensors.finish()?;
        Ok(ModelSpec {
            architecture: self.architecture.name,
            context_length: self.context_length,
            vocab_size: self.vocab_size,
            lora_deltas: Vec::new(),
            cache_type: Default::default(),
            hidden_size: self.hidden_size,
            input: self.input,
            layers: self.layers,
            output_norm,
            head,
            long_rope: self.long_rope,
            weights,
            sources,
        })
    }
}
