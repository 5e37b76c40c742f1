//! Reads what a model gives: logits, an embedding, or a reranker's scores.

use alloc::vec::Vec;

use super::{SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    bail, ensure,
    spec::{AttentionMask, ConvKind, Linear, OutputHead, Pooling, Sublayer, sublayers_mut},
};

/// GGUF's pooling type for rerankers.
const RANK: usize = 4;

impl SpecBuilder<'_> {
    /// The LM head, which is tied to the embeddings if there is no output tensor. A file that names a pooling
    /// type is an embedding model, and one with a classifier is a reranker, whatever its architecture.
    pub fn head(&mut self) -> Result<OutputHead> {
        let softcap = self.keys.optional_positive("final_logit_softcapping")?;
        let pooling = match self.keys.int("pooling_type")? {
            // Many published rerankers name no pooling type.
            _ if self.has(TensorRole::Classifier) => {
                if self.is_encoder {
                    Pooling::Cls
                } else {
                    Pooling::Last
                }
            }
            None | Some(0) if !self.is_encoder => {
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
            Some(RANK) => {
                bail!(CorruptModel, "the file is a reranker, but it has no classifier (cls.output)")
            }
            Some(other) => bail!(UnsupportedModel, "pooling type {other} is not supported"),
        };
        self.tensors.ignore("output.");
        Ok(OutputHead::Embedding(pooling))
    }

    /// A linear layer whose output size only its tensor gives.
    fn dense(&mut self, role: TensorRole, columns: usize) -> Result<(Linear, usize)> {
        let rows =
            if self.tensors.is_miniature { self.hidden_size } else { self.tensors.rows(&role.name(0))? };
        Ok((self.linear(role, columns, rows)?, rows))
    }

    /// The linear layers that sentence-transformers puts after pooling, as in EmbeddingGemma.
    pub fn dense_head(&mut self) -> Result<Vec<(Linear, Activation)>> {
        let mut layers = Vec::new();
        let mut width = self.hidden_size;
        for role in [TensorRole::FirstDense, TensorRole::SecondDense] {
            if self.has(role) {
                self.keys.ignore("embedding_length_out");
                let (linear, rows) = self.dense(role, width)?;
                layers.push((linear, Activation::IDENTITY));
                width = rows;
            }
        }
        Ok(layers)
    }

    /// A reranker's head. In an encoder, a pooler (a dense layer and a tanh) comes before the classifier.
    pub fn classifier(&mut self) -> Result<Vec<(Linear, Activation)>> {
        let mut layers = Vec::new();
        if self.is_encoder {
            // llama.cpp's converter leaves it out of BERT's cross-encoders, whose scores are then wrong.
            ensure!(
                self.has(TensorRole::Pooler),
                UnsupportedModel,
                "the reranker's file lacks its pooler (cls.weight), so its scores would be wrong; \
                 convert the checkpoint with `minnow convert`"
            );
            layers.push((
                self.linear(TensorRole::Pooler, self.hidden_size, self.hidden_size)?,
                Activation::TANH,
            ));
        }
        layers.push((self.dense(TensorRole::Classifier, self.hidden_size)?.0, Activation::IDENTITY));
        Ok(layers)
    }

    /// Lets a decoder's layers see later tokens if its file asks for that, as gte-Qwen2's does.
    pub fn apply_causal_flag(&mut self, head: OutputHead) -> Result<()> {
        let Some(is_causal) = self.keys.flag("attention.causal")? else { return Ok(()) };
        let has_attention = self.layers.iter().any(|layer| layer.attention().is_some());
        for sublayer in sublayers_mut(&mut self.layers) {
            let conflict = match sublayer {
                _ if is_causal != self.is_encoder => break,
                _ if is_causal => "an encoder",
                _ if matches!(head, OutputHead::Logits { .. }) => "a model with no pooling_type",
                Sublayer::Attention(attention) if attention.kv_cache.mask == AttentionMask::Causal => {
                    attention.kv_cache.mask = AttentionMask::Bidirectional;
                    continue;
                }
                Sublayer::Attention(_) => "a sliding window",
                // Bidirectional attention is what keeps a sequence in one batch.
                Sublayer::ShortConv { conv, .. } if conv.kernel_size == 3 && has_attention => {
                    conv.kind = ConvKind::Centred;
                    continue;
                }
                Sublayer::FeedForward { .. } | Sublayer::Moe { .. } | Sublayer::PerLayerInput { .. } => {
                    continue;
                }
                _ => "convolutions or recurrences of this kind",
            };
            let name = self.architecture.name;
            bail!(UnsupportedModel, "{name}.attention.causal = {is_causal} is not supported with {conflict}");
        }
        Ok(())
    }
}
