//! Gemma 2, 3 and 4, and EmbeddingGemma. Each block has both a pre-norm and a post-norm, and local (sliding window) layers are
//! interleaved with global ones.

use super::{Architecture, SpecBuilder, TensorRole};
use crate::{
    Result,
    activation::Activation,
    ensure, error,
    format::SUB_BLOCK,
    spec::{
        Attention, AttentionMask, Heads, KvSource, Layer, Norm, PerLayerEmbedding, ResidualBlock,
        ScoreParams, SpanAttention, Sublayer,
    },
};

pub const GEMMA2: Architecture = Architecture::new("gemma2", gemma2);
pub const GEMMA3: Architecture = Architecture::new("gemma3", gemma3);
pub const GEMMA_EMBEDDING: Architecture = Architecture::new("gemma-embedding", gemma_embedding);
pub const GEMMA4: Architecture = Architecture::new("gemma4", gemma4);

/// Whether a layer uses the sliding window. Unless the file has a per-layer array, all but the last layer of
/// each period do.
fn is_local(builder: &SpecBuilder, layer: usize, default_period: Option<usize>) -> Result<bool> {
    const KEY: &str = "attention.sliding_window_pattern";
    match builder.keys.layer_entry(KEY, layer)? {
        Some(flag) => Ok(flag != 0),
        None => builder.keys.size(KEY, default_period).map(|period| layer % period != period - 1),
    }
}

/// The 27B models scale scores by `hidden_size / heads`, and not by their head size. In a GGUF file, only the
/// number of layers identifies them.
fn scores(builder: &SpecBuilder, heads: Heads, layers_of_27b: usize) -> ScoreParams {
    let is_27b = builder.layer_count == layers_of_27b;
    ScoreParams::for_head_size(if is_27b { builder.hidden_size / heads.query } else { heads.size })
}

fn layer(builder: &mut SpecBuilder, attention: Attention) -> Result<Layer> {
    let feed_forward = builder.gated_mlp(Activation::Gelu)?;
    let mut layer = builder.pre_norm_layer(Sublayer::Attention(attention), feed_forward)?;
    for (block, role) in
        layer.blocks.iter_mut().zip([TensorRole::PostAttentionNorm, TensorRole::PostFeedForwardNorm])
    {
        block.post_norm = Some(builder.norm(role, builder.hidden_size)?);
    }
    Ok(layer)
}

fn gemma2(builder: &mut SpecBuilder) -> Result<()> {
    builder.input.scale = libm::sqrtf(builder.hidden_size as f32);
    let rope = builder.rope()?;
    let window = builder.window(4096)?;
    let softcap = builder.keys.optional_positive("attn_logit_softcapping")?;
    builder.each_layer(&mut |builder| {
        let mut attention = builder.attention(Some(rope))?;
        attention.scores = ScoreParams { softcap, ..scores(builder, attention.kv_cache.heads, 46) };
        attention.kv_cache.mask =
            if is_local(builder, builder.layer, Some(2))? { window } else { AttentionMask::Causal };
        layer(builder, attention)
    })
}

fn gemma3(builder: &mut SpecBuilder) -> Result<()> {
    builder.span_attention = SpanAttention::Bidirectional;
    gemma3_layers(builder, builder.window(0)?, AttentionMask::Causal)
}

/// Gemma 3 as an encoder. The window's size in the file counts both of its sides.
fn gemma_embedding(builder: &mut SpecBuilder) -> Result<()> {
    builder.is_encoder = true;
    let radius = builder.keys.size("attention.sliding_window", None)? / 2;
    gemma3_layers(builder, AttentionMask::SymmetricWindow(radius), AttentionMask::Bidirectional)
}

fn gemma3_layers(
    builder: &mut SpecBuilder,
    local_mask: AttentionMask,
    global_mask: AttentionMask,
) -> Result<()> {
    builder.input.scale = libm::sqrtf(builder.hidden_size as f32);
    let has_window = builder.keys.int("attention.sliding_window")?.unwrap_or(0) > 0;
    let global = (builder.rope()?, global_mask);
    let local = (builder.unscaled_rope("_swa", builder.head_size()?, 10_000.0)?, local_mask);
    builder.each_layer(&mut |builder| {
        let (rope, mask) =
            if has_window && is_local(builder, builder.layer, Some(6))? { local } else { global };
        let mut attention = builder.qk_norm_attention(rope)?;
        attention.scores = scores(builder, attention.kv_cache.heads, 62);
        attention.kv_cache.mask = mask;
        layer(builder, attention)
    })
}

/// Local and global layers have different head sizes. The small models have per-layer embeddings, and their
/// later layers share the KV cache of earlier ones.
fn gemma4(builder: &mut SpecBuilder) -> Result<()> {
    let keys = builder.keys;
    let hidden_size = builder.hidden_size;
    ensure!(
        !builder.has(TensorRole::Router),
        UnsupportedModel,
        "Gemma 4 models with experts are not supported"
    );
    builder.input.scale = libm::sqrtf(hidden_size as f32);
    builder.input.per_layer = per_layer_embedding(builder)?;
    // No key says so, but the small models read an image causally.
    if builder.input.per_layer.is_none() {
        builder.span_attention = SpanAttention::BidirectionalInWindows;
    }
    let global = (builder.head_size()?, builder.rope()?, AttentionMask::Causal);
    let local_size = builder.head_size_with_suffix("_swa", global.0)?;
    let local = (local_size, builder.unscaled_rope("_swa", local_size, 10_000.0)?, builder.window(0)?);
    let first_shared_layer =
        builder.layer_count.saturating_sub(keys.int("attention.shared_kv_layers")?.unwrap_or(0));
    // The last global layer, and the last local layer, that has a KV cache of its own.
    let mut kv_owners = [None; 2];
    builder.each_layer(&mut |builder| {
        let index = builder.layer;
        let is_local = is_local(builder, builder.layer, None)?;
        let (size, rope, mask) = if is_local { local } else { global };
        let heads = builder.heads(size)?;
        let owner = &mut kv_owners[usize::from(is_local)];
        let query = builder.linear(TensorRole::Query, hidden_size, heads.query_width())?;
        let kv = if index < first_shared_layer {
            *owner = Some((index, heads));
            own_kv(builder, heads)?
        } else {
            [TensorRole::Key, TensorRole::Value, TensorRole::KeyNorm]
                .iter()
                .for_each(|role| builder.tensors.ignore(&role.name(index)));
            let owner = owner.filter(|owner| owner.1 == heads);
            KvSource::Shared {
                layer: owner.ok_or_else(|| error!(CorruptModel, "layer {index} has no cache to share"))?.0,
            }
        };
        let mut attention = builder.attention_with(heads, query, kv, Some(rope))?;
        attention.scores.scale = 1.0;
        attention.kv_cache.mask = mask;
        let attention = builder.with_qk_norm(attention)?;

        let mut layer = layer(builder, attention)?;
        if let Some(PerLayerEmbedding { norm: Norm { size, .. }, .. }) = builder.input.per_layer {
            let gate = builder.matrix(TensorRole::PerLayerGate, hidden_size, size)?;
            let down = builder.matrix(TensorRole::PerLayerDown, size, hidden_size)?;
            let sublayer = Sublayer::PerLayerInput {
                gate,
                first_column: index * size,
                down,
                activation: Activation::Gelu,
            };
            layer.blocks.push(ResidualBlock {
                post_norm: Some(builder.norm(TensorRole::PerLayerPostNorm, hidden_size)?),
                ..ResidualBlock::without_norms(sublayer)
            });
        }
        layer.scale = builder.tensors.optional_vector(&TensorRole::LayerScale.name(index), 1)?;
        Ok(layer)
    })
}

/// A layer with no value matrix uses the key matrix for its values too.
fn own_kv(builder: &mut SpecBuilder, heads: Heads) -> Result<KvSource> {
    let key = builder.linear(TensorRole::Key, builder.hidden_size, heads.kv_width())?;
    let value = if builder.has(TensorRole::Value) {
        builder.linear(TensorRole::Value, builder.hidden_size, heads.kv_width())?
    } else {
        key
    };
    Ok(KvSource::Own { key, value, key_norm: None, value_norm: Some(builder.unweighted_norm(heads.size)?) })
}

fn per_layer_embedding(builder: &mut SpecBuilder) -> Result<Option<PerLayerEmbedding>> {
    let Some(size @ 1..) = builder.keys.int("embedding_length_per_layer_input")? else { return Ok(None) };
    ensure!(
        size.is_multiple_of(SUB_BLOCK),
        UnsupportedModel,
        "per-layer inputs of {size} values are not supported"
    );
    let all = size.saturating_mul(builder.layer_count);
    let norm = builder.norm(TensorRole::PerLayerProjectionNorm, size)?;
    Ok(Some(PerLayerEmbedding {
        table: builder.matrix(TensorRole::PerLayerEmbedding, all, builder.vocab_size)?,
        projection: builder.matrix(TensorRole::PerLayerProjection, builder.hidden_size, all)?,
        // The model divides the projection by `√hidden_size` before the RMSNorm. That is the same as
        // multiplying the norm's epsilon by `hidden_size`.
        norm: Norm { epsilon: norm.epsilon * builder.hidden_size as f32, ..norm },
    }))
}
