//! BERT and its relatives, for embeddings and reranking: bidirectional attention, and a LayerNorm after each
//! residual sum. XLM-R's files are `bert` too.

use alloc::vec;

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result, Token,
    activation::Activation,
    rope::Rope,
    spec::{AttentionMask, Layer, ResidualBlock, Sublayer},
};

pub const BERT: Architecture = Architecture::new("bert", bert);
pub const NOMIC_BERT: Architecture = Architecture::new("nomic-bert", nomic_bert);

/// `[SEP]` in BERT's vocabulary, which llama.cpp too assumes if a file names none.
const DEFAULT_SEPARATOR: usize = 102;

fn bert(builder: &mut SpecBuilder) -> Result<()> {
    builder.add_learned_positions()?;
    encoder(builder, None, |builder| builder.gelu_mlp())
}

/// BERT with RoPE and SwiGLU.
fn nomic_bert(builder: &mut SpecBuilder) -> Result<()> {
    let rope = builder.rope()?;
    encoder(builder, Some(rope), |builder| builder.gated_mlp(Activation::Silu))
}

fn encoder(
    builder: &mut SpecBuilder,
    rope: Option<Rope>,
    mlp: fn(&mut SpecBuilder) -> Result<Sublayer>,
) -> Result<()> {
    let hidden_size = builder.hidden_size;
    builder.is_encoder = true;
    builder.uses_layer_norm = true;
    builder.output_norm = None;
    if builder.has(TensorRole::TokenTypes) {
        let types = builder.tensors.rows(&TensorRole::TokenTypes.name(0))?;
        builder.input.token_types = Some(builder.matrix(TensorRole::TokenTypes, hidden_size, types)?);
        if types > 1 && builder.has(TensorRole::Classifier) {
            // GGUF spells the key this way.
            let separator = builder.keys.metadata.int("tokenizer.ggml.seperator_token_id")?;
            builder.input.separator = Some(separator.unwrap_or(DEFAULT_SEPARATOR) as Token);
        }
    }
    builder.input.norm = Some(builder.norm(TensorRole::EmbeddingNorm, hidden_size)?);
    builder.each_layer(&mut |builder| {
        let mut attention = builder.attention(rope)?;
        attention.kv_cache.mask = AttentionMask::Bidirectional;
        let feed_forward = mlp(builder)?;
        let mut block = |sublayer, norm| -> Result<ResidualBlock> {
            let residual_norm = Some(builder.norm(norm, hidden_size)?);
            Ok(ResidualBlock { residual_norm, ..ResidualBlock::without_norms(sublayer) })
        };
        let blocks = vec![
            block(Sublayer::Attention(attention), TensorRole::AttentionResidualNorm)?,
            block(feed_forward, TensorRole::FeedForwardResidualNorm)?,
        ];
        Ok(Layer { blocks, scale: None })
    })
}
