//! BERT, for embeddings: bidirectional attention, learned positions, and a LayerNorm after each residual sum.

use alloc::vec;

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    spec::{AttentionMask, Layer, Norm, ResidualBlock, Sublayer},
};

pub const BERT: Architecture = Architecture::new("bert", describe);

fn layer_norm(builder: &mut SpecBuilder, role: TensorRole) -> Result<Option<Norm>> {
    let size = builder.hidden_size;
    let epsilon = builder.keys.positive("attention.layer_norm_epsilon", None)?;
    let weight = builder.vector(role, size)?;
    let bias = builder.tensors.vector(&role.bias_name(builder.layer), size)?;
    Ok(Some(Norm { size, epsilon, is_layer_norm: true, weight: Some(weight), bias: Some(bias) }))
}

fn describe(builder: &mut SpecBuilder) -> Result<()> {
    let hidden_size = builder.hidden_size;
    builder.output_norm = None;
    // Converters write these for every architecture. BERT has a table of positions, and no RoPE.
    ["rope.dimension_count", "rope.freq_base"].iter().for_each(|key| builder.keys.ignore(key));
    builder.input.positions =
        Some(builder.matrix(TensorRole::Positions, hidden_size, builder.context_length)?);
    if builder.has(TensorRole::TokenTypes) {
        builder.input.token_types = Some(builder.matrix(
            TensorRole::TokenTypes,
            hidden_size,
            builder.tensors.rows(&TensorRole::TokenTypes.name(0))?,
        )?);
    }
    builder.input.norm = layer_norm(builder, TensorRole::EmbeddingNorm)?;
    builder.each_layer(&mut |builder| {
        let mut attention = builder.attention(None)?;
        let intermediate_size = builder.intermediate_size()?;
        attention.kv_cache.mask = AttentionMask::Bidirectional;
        let up = builder.linear(TensorRole::Up, hidden_size, intermediate_size)?;
        let down = builder.linear(TensorRole::Down, intermediate_size, hidden_size)?;
        let feed_forward = Sublayer::FeedForward { gate: None, up, down, activation: Activation::Gelu };
        let blocks = vec![
            ResidualBlock {
                residual_norm: layer_norm(builder, TensorRole::AttentionResidualNorm)?,
                ..ResidualBlock::without_norms(Sublayer::Attention(attention))
            },
            ResidualBlock {
                residual_norm: layer_norm(builder, TensorRole::FeedForwardResidualNorm)?,
                ..ResidualBlock::without_norms(feed_forward)
            },
        ];
        Ok(Layer { blocks, scale: None })
    })
}
