//! Qwen3.5: three layers of the gated delta rule, and then one of gated attention.

use alloc::{format, vec};

use super::{Architecture, Parts, Role};
use crate::{
    Result,
    activation::Activation,
    ensure,
    rope::Rope,
    spec::{Attention, Body, DeltaRule, Layer, Linear, Recurrence},
};

pub const QWEN35: Architecture = Architecture::new("qwen35", describe);

/// The GPU keeps a head's state in its threads' registers.
const MAX_STATE_SIZE: usize = 256;

fn describe(parts: &mut Parts) -> Result<()> {
    let keys = parts.keys;
    // Layers at the end that guess further tokens, for speculation.
    let guessing = keys.int("nextn_predict_layers")?.unwrap_or(0);
    ensure!(
        guessing < parts.layer_count.min(16),
        CorruptModel,
        "metadata nextn_predict_layers cannot be {guessing}"
    );
    parts.layer_count -= guessing;
    (0..guessing).for_each(|extra| parts.claims.ignore(&format!("blk.{}.", parts.layer_count + extra)));

    // Its rope has sections for an image's axes, which all have the same position in text.
    let (rope, interval) = (parts.rope()?, keys.size("full_attention_interval", Some(4))?);
    parts.each_layer(&mut |parts| {
        let listed = keys.listed("attention.recurrent_layers", parts.layer)?;
        let mixer = match listed.map_or(parts.layer % interval != interval - 1, |flag| flag != 0) {
            true => Body::Recurrence(recurrence(parts)?),
            false => Body::Attention(attention(parts, rope)?),
        };
        let feed_forward = parts.gated(Activation::Silu)?;
        let blocks = vec![
            parts.block(Role::AttentionNorm, mixer)?,
            parts.block(Role::AfterAttentionNorm, feed_forward)?,
        ];
        Ok(Layer { blocks, scale: None })
    })
}

fn attention(parts: &mut Parts, rope: Rope) -> Result<Attention> {
    let heads = parts.heads(parts.head_size()?)?;
    let [query, gate] =
        parts.claims.joined(&Role::Query.name(parts.layer), parts.width, [heads.size; 2], heads.query)?;
    let keys = parts.own_keys(heads)?;
    let attention = parts.attention_of(heads, query.into(), keys, Some(rope))?;
    parts.with_head_norms(Attention { gate: Some(gate), ..attention })
}

fn recurrence(parts: &mut Parts) -> Result<Recurrence> {
    let (keys, width) = (parts.keys, parts.width);
    let (key_heads, value_heads) =
        (keys.size("ssm.group_count", None)?, keys.size("ssm.time_step_rank", None)?);
    let size = keys.size("ssm.state_size", None)?;
    ensure!(
        size.is_multiple_of(DeltaRule::GRAIN)
            && size <= MAX_STATE_SIZE
            && value_heads.is_multiple_of(key_heads),
        UnsupportedModel,
        "a recurrence with {key_heads} key heads and {value_heads} value heads of {size} is not supported"
    );
    let (mixed, values) =
        (size.saturating_mul(2 * key_heads + value_heads), size.saturating_mul(value_heads));
    Ok(Recurrence {
        mixed: parts.matrix(Role::QueryKeyValue, width, mixed)?,
        taps: parts.taps(Role::RecurrenceTaps, "ssm.conv_kernel", mixed)?,
        decay: Linear {
            weight: parts.matrix(Role::RecurrenceDecay, width, value_heads)?,
            bias: Some(parts.vector(Role::RecurrenceBias, value_heads)?),
        },
        strength: parts.matrix(Role::RecurrenceStrength, width, value_heads)?,
        rule: DeltaRule {
            key_heads,
            value_heads,
            size,
            rates: parts.vector(Role::RecurrenceRates, value_heads)?,
        },
        norm: parts.norm(Role::RecurrenceNorm, size)?,
        gate: parts.matrix(Role::RecurrenceGate, width, values)?,
        output: parts.matrix(Role::RecurrenceOutput, values, width)?,
    })
}
