//! The parts that most architectures are made of, as the file gives them.

use alloc::{vec, vec::Vec};

use super::{Architecture, Role, claims::Claims, keys::Keys};
use crate::{
    Result,
    activation::Activation,
    bail, ensure,
    rope::Rope,
    spec::{
        self, Attention, Block, Body, CacheShape, Head, Heads, Input, Layer, Linear, MAX_TAPS, ModelSpec,
        Norm, Pooling, Reach, Scores,
    },
    weights::WeightId,
};

pub struct Parts<'a> {
    pub architecture: &'static Architecture,
    pub keys: Keys<'a>,
    pub claims: Claims<'a>,
    pub width: usize,
    pub vocabulary: usize,
    pub context_length: usize,
    pub layer_count: usize,
    /// The layer whose tensors are being claimed.
    pub layer: usize,
    pub input: Input,
    pub output_norm: Option<Role>,
    pub logit_scale: f32,
    pub long_rope: Option<(usize, WeightId)>,
    layers: Vec<Layer>,
}

impl<'a> Parts<'a> {
    pub fn new(architecture: &'static Architecture, keys: Keys<'a>, mut claims: Claims<'a>) -> Result<Self> {
        let (width, vocabulary) =
            (keys.size("embedding_length", None)?, claims.rows(&Role::Embedding.name(0))?);
        let tokens = claims.matrix(&Role::Embedding.name(0), width, vocabulary)?;
        Ok(Self {
            architecture,
            keys,
            claims,
            width,
            vocabulary,
            context_length: keys.size("context_length", None)?,
            layer_count: keys.size("block_count", None)?,
            layer: 0,
            input: Input { tokens, scale: 1.0, positions: None, segments: None, norm: None, side: None },
            output_norm: Some(Role::OutputNorm),
            logit_scale: 1.0,
            long_rope: None,
            layers: Vec::new(),
        })
    }

    pub fn has(&self, role: Role) -> bool {
        self.claims.has(&role.name(self.layer))
    }

    pub fn matrix(&mut self, role: Role, columns: usize, rows: usize) -> Result<WeightId> {
        self.claims.matrix(&role.name(self.layer), columns, rows)
    }

    pub fn vector(&mut self, role: Role, length: usize) -> Result<WeightId> {
        self.claims.vector(&role.name(self.layer), length)
    }

    /// With its bias, if it has one.
    pub fn linear(&mut self, role: Role, columns: usize, rows: usize) -> Result<Linear> {
        let weight = self.matrix(role, columns, rows)?;
        Ok(Linear { weight, bias: self.claims.optional_vector(&role.bias_name(self.layer), rows)? })
    }

    pub fn taps(&mut self, role: Role, count_key: &str, columns: usize) -> Result<WeightId> {
        let count = self.keys.size(count_key, None)?;
        ensure!(
            (2..=MAX_TAPS).contains(&count),
            UnsupportedModel,
            "a convolution over {count} tokens is not supported"
        );
        self.claims.flattened(&role.name(self.layer), count, columns)
    }

    /// One with no gains.
    pub fn bare_norm(&self, size: usize) -> Result<Norm> {
        Ok(Norm::bare(size, self.keys.positive("attention.layer_norm_rms_epsilon", None)?))
    }

    pub fn norm(&mut self, role: Role, size: usize) -> Result<Norm> {
        Ok(Norm { gains: Some(self.vector(role, size)?), ..self.bare_norm(size)? })
    }

    pub fn head_size(&self) -> Result<usize> {
        let usual = self.width / self.keys.layer_size("attention.head_count", self.layer, None)?;
        self.sized_head("", usual)
    }

    /// `ending` tells apart the keys of a second kind of layer.
    pub fn sized_head(&self, ending: &str, usual: usize) -> Result<usize> {
        let size = self.keys.size(&["attention.key_length", ending].concat(), Some(usual))?;
        ensure!(
            self.keys.size(&["attention.value_length", ending].concat(), Some(size))? == size,
            UnsupportedModel,
            "keys and values of different sizes are not supported"
        );
        Ok(size)
    }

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

    /// The file's sliding window, if it is shorter than the context.
    pub fn window(&self, usual: usize) -> Result<Reach> {
        let size = self.keys.int("attention.sliding_window")?.unwrap_or(usual);
        if (1..self.context_length).contains(&size) {
            return Ok(Reach::Window(size));
        }
        self.keys.ignore("attention.sliding_window_pattern");
        Ok(Reach::Past)
    }

    /// Attention around a query and keys that have been claimed.
    pub fn attention_of(
        &mut self,
        heads: Heads,
        query: Linear,
        keys: spec::Keys,
        rope: Option<Rope>,
    ) -> Result<Attention> {
        Ok(Attention {
            query,
            query_norm: None,
            keys,
            cache: CacheShape { heads, reach: Reach::Past },
            rope,
            scores: Scores::usual(heads.size),
            gate: None,
            output: self.linear(Role::AttentionOutput, heads.query_width(), self.width)?,
        })
    }

    pub fn own_keys(&mut self, heads: Heads) -> Result<spec::Keys> {
        let key = self.linear(Role::Key, self.width, heads.key_width())?;
        Ok(spec::Keys::plain(key, self.linear(Role::Value, self.width, heads.key_width())?))
    }

    pub fn attention(&mut self, rope: Option<Rope>) -> Result<Attention> {
        let heads = self.heads(self.head_size()?)?;
        let (query, keys) = if self.has(Role::QueryKeyValue) {
            let runs = [heads.query_width(), heads.key_width(), heads.key_width()];
            let [query, key, value] = self
                .claims
                .joined(&Role::QueryKeyValue.name(self.layer), self.width, runs, 1)?
                .map(Linear::from);
            (query, spec::Keys::plain(key, value))
        } else {
            (self.linear(Role::Query, self.width, heads.query_width())?, self.own_keys(heads)?)
        };
        self.attention_of(heads, query, keys, rope)
    }

    /// Adds a norm for each head of the queries and of the keys.
    pub fn with_head_norms(&mut self, mut attention: Attention) -> Result<Attention> {
        let size = attention.cache.heads.size;
        attention.query_norm = Some(self.norm(Role::QueryNorm, size)?);
        if let spec::Keys::Own { key_norm, .. } = &mut attention.keys {
            *key_norm = Some(self.norm(Role::KeyNorm, size)?);
        }
        Ok(attention)
    }

    pub fn normed_attention(&mut self, rope: Rope) -> Result<Attention> {
        let attention = self.attention(Some(rope))?;
        self.with_head_norms(attention)
    }

    pub fn hidden(&self) -> Result<usize> {
        self.keys.layer_size("feed_forward_length", self.layer, None)
    }

    pub fn gated(&mut self, activation: Activation) -> Result<Body> {
        let (width, hidden) = (self.width, self.hidden()?);
        let (gate, up) = (self.linear(Role::Gate, width, hidden)?, self.linear(Role::Up, width, hidden)?);
        Ok(Body::Dense { gate: Some(gate), up, down: self.linear(Role::Down, hidden, width)?, activation })
    }

    /// A block with a norm before it.
    pub fn block(&mut self, norm: Role, body: Body) -> Result<Block> {
        Ok(Block { before: Some(self.norm(norm, self.width)?), ..Block::bare(body) })
    }

    pub fn layer_of(&mut self, mixer: Body, feed_forward: Body) -> Result<Layer> {
        let blocks =
            vec![self.block(Role::AttentionNorm, mixer)?, self.block(Role::FeedForwardNorm, feed_forward)?];
        Ok(Layer { blocks, scale: None })
    }

    /// A mixer and then the usual feed-forward.
    pub fn usual_layer(&mut self, mixer: Body) -> Result<Layer> {
        let feed_forward = self.gated(Activation::Silu)?;
        self.layer_of(mixer, feed_forward)
    }

    pub fn each_layer(&mut self, describe: &mut dyn FnMut(&mut Self) -> Result<Layer>) -> Result<()> {
        for layer in 0..self.layer_count {
            self.layer = layer;
            let layer = describe(self)?;
            self.layers.push(layer);
        }
        Ok(())
    }

    /// A file that names a pooling is an embedding model, whatever its architecture.
    fn head(&mut self) -> Result<Head> {
        let has_logits = self.output_norm.is_some();
        let cap = self.keys.setting("final_logit_softcapping")?;
        let pooling = match self.keys.int("pooling_type")? {
            None | Some(0) if has_logits => {
                let weight = match self.has(Role::Output) {
                    true => self.matrix(Role::Output, self.width, self.vocabulary)?,
                    false => self.input.tokens,
                };
                return Ok(Head::Logits { weight, scale: self.logit_scale, cap });
            }
            Some(0) => bail!(
                UnsupportedModel,
                "pooling_type 0 asks for a vector for each token, which is not supported"
            ),
            None | Some(1) => Pooling::Mean,
            Some(2) => Pooling::First,
            Some(3) => Pooling::Last,
            Some(other) => bail!(UnsupportedModel, "pooling type {other}, as in rerankers, is not supported"),
        };
        self.claims.ignore(&Role::Output.name(0));
        Ok(Head::Embedding(pooling))
    }

    /// Gives a decoder a bidirectional mask if its file asks for one, as gte-Qwen2's does.
    fn obey_causal_flag(&mut self, head: Head) -> Result<()> {
        let Some(is_causal) = self.keys.flag("attention.causal")? else { return Ok(()) };
        for block in self.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            let obstacle = match &mut block.body {
                Body::Attention(attention) => match (attention.cache.reach, is_causal, head) {
                    (Reach::Whole, true, _) => "an encoder",
                    (Reach::Whole, false, _) | (_, true, _) => continue,
                    (_, false, Head::Logits { .. }) => "a model with no pooling_type",
                    (Reach::Window(_), false, _) => "a sliding window",
                    (Reach::Past, false, Head::Embedding(_)) => {
                        attention.cache.reach = Reach::Whole;
                        continue;
                    }
                },
                Body::Convolution { .. } | Body::Recurrence(_) if !is_causal => "convolutions or recurrences",
                _ => continue,
            };
            let name = self.architecture.name;
            bail!(UnsupportedModel, "{name}.attention.causal = {is_causal} is not supported with {obstacle}");
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<ModelSpec> {
        let output_norm = self.output_norm.map(|role| self.norm(role, self.width)).transpose()?;
        let head = self.head()?;
        self.obey_causal_flag(head)?;
        let (weights, sources) = self.claims.finish()?;
        Ok(ModelSpec {
            architecture: self.architecture.name,
            context_length: self.context_length,
            vocabulary: self.vocabulary,
            adaptations: Vec::new(),
            cache_type: Default::default(),
            width: self.width,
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
