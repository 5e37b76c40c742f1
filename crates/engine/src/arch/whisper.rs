//! Whisper (Radford et al., 2022): an audio encoder, and a decoder that reads its output through cross-attention.
//! The tensors have OpenAI's names, as they do in whisper.cpp's files.

use alloc::{format, rc::Rc, vec, vec::Vec};

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    ensure,
    spec::{
        Attention, AttentionMask, AudioEncoderSpec, CrossAttention, Heads, KvCacheShape, KvSource, Layer,
        Linear, Norm, ResidualBlock, ScoreParams, Sublayer,
    },
};

pub const WHISPER: Architecture =
    Architecture { embedding: TensorRole::WhisperEmbedding, ..Architecture::new("whisper", describe) };

/// A miniature has no encoder. Its cross-attention reads what its first few tokens have stored.
const MINIATURE_POSITIONS: usize = 5;

fn describe(builder: &mut SpecBuilder) -> Result<()> {
    builder.uses_layer_norm = true;
    builder.output_norm = Some(TensorRole::WhisperOutputNorm);
    let positions = if builder.tensors.is_miniature {
        builder.tensors.ignore("encoder.");
        MINIATURE_POSITIONS
    } else {
        let encoder = encoder(builder)?;
        builder.audio_encoder.insert(Rc::new(encoder)).positions
    };
    let table = builder.tensors.matrix(
        "decoder.positional_embedding",
        builder.hidden_size,
        builder.context_length,
    )?;
    builder.input.positions = Some(table);
    builder.each_layer(&mut |builder| {
        let stem = format!("decoder.blocks.{}", builder.layer);
        let heads = builder.heads(builder.head_size()?)?;
        let blocks = vec![
            self_attention(
                builder,
                &stem,
                KvCacheShape { heads, mask: AttentionMask::CausalFrom(positions) },
            )?,
            cross_attention(builder, &stem, heads, positions)?,
            mlp(builder, &stem, builder.intermediate_size()?)?,
        ];
        Ok(Layer { blocks, scale: None })
    })?;
    ensure!(builder.tensors.matrix_scales.is_empty(), UnsupportedModel, "Whisper cannot have NVFP4 scales");
    ensure!(
        builder.keys.value("pooling_type").is_none() && !builder.has(TensorRole::Classifier),
        UnsupportedModel,
        "Whisper cannot be an embedding model"
    );
    Ok(())
}

fn encoder(builder: &mut SpecBuilder) -> Result<AudioEncoderSpec> {
    let (keys, hidden_size) = (builder.keys, builder.hidden_size);
    let mel_bins = keys.size("encoder.mel_bins", None)?;
    let positions = keys.size("encoder.context_length", None)?;
    let count = keys.size("encoder.attention.head_count", None)?;
    ensure!(
        hidden_size.is_multiple_of(count),
        CorruptModel,
        "an encoder of width {hidden_size} cannot have {count} heads"
    );
    let heads = Heads { query: count, key_value: count, size: hidden_size / count };
    let convolutions = [
        convolution(builder, "encoder.conv1", mel_bins)?,
        convolution(builder, "encoder.conv2", hidden_size)?,
    ];
    let position_table = builder.tensors.matrix("encoder.positional_embedding", hidden_size, positions)?;
    let mut layers = Vec::new();
    for layer in 0..keys.size("encoder.block_count", None)? {
        let stem = format!("encoder.blocks.{layer}");
        let blocks = vec![
            self_attention(builder, &stem, KvCacheShape { heads, mask: AttentionMask::Bidirectional })?,
            mlp(builder, &stem, keys.size("encoder.feed_forward_length", None)?)?,
        ];
        layers.push(Layer { blocks, scale: None });
    }
    let output_norm = norm(builder, "encoder.ln_post")?;
    Ok(AudioEncoderSpec { mel_bins, positions, convolutions, position_table, layers, output_norm })
}

/// A convolution, as a matrix whose columns are `[channels, KERNEL_SIZE]`.
fn convolution(builder: &mut SpecBuilder, stem: &str, channels: usize) -> Result<Linear> {
    let SpecBuilder { tensors, hidden_size, .. } = builder;
    let shape = [AudioEncoderSpec::KERNEL_SIZE, channels, *hidden_size, 1];
    let weight = tensors.reshaped(&format!("{stem}.weight"), shape, 2)?;
    // whisper.cpp stores the bias as a column.
    let name = format!("{stem}.bias");
    let [columns, rows] = if tensors.rows(&name)? > 1 { [1, *hidden_size] } else { [*hidden_size, 1] };
    Ok(Linear { weight, bias: Some(tensors.flattened(&name, columns, rows)?) })
}

/// Only keys have no bias.
fn linear(builder: &mut SpecBuilder, stem: &str, columns: usize, rows: usize) -> Result<Linear> {
    let weight = builder.tensors.matrix(&format!("{stem}.weight"), columns, rows)?;
    let bias = (!stem.ends_with(".key")).then(|| builder.tensors.vector(&format!("{stem}.bias"), rows));
    Ok(Linear { weight, bias: bias.transpose()? })
}

fn norm(builder: &mut SpecBuilder, stem: &str) -> Result<Norm> {
    let size = builder.hidden_size;
    Ok(Norm {
        size,
        epsilon: builder.keys.positive("attention.layer_norm_epsilon", None)?,
        is_layer_norm: true,
        weight: Some(builder.tensors.vector(&format!("{stem}.weight"), size)?),
        bias: Some(builder.tensors.vector(&format!("{stem}.bias"), size)?),
    })
}

/// A pre-norm residual block. `stem` is the sublayer's.
fn block(builder: &mut SpecBuilder, stem: &str, sublayer: Sublayer) -> Result<ResidualBlock> {
    let pre_norm = Some(norm(builder, &format!("{stem}_ln"))?);
    Ok(ResidualBlock { pre_norm, ..ResidualBlock::without_norms(sublayer) })
}

/// The query, key, value and output projections.
fn projections(builder: &mut SpecBuilder, stem: &str, heads: Heads) -> Result<[Linear; 4]> {
    let hidden_size = builder.hidden_size;
    Ok([
        linear(builder, &format!("{stem}.query"), hidden_size, heads.query_width())?,
        linear(builder, &format!("{stem}.key"), hidden_size, heads.kv_width())?,
        linear(builder, &format!("{stem}.value"), hidden_size, heads.kv_width())?,
        linear(builder, &format!("{stem}.out"), heads.query_width(), hidden_size)?,
    ])
}

fn self_attention(builder: &mut SpecBuilder, layer: &str, kv_cache: KvCacheShape) -> Result<ResidualBlock> {
    let stem = format!("{layer}.attn");
    let [query, key, value, output] = projections(builder, &stem, kv_cache.heads)?;
    let attention = Attention {
        query,
        query_norm: None,
        kv: KvSource::own(key, value),
        kv_cache,
        rope: None,
        scores: ScoreParams::for_head_size(kv_cache.heads.size),
        gate: None,
        output,
    };
    block(builder, &stem, Sublayer::Attention(attention))
}

fn cross_attention(
    builder: &mut SpecBuilder,
    layer: &str,
    heads: Heads,
    positions: usize,
) -> Result<ResidualBlock> {
    let stem = format!("{layer}.cross_attn");
    let [query, key, value, output] = projections(builder, &stem, heads)?;
    let scores = ScoreParams::for_head_size(heads.size);
    let attention = CrossAttention { query, key, value, positions, scores, output };
    block(builder, &stem, Sublayer::CrossAttention(attention))
}

fn mlp(builder: &mut SpecBuilder, layer: &str, size: usize) -> Result<ResidualBlock> {
    let stem = format!("{layer}.mlp");
    let up = linear(builder, &format!("{stem}.0"), builder.hidden_size, size)?;
    let down = linear(builder, &format!("{stem}.2"), size, builder.hidden_size)?;
    block(builder, &stem, Sublayer::FeedForward { gate: None, up, down, activation: Activation::Gelu })
}
