//! BERT, for embeddings. Every token sees every other, and each norm follows its block's sum.

use alloc::vec;

use super::{Architecture, Parts, Role};
use crate::{
    Result,
    activation::Activation,
    spec::{Block, Body, Layer, Norm, Reach},
};

pub const BERT: Architecture = Architecture::new("bert", describe);

fn layer_norm(parts: &mut Parts, role: Role) -> Result<Option<Norm>> {
    let (size, epsilon) = (parts.width, parts.keys.positive("attention.layer_norm_epsilon", None)?);
    let (gains, bias) = (parts.vector(role, size)?, parts.claims.vector(&role.bias_name(parts.layer), size)?);
    Ok(Some(Norm { size, epsilon, is_centred: true, gains: Some(gains), bias: Some(bias) }))
}

fn describe(parts: &mut Parts) -> Result<()> {
    let width = parts.width;
    parts.output_norm = None;
    // Converters write these for every architecture. BERT has a table of positions, and no RoPE.
    ["rope.dimension_count", "rope.freq_base"].iter().for_each(|key| parts.keys.ignore(key));
    parts.input.positions = Some(parts.matrix(Role::Positions, width, parts.context_length)?);
    if parts.has(Role::Segments) {
        parts.input.segments =
            Some(parts.matrix(Role::Segments, width, parts.claims.rows(&Role::Segments.name(0))?)?);
    }
    parts.input.norm = layer_norm(parts, Role::EmbeddingNorm)?;
    parts.each_layer(&mut |parts| {
        let (mut attention, hidden) = (parts.attention(None)?, parts.hidden()?);
        attention.cache.reach = Reach::Whole;
        let (up, down) = (parts.linear(Role::Up, width, hidden)?, parts.linear(Role::Down, hidden, width)?);
        let feed_forward = Body::Dense { gate: None, up, down, activation: Activation::Gelu };
        let blocks = vec![
            Block {
                of_sum: layer_norm(parts, Role::AttentionSumNorm)?,
                ..Block::bare(Body::Attention(attention))
            },
            Block { of_sum: layer_norm(parts, Role::FeedForwardSumNorm)?, ..Block::bare(feed_forward) },
        ];
        Ok(Layer { blocks, scale: None })
    })
}
