//! Gemma 2, 3 and 4. Each block has a norm after it too, and most layers have a window.

use super::{Architecture, Parts, Role};
use crate::{
    Result,
    activation::Activation,
    ensure, error,
    format::PART,
    spec::{Attention, Block, Body, Heads, Keys, Layer, Norm, Reach, Scores, SideInput},
};

pub const GEMMA2: Architecture = Architecture::new("gemma2", gemma2);
pub const GEMMA3: Architecture = Architecture::new("gemma3", gemma3);
pub const GEMMA4: Architecture = Architecture::new("gemma4", gemma4);

/// Whether a layer has the window. Without a list, all but the last of each period do.
fn is_local(parts: &Parts, layer: usize, usual_period: Option<usize>) -> Result<bool> {
    const KEY: &str = "attention.sliding_window_pattern";
    match parts.keys.listed(KEY, layer)? {
        Some(flag) => Ok(flag != 0),
        None => parts.keys.size(KEY, usual_period).map(|period| layer % period != period - 1),
    }
}

/// The 27B models scale by another size than their heads'. Files tell them only by their number of layers.
fn scores(parts: &Parts, heads: Heads, layers_of_27b: usize) -> Scores {
    Scores::usual(if parts.layer_count == layers_of_27b { parts.width / heads.query } else { heads.size })
}

fn layer(parts: &mut Parts, attention: Attention) -> Result<Layer> {
    let feed_forward = parts.gated(Activation::Gelu)?;
    let mut layer = parts.layer_of(Body::Attention(attention), feed_forward)?;
    for (block, role) in layer.blocks.iter_mut().zip([Role::AfterAttentionNorm, Role::AfterFeedForwardNorm]) {
        block.after = Some(parts.norm(role, parts.width)?);
    }
    Ok(layer)
}

fn gemma2(parts: &mut Parts) -> Result<()> {
    parts.input.scale = libm::sqrtf(parts.width as f32);
    let (rope, window, cap) =
        (parts.rope()?, parts.window(4096)?, parts.keys.setting("attn_logit_softcapping")?);
    parts.each_layer(&mut |parts| {
        let mut attention = parts.attention(Some(rope))?;
        attention.scores = Scores { cap, ..scores(parts, attention.cache.heads, 46) };
        attention.cache.reach = if is_local(parts, parts.layer, Some(2))? { window } else { Reach::Past };
        layer(parts, attention)
    })
}

fn gemma3(parts: &mut Parts) -> Result<()> {
    parts.input.scale = libm::sqrtf(parts.width as f32);
    let has_window = parts.keys.int("attention.sliding_window")?.unwrap_or(0) > 0;
    let global = (parts.rope()?, Reach::Past);
    let local = (parts.plain_rope("_swa", parts.head_size()?, 10_000.0)?, parts.window(0)?);
    parts.each_layer(&mut |parts| {
        let (rope, reach) = if has_window && is_local(parts, parts.layer, Some(6))? { local } else { global };
        let mut attention = parts.normed_attention(rope)?;
        (attention.scores, attention.cache.reach) = (scores(parts, attention.cache.heads, 62), reach);
        layer(parts, attention)
    })
}

/// Its two kinds of layer have heads of different sizes. The small models add a side input to each layer, and
/// their later layers have no cache of their own.
fn gemma4(parts: &mut Parts) -> Result<()> {
    let (keys, width) = (parts.keys, parts.width);
    ensure!(!parts.has(Role::Router), UnsupportedModel, "Gemma 4 models with experts are not supported");
    parts.input.scale = libm::sqrtf(width as f32);
    parts.input.side = side_input(parts)?;
    let global = (parts.head_size()?, parts.rope()?, Reach::Past);
    let local_size = parts.sized_head("_swa", global.0)?;
    let local = (local_size, parts.plain_rope("_swa", local_size, 10_000.0)?, parts.window(0)?);
    let first_borrower =
        parts.layer_count.saturating_sub(keys.int("attention.shared_kv_layers")?.unwrap_or(0));
    // The last layer of each kind that has a cache.
    let mut lenders = [None; 2];
    parts.each_layer(&mut |parts| {
        let (index, is_local) = (parts.layer, is_local(parts, parts.layer, None)?);
        let (size, rope, reach) = if is_local { local } else { global };
        let (heads, lender) = (parts.heads(size)?, &mut lenders[usize::from(is_local)]);
        let query = parts.linear(Role::Query, width, heads.query_width())?;
        let keys = if index < first_borrower {
            *lender = Some((index, heads));
            own_keys(parts, heads)?
        } else {
            [Role::Key, Role::Value, Role::KeyNorm]
                .iter()
                .for_each(|role| parts.claims.ignore(&role.name(index)));
            let lender = lender.filter(|lender| lender.1 == heads);
            Keys::Shared {
                layer: lender.ok_or_else(|| error!(CorruptModel, "layer {index} has no cache to share"))?.0,
            }
        };
        let mut attention = parts.attention_of(heads, query, keys, Some(rope))?;
        (attention.scores.scale, attention.cache.reach) = (1.0, reach);
        let attention = parts.with_head_norms(attention)?;

        let mut layer = layer(parts, attention)?;
        if let Some(SideInput { norm: Norm { size, .. }, .. }) = parts.input.side {
            let (gate, down) =
                (parts.matrix(Role::SideGate, width, size)?, parts.matrix(Role::SideDown, size, width)?);
            let body = Body::Side { gate, first_column: index * size, down, activation: Activation::Gelu };
            layer.blocks.push(Block { after: Some(parts.norm(Role::SideNorm, width)?), ..Block::bare(body) });
        }
        layer.scale = parts.claims.optional_vector(&Role::LayerScale.name(index), 1)?;
        Ok(layer)
    })
}

/// With no matrix of their own, the values come from the keys'.
fn own_keys(parts: &mut Parts, heads: Heads) -> Result<Keys> {
    let key = parts.linear(Role::Key, parts.width, heads.key_width())?;
    let value =
        if parts.has(Role::Value) { parts.linear(Role::Value, parts.width, heads.key_width())? } else { key };
    Ok(Keys::Own { key, value, key_norm: None, value_norm: Some(parts.bare_norm(heads.size)?) })
}

fn side_input(parts: &mut Parts) -> Result<Option<SideInput>> {
    let Some(size @ 1..) = parts.keys.int("embedding_length_per_layer_input")? else { return Ok(None) };
    ensure!(
        size.is_multiple_of(PART),
        UnsupportedModel,
        "per-layer inputs of {size} values are not supported"
    );
    let (all, norm) = (size.saturating_mul(parts.layer_count), parts.norm(Role::SideInputNorm, size)?);
    Ok(Some(SideInput {
        table: parts.matrix(Role::SideTable, all, parts.vocabulary)?,
        projection: parts.matrix(Role::SideProjection, parts.width, all)?,
        // The projection is divided by the root of the width, which a norm sees only beside its epsilon.
        norm: Norm { epsilon: norm.epsilon * parts.width as f32, ..norm },
    }))
}
